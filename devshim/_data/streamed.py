"""Reads data that has no indices. To split it, every rank reads all of it and keeps its own part of each step.

A dataset's draws follow from the sweep's seed. Any other iterable may be a loader that shuffles when it starts, so up
to its first batch it draws from the program's own generators, as it would without devshim.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from .._runtime import Call
from .._utils import pytree
from .._utils.pickling import dumps
from .._utils.rng import ForkedRNG
from . import splitting
from .collated import CollatedBatch, refuse_list_of_samples
from .generators import GLOBAL_NAMES, GeneratorSet, States, select
from .plan import LocalBatch, SweepPlan, TooFewSamples, cannot_carry_on
from .position import SweepProgress
from .same_data import check_same_stream, checksum
from .set_epoch import SetEpochCaller
from .source import DataSource
from .splitting import Failure
from .workers import draw_worker_seed, settings_for_spawned_workers, stop_workers

_END = object()
_DRAWS = Call("the start of the loader's stream")


class StreamedData:
    """What the sweeps through a `DataSource` that is not indexed share."""

    def __init__(self, source: DataSource, generators: GeneratorSet, set_epoch: SetEpochCaller) -> None:
        self.source = source
        self.generators = generators
        self.set_epoch = set_epoch
        self.has_compared_ranks = False
        self._num_users = 0
        self._settings: dict[str, Any] = {}
        if source.is_split and source.is_sample_stream:
            # Samples are split before they are collated, so a copy of the DataLoader leaves them as a list.
            self._settings = {"collate_fn": _pickle_samples if source.num_workers else list, "pin_memory": False}
        needs_copy = self._settings or (source.is_sample_stream and settings_for_spawned_workers(source.data))
        self._iterable = source.copy_data_loader(**self._settings) if needs_copy else source.data

    def count_steps(self, num_shards: int) -> int:
        if not isinstance(self.source.data, Sequence):
            raise TypeError("A split stream has no len(): a short batch joins its neighbour. Count its steps instead.")
        batches = map(CollatedBatch, self.source.data)
        return sum(1 for _ in splitting.group_into_steps(batches, num_shards, splitting.Grouping(self.source.per_rank)))

    def open(self, plan: SweepPlan, drawn: set[str]) -> "StreamReader":
        return StreamReader(self, plan, drawn)

    @contextlib.contextmanager
    def borrow_iterable(self) -> Iterator[Any]:
        """A pass inside another must not restart that one's persistent workers."""
        is_taken = self._num_users > 0 and self.source.reads_iterable_dataset and self._iterable.persistent_workers
        self._num_users += 1
        try:
            yield (
                self.source.copy_data_loader(**self._settings, persistent_workers=False) if is_taken else self._iterable
            )
        finally:
            self._num_users -= 1


