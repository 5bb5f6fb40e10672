"""Runs the sampler of a dataset with indices, and decides which indices each rank reads at each step.

The sampler is called when the plain DataLoader would call it, and draws from the program's own generators. So the order
is the plain one, and so is every draw that the loop makes afterwards.
"""

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._utils import compat
from .._utils.errors import DevshimError
from .._utils.rng import ForkedRNG
from . import splitting
from .generators import GeneratorSet
from .plan import SweepPlan, cannot_carry_on
from .position import plain_indices
from .source import DataSource
from .workers import draw_worker_seed

# How many of the latest indices a resumed sampler must repeat.
_NUM_CHECKED = 8


class StepIndices(NamedTuple):
    """One step of a sweep."""

    advance: int  # As in `LocalBatch`.
    indices_per_rank: list[list[Any]]
    last_indices: list[Any]


class SweepOrder:
    """The steps that are left of one sweep. Making it does what the plain DataLoader's `iter` does to the sampler."""

    def __init__(
        self, source: DataSource, generators: GeneratorSet, plan: SweepPlan, leftover: Sequence[Any] = ()
    ) -> None:
        self.drawn: set[str] = set()  # The names of the generators that it has drawn from.
        self.has_run_out = False
        self._source = source
        self._generators = generators
        self._plan = plan
        self._record = plan.progress.draws
        self._grouping = grouping_of(source)
        self._num_settled = source.num_settled_batches(plan.num_shards)
        self._num_calls = 0
        self._num_steps = plan.progress.steps
        self._is_repeating = not plan.is_new
        self._sampled_ahead: collections.deque[list[Any]] = collections.deque()
        self._seeded = ForkedRNG(plan.progress.seed, source.torch_generators) if self._record is None else None
        # torch's samplers make tensors on the default device, and fail unless their generator is there too.
        self._device = source.torch_generators[0].device if source.torch_generators else torch.device("cpu")
        self._is_on_default_device = torch.get_default_device() == self._device
        self._leftover = list(leftover)

        with generators.forked() if self._is_repeating else contextlib.nullcontext():
            self._batches = self._call(self._start_sampler)
            self._steps = self._skip_to_position()
        self._is_repeating = False
        # Only the next batch shows whether it is too short for the ranks, unless the sampler's length does.
        is_lazy = source.fixed_batching is not None or inspect.isgenerator(self._batches)
        self._is_one_step_ahead = plan.num_shards > 1 and source.num_steps_if_fixed_size(1) is None and is_lazy
        self._attributes: dict[str, object] | None = None

    def remaining_batches(self) -> list[list[Any]]:
        """Sample all that is left, and undo any draws that this takes."""
        self._is_repeating = True
        with self._generators.forked():
            return [batch for step in self._steps for batch in step]

    def may_run_ahead(self) -> bool:
        """Whether taking the next step now changes nothing that the loop could notice."""
        return self.has_run_out or 1 < self._num_calls < self._num_settled

    def next_step(self) -> StepIndices | None:
        self._refuse_if_steered()
        step = next(self._steps, None)
        if step is None:
            return None
        self._num_steps += 1
        if self._num_steps == self._plan.last_step:
            step = self._as_short_as_the_last(step)
        joined, self._leftover = self._leftover + step, []
        shares = splitting.share_out(joined, self._plan.num_shards, self._grouping)
        if self._is_one_step_ahead:
            self._attributes = _describe_attributes(self._source.samplers)
        return StepIndices(splitting.count_samples(step), shares, step[-1][-_NUM_CHECKED:])

    def _as_short_as_the_last(self, step: list[list[Any]]) -> list[list[Any]]:
        source, num_shards = self._source, self._plan.num_shards
        if source.fixed_batching is None or source.fixed_batching.drop_last or len(step) > 1:
            return step
        size = (source.num_samples() or 0) % source.global_batch_size(num_shards)
        return [step[0][:size]] if size >= source.min_step_size(num_shards) else step

    def _start_sampler(self) -> Iterator[Any]:
        batches = self._iterate_sampler()
        if self._plan.progress.draws_worker_seed:
            draw_worker_seed(self._source.data)
            if self._source.num_workers:
                batches = self._iterate_sampler()  # The DataLoader asks twice, and a sampler may draw each time.
        return batches

    def _iterate_sampler(self) -> Iterator[Any]:
        source = self._source
        if source.fixed_batching is None:
            batches: Iterator[Any] = iter(source.samplers[0])
            return batches
        sampler, _, drop_last = source.fixed_batching
        is_over = self._plan.skip_samples == source.num_samples()
        size = source.global_batch_size(self._plan.num_shards)
        return _make_batches(sampler, size, drop_last, cut_at=0 if is_over else self._plan.skip_samples)

    def _call(self, call: Callable[[], Any]) -> Any:
        """Make the next call of the sampler, under the generators that it needs."""
        number = self._num_calls
        self._num_calls += 1
        record = self._record
        if record is not None and not self._is_repeating:
            record.num_calls = self._num_calls
        if 1 < number <= self._num_settled and self._is_on_default_device:
            return call()
        with contextlib.ExitStack() as stack:
            if not self._is_on_default_device:
                stack.enter_context(self._device)
            if record is None:
                stack.enter_context(self._seeded)  # type: ignore[arg-type]
            elif self._is_repeating:
                self._generators.set_states(record.states_by_call.get(number, {}))
            else:
                stack.enter_context(record.watch(self._generators, number, self.drawn, self._plan.prefetch_steps))
            return call()

    def _sample(self) -> list[Any] | None:
        batch = None if self.has_run_out else self._call(lambda: next(self._batches, None))
        self.has_run_out = batch is None
        if batch is None or self._source.fixed_batching:
            return batch
        # A sampler may reuse its list, or yield tensors and arrays.
        return list(batch.tolist() if hasattr(batch, "tolist") else batch)

    def _index_batches(self, latest: collections.deque[Any]) -> Iterator[list[Any]]:
        """Yield the sampler's batches, and keep the last indices that a resume skips in `latest`."""
        num_to_skip = self._plan.skip_samples
        while (batch := self._sampled_ahead.popleft() if self._sampled_ahead else self._sample()) is not None:
            if num_to_skip > 0:
                latest.extend(batch[:num_to_skip][-_NUM_CHECKED:])
                num_to_skip -= len(batch)
            if batch:
                yield batch

    def _skip_to_position(self) -> Iterator[list[Any]]:
        source, plan = self._source, self._plan
        latest: collections.deque[Any] = collections.deque(maxlen=_NUM_CHECKED)
        batches = self._index_batches(latest)
        min_size = source.min_step_size(plan.num_shards)
        if source.fixed_batching:
            size = source.global_batch_size(plan.num_shards)
            collections.deque(itertools.islice(batches, -(-plan.skip_samples // size)), maxlen=0)
            steps = splitting.group_into_steps(batches, min_size, self._grouping, self._count_certain_steps())
        else:
            steps = splitting.group_into_steps(batches, min_size, self._grouping)
            steps = splitting.skip_steps_of(steps, plan.skip_samples, min_size, self._grouping)
        check = plain_indices(plan.progress.check or [])
        if check and plain_indices(list(latest))[-len(check) :] != check:
            raise cannot_carry_on(
                "its sampler doesn't give the same order again. Seed every generator that it draws from, and let "
                "nothing else change its order"
            )
        # What the saved run had sampled for its workers is sampled under the generators of that time.
        while self._is_repeating and self._record is not None and self._num_calls < self._record.num_calls:
            if (batch := self._sample()) is None:
                break
            self._sampled_ahead.append(batch)
        return steps

    def _count_certain_steps(self) -> int:
        """Count the full batches that no remainder can join."""
        source, num_shards = self._source, self._plan.num_shards
        if (num_samples := source.num_samples()) is None:
            return 0
        full, remainder = divmod(num_samples - self._plan.skip_samples, source.global_batch_size(num_shards))
        is_joined = 0 < remainder < source.min_step_size(num_shards) and not source.fixed_batching.drop_last  # type: ignore[union-attr]
        return max(full - 1 if is_joined else full, 0)

    def _refuse_if_steered(self) -> None:
        if self._attributes is None or self.has_run_out:
            return
        for name, summary in _describe_attributes(self._source.samplers).items():
            if self._attributes.get(name) != summary:
                raise DevshimError(
                    f"The loop changed {name} during a pass. On several ranks, a batch sampler or a sampler with no "
                    "len() is asked one step early, so it would follow that late. Change it between passes, or give "
                    "the DataLoader a batch_size= and a sampler= that has a len()."
                )


def grouping_of(source: DataSource) -> splitting.Grouping:
    if source.fixed_batching:  # `per_rank` is already in its global batch size.
        return splitting.Grouping()
    return splitting.Grouping(source.per_rank, keeps_batches_apart=True)


def count_steps_of_copy(source: DataSource, generators: GeneratorSet, num_shards: int) -> int:
    """Count the steps of a batch sampler, whose short batches have to be joined, without disturbing it."""
    with generators.forked():
        torch.default_generator.manual_seed(0)  # Each rank's has another state, and all must get the same number.
        try:
            sampler = source.copy_sampler()
        except TypeError:  # It holds a lock or an open file. A pass still shows which step is its last.
            return len(source.samplers[0])
        declared_length = len(sampler)
        sizes = [len(batch) for batch in itertools.islice(sampler, 2 * declared_length + 1)]
    if len(sizes) > 2 * declared_length:  # It is endless, whatever its length says.
        return declared_length
    return sum(1 for _ in splitting.group_into_steps(filter(None, map(range, sizes)), num_shards, grouping_of(source)))


def _make_batches(sampler: Any, size: int, drop_last: bool, cut_at: int) -> Iterator[list[Any]]:
    """Like `BatchSampler`, start the sampler at the first `next`. One batch ends at `cut_at`, where a resume begins."""
    indices = iter(sampler)
    yield from splitting.make_batches(itertools.islice(indices, cut_at), size, drop_last=False)
    yield from splitting.make_batches(indices, size, drop_last)


def _describe_attributes(samplers: list[Any]) -> dict[str, object]:
    return {
        f"{type(sampler).__name__}.{name}": _describe(value)
        for sampler in samplers
        for name, value in getattr(sampler, "__dict__", {}).items()
    }


def _describe(value: Any) -> object:
    if isinstance(value, int | float | str):
        return repr(value)
    return id(value), compat.version_of(value) if isinstance(value, torch.Tensor) else None
