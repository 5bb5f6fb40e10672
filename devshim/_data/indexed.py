"""Reads a dataset with indices. Rank 0 runs the sampler and scatters the indices, and each rank reads its own."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._runtime import Call
from .._utils.errors import DevshimError
from .._utils.rng import ForkedRNG
from .fetch import Fetcher, Share, data_loader_for_shares
from .generators import GeneratorSet, States, select
from .order import StepIndices, SweepOrder, count_steps_of_copy
from .plan import LocalBatch, SweepPlan, TooFewSamples
from .position import SweepProgress
from .same_data import check_same_data, check_same_sampler
from .set_epoch import SetEpochCaller
from .source import DataSource
from .workers import stop_workers

# Where the loop can't tell, the sampler is run and its indices are sent this many steps at a time.
_STEPS_PER_MESSAGE = 32
# A thread's messages fall between the loop's own calls at another place on each rank, so it should need just one.
_SAMPLES_PER_MESSAGE_IN_THREAD = 1 << 22


class _Task(NamedTuple):
    """One local batch to read."""

    share: Share
    advance: int  # These are as in `LocalBatch`.
    global_size: int
    check: list[Any] | None


class IndexedData:
    """What the sweeps through a `DataSource` that `is_indexed` share."""

    def __init__(self, source: DataSource, generators: GeneratorSet, set_epoch: SetEpochCaller) -> None:
        self.source = source
        self.generators = generators
        self.set_epoch = set_epoch
        self.fetcher = Fetcher(source.dataset, source.data.collate_fn, source.takes_lists, source.may_draw)
        self.idle_data_loaders: list[Any] = []  # Kept from sweep to sweep, for their persistent workers.
        self.has_compared_ranks = False

    def count_steps(self, num_shards: int) -> int:
        return count_steps_of_copy(self.source, self.generators, num_shards)

    def open(self, plan: SweepPlan, drawn: set[str]) -> "IndexedReader":
        return IndexedReader(self, plan, drawn)


class IndexedReader:
    """A `SweepReader`. It adds the names of the generators that the sampler draws from to `drawn`."""

    def __init__(self, data: IndexedData, plan: SweepPlan, drawn: set[str]) -> None:
        self._data = data
        self._source = data.source
        self._plan = plan
        self._drawn = drawn
        self._order: SweepOrder | None = None  # Only rank 0 has one.
        self._has_begun = False
        self._has_run_out = False
        self._num_received = 0
        self._next_place = plan.skip_samples
        self._sample_seed = plan.sample_seed()
        self._first_share_seed = plan.share_seed(0)
        self._tasks: collections.deque[_Task] = collections.deque()
        self._shares_for_workers: collections.deque[Share] = collections.deque()

    def prepare(self, num_steps: int) -> None:
        plan = self._plan
        if plan.num_shards > 1 and not self._data.has_compared_ranks:
            self._data.has_compared_ranks = True
            check_same_sampler(self._source, self._data.generators, plan.channel)
            check_same_data(self._source, plan.channel)
        num_needed = num_steps + plan.prefetch_steps - self._num_received
        if not self._has_run_out and (num_needed > 0 or not self._has_begun):
            self._receive(num_needed)
        if self._tasks and self._tasks[0].advance < plan.num_shards and num_steps:
            raise TooFewSamples(self._tasks[0].advance, plan.num_shards)

    def is_at_end(self, progress: SweepProgress) -> bool | None:
        source, num_shards = self._source, self._plan.num_shards
        if self._has_run_out:
            return progress.steps - self._plan.progress.steps >= self._num_received
        if (num_steps_left := source.num_steps_if_fixed_size(num_shards, progress.samples)) is not None:
            return num_steps_left <= 0 and progress.steps > 0
        if num_shards > 1 and self._num_received:  # The sampler is a step ahead.
            return False
        return None if self._declared_steps is None else progress.steps == self._declared_steps

    @functools.cached_property
    def _declared_steps(self) -> int | None:
        with self._data.generators.forked():  # A batch sampler's `len()` may draw, and take long.
            return self._source.num_batches()

    def _receive(self, num_needed: int) -> None:
        """Get the next steps from rank 0. This is a collective call, made at the same step on every rank."""
        plan = self._plan
        self._has_begun = True
        messages: list[Any] = []
        if plan.channel.rank == 0:
            try:
                messages = self._make_messages(num_needed)
            except DevshimError as error:
                messages = [error] * plan.num_shards
        message = plan.channel.scatter(Call("the loader's next batches"), messages)
        if isinstance(message, DevshimError):
            raise message
        steps, self._has_run_out, new_states = message
        self._drawn.update(new_states)
        if plan.channel.rank != 0:  # Generators that were equal stay so, as if each rank had run the sampler.
            self._data.generators.set_states(select(new_states, plan.shared_generators))
        for indices, offset, advance, global_size, check in steps:
            share_seed = self._first_share_seed + plan.progress.steps + self._num_received
            share = Share(indices, self._next_place + offset, self._sample_seed, share_seed)
            self._tasks.append(_Task(share, advance, global_size, check))
            if self._source.num_workers:
                self._shares_for_workers.append(share)
            self._next_place += advance
            self._num_received += 1

    def _make_messages(self, num_needed: int) -> list[Any]:
        with contextlib.ExitStack() as epochs:
            if self._order is None:
                self._order = self._start_order(epochs)
            order = self._order
            steps: list[StepIndices] = []
            while len(steps) < num_needed or (order.may_run_ahead() and (order.has_run_out or _has_room(steps))):
                if (step := order.next_step()) is None:
                    break
                steps.append(step)
        new_states: States = select(self._data.generators.get_states(), order.drawn) if order.drawn else {}
        order.drawn.clear()
        steps_by_rank: list[list[Any]] = [[] for _ in range(self._plan.num_shards)]
        for step in steps:
            global_size = sum(map(len, step.indices_per_rank))
            offset = step.advance - global_size  # Leftovers come before the sweep's own first place.
            for own_steps, indices in zip(steps_by_rank, step.indices_per_rank):
                own_steps.append((indices, offset, step.advance, global_size, step.last_indices))
                offset += len(indices)
        return [(own_steps, order.has_run_out, new_states) for own_steps in steps_by_rank]

    def _start_order(self, epochs: contextlib.ExitStack) -> SweepOrder:
        data, plan = self._data, self._plan
        earlier: list[list[Any]] = []
        if plan.leftover is not None:
            with data.set_epoch.repeating(plan.leftover.epochs):
                earlier = SweepOrder(self._source, data.generators, plan.for_leftover()).remaining_batches()
        epochs.enter_context(data.set_epoch.repeating(plan.progress.epochs))
        return SweepOrder(self._source, data.generators, plan, earlier)

    def batches(self) -> Iterator[LocalBatch]:
        if self._source.num_workers:
            return self._read_in_workers()
        return self._read_tasks(self._data.fetcher.read)

    def _read_tasks(self, read: Callable[[Share], Any]) -> Iterator[LocalBatch]:
        while self._tasks:
            share, advance, global_size, check = self._tasks.popleft()
            try:
                local = LocalBatch(read(share), advance, len(share.indices), global_size, check)
            except Exception as error:
                local = LocalBatch(None, advance, check=check, error=error)
            yield local

    def _read_in_workers(self) -> Iterator[LocalBatch]:
        idle = self._data.idle_data_loaders
        data_loader = idle.pop() if idle else data_loader_for_shares(self._source, _ShareQueue())
        data_loader.sampler.shares = self._shares_for_workers  # Persistent workers keep their first sampler.
        data_loader.generator = torch.Generator().manual_seed(self._plan.share_seed(-1))
        # `ForkedRNG` holds a lock, so ranks that are threads of one process fork their workers in turns. filelock,
        # which torch uses, refuses forks that overlap.
        with ForkedRNG(), torch.device("cpu"):
            iterator = iter(data_loader)
        try:
            yield from self._read_tasks(lambda _: next(iterator))
        finally:
            # `zip` never asks its later loaders for their end, and persistent workers must stay all the same.
            is_exhausted = not self._tasks
            stop_workers(data_loader, iterator, is_exhausted)
            if is_exhausted:
                idle.append(data_loader)


def _has_room(steps: list[StepIndices]) -> bool:
    if len(steps) < _STEPS_PER_MESSAGE:
        return True
    is_in_thread = len(steps[0].indices_per_rank) > 1 and threading.current_thread() is not threading.main_thread()
    return is_in_thread and len(steps) * steps[0].advance < _SAMPLES_PER_MESSAGE_IN_THREAD


class _ShareQueue:
    """A sampler that yields the shares in its queue. It goes on after it has been empty."""

    def __init__(self) -> None:
        self.shares: collections.deque[Share] = collections.deque()

    def __iter__(self) -> "_ShareQueue":
        return self

    def __next__(self) -> Share:
        if not self.shares:
            raise StopIteration
        return self.shares.popleft()