class StreamReader:
    """A `SweepReader`. It adds the names of the generators that the stream draws from to `drawn`."""

    def __init__(self, data: StreamedData, plan: SweepPlan, drawn: set[str]) -> None:
        self._data = data
        self._source = data.source
        self._plan = plan
        self._drawn = drawn
        self._check: list[Any] | None = None
        self._states_so_far: States = {}  # What a repeated `iter` has left in the global generators.
        self._stream: Generator[Any, None, None] | None = None

    def prepare(self, num_steps: int) -> None:
        if self._stream is None:
            self._stream = self._iterate(self._plan)
            next(self._stream)

    def is_at_end(self, progress: SweepProgress) -> bool | None:
        return None if self._declared_steps is None else progress.steps == self._declared_steps

    @functools.cached_property
    def _declared_steps(self) -> int | None:
        source, num_shards = self._source, self._plan.num_shards
        if num_shards == 1:
            return source.num_batches()
        if isinstance(source.data, Sequence):
            return self._data.count_steps(num_shards)
        return source.num_steps_if_fixed_size(num_shards)

    def batches(self) -> Iterator[LocalBatch]:
        assert self._stream is not None
        with contextlib.closing(self._stream) as stream:
            yield from self._split(stream) if self._source.is_split else self._read_unsplit(stream)

    def _iterate(self, plan: SweepPlan) -> Generator[Any, None, None]:
        """Yield None after `iter`, and then the batches, with a `Failure` for each error that the stream raises."""
        source, record = self._source, plan.progress.draws
        is_seeded = record is None or source.reads_iterable_dataset
        rng = ForkedRNG(plan.progress.seed, source.torch_generators if is_seeded else ())
        if is_seeded and record is not None:
            self._start_seeded(plan)

        def call(number: int, function: Callable[[], Any]) -> Any:
            is_start = number < 2
            with self._data.set_epoch.repeating(plan.progress.epochs if is_start else []):
                if is_start and not is_seeded:
                    return self._call_on_own_generators(plan, number, function)
                with rng:
                    return function()

        with self._data.borrow_iterable() as iterable:
            iterator = call(0, lambda: iter(iterable))
            batch = None
            try:
                yield None
                for number in itertools.count(1):
                    if (batch := call(number, lambda: _next_or_failure(iterator))) is _END:
                        break
                    if source.is_split and source.is_sample_stream and source.num_workers and type(batch) is bytes:
                        batch = pickle.loads(batch)
                    if number.bit_count() == 1 and type(batch) is not Failure:  # Most batches skip this.
                        self._check_batch(plan, number, batch)
                    yield batch
            finally:
                stop_workers(iterable, iterator, is_exhausted=batch is _END)
        if plan.progress.check and number <= plan.progress.check[0]:
            raise cannot_carry_on("its stream now ends before the place that was saved")

    def _start_seeded(self, plan: SweepPlan) -> None:
        """Only the generators that the dataset holds itself need a record."""
        generators, record = self._data.generators, plan.progress.draws
        assert record is not None
        if plan.is_new and plan.progress.draws_worker_seed:
            with record.watch(generators, 0, self._drawn):
                draw_worker_seed(self._source.data)
        own_names = generators.other_names[len(self._source.torch_generators) :]
        if plan.is_new:
            record.states_by_call[0] = select(generators.get_states(), own_names)
        generators.set_states(record.states_by_call[0])

    def _call_on_own_generators(self, plan: SweepPlan, number: int, function: Callable[[], Any]) -> Any:
        generators, record = self._data.generators, plan.progress.draws
        assert record is not None
        if plan.is_new and plan.channel.rank == 0:
            drawn: set[str] = set()
            with record.watch(generators, number, drawn):
                result = function()
            self._drawn |= drawn
            plan.channel.broadcast(_DRAWS, (record.states_by_call, select(generators.get_states(), drawn)))
            return result
        new_states = {}
        if plan.is_new:
            record.states_by_call, new_states = plan.channel.broadcast(_DRAWS, None)
        with generators.forked(GLOBAL_NAMES):
            generators.set_states(self._states_so_far | record.states_by_call.get(number, {}))
            result = function()
            self._states_so_far = select(generators.get_states(), GLOBAL_NAMES)
        generators.set_states(select(new_states, plan.shared_generators))
        self._drawn.update(new_states)
        return result

    def _check_batch(self, plan: SweepPlan, number: int, batch: Any) -> None:
        self._check = [number, checksum(batch)]
        if plan.progress.check and plan.progress.check[0] == number and plan.progress.check != self._check:
            raise cannot_carry_on(
                "its stream doesn't give the same batches again. Seed every generator that it draws from, keep its "
                "batch size and its number of workers, and leave out persistent_workers if it draws in them"
            )

    def _read_unsplit(self, stream: Iterator[Any]) -> Iterator[LocalBatch]:
        for batch in itertools.islice(stream, self._plan.skip_steps, None):
            # The position in such data is counted in steps.
            if type(batch) is Failure:
                yield LocalBatch(None, advance=0, check=self._check, error=batch.error)
            else:
                yield LocalBatch(batch, advance=0, check=self._check)

    def _split(self, stream: Iterator[Any]) -> Iterator[LocalBatch]:
        source, plan, channel = self._source, self._plan, self._plan.channel
        # For a stream of samples, `per_rank` is already in the global batch size.
        grouping = splitting.Grouping(batch_per_rank=source.per_rank and not source.is_sample_stream)
        leftover = self._read_leftover()
        rng = ForkedRNG()
        steps = splitting.group_into_steps(self._sliceable_batches(stream, plan), plan.num_shards, grouping)
        for step_number, step in enumerate(steps, plan.progress.steps):
            if type(step[0]) is Failure:
                yield LocalBatch(None, advance=0, check=self._check, error=step[0].error)
                continue
            advance = splitting.count_samples(step)
            channel.barrier(Call("the loader's stream", (f"step {step_number} has {advance} samples",)))
            if advance < plan.num_shards:
                raise TooFewSamples(advance, plan.num_shards)
            if plan.num_shards > 1 and not self._data.has_compared_ranks:
                self._data.has_compared_ranks = True
                check_same_stream(source, channel, getattr(step[0], "batch", step[0]))
            part = splitting.share_out(leftover + step, plan.num_shards, grouping)[channel.rank]
            local = LocalBatch(part, advance, len(part), advance + splitting.count_samples(leftover), self._check)
            leftover = []
            yield self._collate(local, rng.reseeded(plan.share_seed(step_number)))
        channel.barrier(Call("the loader's stream", ("it has ended",)))

    def _read_leftover(self) -> list[Any]:
        if self._plan.leftover is None:
            return []
        plan = self._plan.for_leftover()
        generators = self._data.generators
        with generators.forked(), contextlib.closing(StreamReader(self._data, plan, set())._iterate(plan)) as stream:  # noqa: SLF001
            next(stream)
            return list(self._sliceable_batches(stream, plan))

    def _collate(self, local: LocalBatch, rng: ForkedRNG) -> LocalBatch:
        if not self._source.is_sample_stream:
            return local._replace(batch=local.batch.batch)
        try:
            with rng:
                return local._replace(batch=self._source.data.collate_fn(local.batch))
        except Exception as error:
            return local._replace(batch=None, error=error)

    def _sliceable_batches(self, stream: Iterator[Any], plan: SweepPlan) -> Iterator[Any]:
        """Return the stream's batches as lists of samples or as `CollatedBatch`es, without the skipped samples."""
        source = self._source
        batches = splitting.skip_samples((self._make_sliceable(batch, plan) for batch in stream), plan.skip_samples)
        if plan.num_shards == 1 or not (source.is_sample_stream and source.per_rank):
            return batches
        # Workers take turns by batch, so asking them for larger batches would change the order with the world size.
        samples = itertools.chain.from_iterable(batches)
        return splitting.make_batches(samples, source.global_batch_size(plan.num_shards), source.data.drop_last)

    def _make_sliceable(self, batch: Any, plan: SweepPlan) -> Any:
        if type(batch) is Failure:
            if plan.num_shards > 1:  # The ranks could no longer tell which samples belong together.
                raise batch.error
            return batch
        if self._source.is_sample_stream:
            return batch
        if plan.num_shards > 1:
            refuse_list_of_samples(batch)
        return CollatedBatch.copy_of(batch)


def _next_or_failure(iterator: Iterator[Any]) -> Any:
    try:
        return next(iterator, _END)
    except Exception as error:
        return Failure(error)


def _pickle_samples(samples: list[Any]) -> bytes:
    """Pack a batch in a worker, which would otherwise send each tensor as an open file, and run out of those."""
    # Tensors are cloned, because pickling a view would send its whole storage.
    return dumps(pytree.map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, samples), "A sample")
