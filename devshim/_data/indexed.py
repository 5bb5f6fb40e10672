"""Reads a dataset with indices. Rank 0 runs the sampler and scatters the indices, and each rank reads its own.

Each batch is read under a seed of its own, so random augmentation repeats after a resume, with any number of workers.
"""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch

from .._runtime import Call
from .._runtime.control import ControlChannel
from .._utils.rng import ForkedRNG
from .fetch import IndicesThatSeed, fetch_samples, sampler_attribute
from .iteration import stop_workers
from .order import STEPS_PER_CHUNK, StepIndices, SweepOrder
from .plan import LocalBatch, SweepPlan, TooFewSamples
from .same_data import check_same_data_and_sampler
from .source import DataSource
from .steering import warn_if_steered


class _ReadTask(NamedTuple):
    """One local batch to read."""

    indices: list[Any]
    seed: int
    advance: int  # These two are as in `LocalBatch`.
    global_size: int


class IndexedReader:
    """Yields this rank's batches, for a `DataSource` that `is_indexed`."""

    def __init__(self, source: DataSource, warn: Callable[[str], None]) -> None:
        self._source = source
        self._warn = warn
        self._order = SweepOrder(source)
        self._idle_data_loaders: list[Any] = []  # Kept from sweep to sweep, for their persistent workers.
        self._has_compared_ranks = False

    def count_steps(self, plan: SweepPlan) -> int:
        return self._order.count_steps(plan)

    def read(self, plan: SweepPlan, channel: ControlChannel) -> Generator[LocalBatch, None, None]:
        source = self._source
        samples_ahead = self._order.must_sample_ahead(plan)
        follows_loop = source.has_custom_sampler and plan.prefetch_steps == 0 and not samples_ahead
        tasks = _TaskQueue(self._order.steps(plan), plan, channel, source if follows_loop else None)
        tasks.receive_chunk()
        if plan.num_shards > 1 and not self._has_compared_ranks and tasks.pending:
            self._has_compared_ranks = True
            check_same_data_and_sampler(source, plan, channel, tasks.first_global_batch, self._warn)
        if source.num_workers:
            yield from self._read_in_workers(tasks, plan)
        elif source.follows_loop and samples_ahead and channel.rank == 0:
            yield from warn_if_steered(self._read_in_this_process(tasks), source.samplers, self._warn)
        else:
            yield from self._read_in_this_process(tasks)

    def _read_in_this_process(self, tasks: "_TaskQueue") -> Iterator[LocalBatch]:
        data_loader = self._source.data
        rng = ForkedRNG() if self._source.may_draw_random_numbers else None

        def read(task: _ReadTask) -> Any:
            if rng is None:
                return data_loader.collate_fn(fetch_samples(data_loader, task.indices))
            with rng.reseeded(task.seed):
                return data_loader.collate_fn(fetch_samples(data_loader, task.indices))

        return (_run(read, task, is_last) for task, is_last in tasks)

    def _read_in_workers(self, tasks: "_TaskQueue", plan: SweepPlan) -> Iterator[LocalBatch]:
        """Read through a copy of the user's DataLoader, whose sampler is the queue of this rank's tasks."""
        attribute = sampler_attribute(self._source.data)
        if self._idle_data_loaders:
            data_loader = self._idle_data_loaders.pop()
        else:
            data_loader = self._source.copy_data_loader(**{attribute: _TaskSampler()})
        data_loader.generator = plan.worker_generator()
        tasks.send_to(getattr(data_loader, attribute).add)
        # `ForkedRNG` holds a lock, so ranks that are threads of one process fork their workers in turns. filelock,
        # which torch uses, refuses forks that overlap.
        with ForkedRNG(), torch.device("cpu"):
            iterator = iter(data_loader)
        is_exhausted = False
        try:
            for task, is_last in tasks:
                local = _run(lambda _: next(iterator), task, is_last)
                is_exhausted = bool(is_last)  # `zip` may never ask again, and persistent workers must stay.
                yield local
            is_exhausted = True
        finally:
            stop_workers(data_loader, iterator, is_exhausted)
            if is_exhausted:
                self._idle_data_loaders.append(data_loader)


def _run(read: Callable[[_ReadTask], Any], task: _ReadTask, is_last: bool | None) -> LocalBatch:
    try:
        return LocalBatch(read(task), task.advance, len(task.indices), task.global_size, is_last)
    except Exception as error:
        return LocalBatch(None, task.advance, is_last=is_last, error=error)


class _TaskQueue:
    """Iterates over this rank's tasks for one sweep, each with whether it is the last.

    They come from rank 0, a chunk of steps at a time. Receiving is a collective call, so it happens in the training
    loop, at the same step on every rank. `steerable` is the data, if its sampler must not be run ahead of the loop.
    """

    def __init__(
        self, steps: Iterator[StepIndices], plan: SweepPlan, channel: ControlChannel, steerable: DataSource | None
    ) -> None:
        self.pending: collections.deque[_ReadTask] = collections.deque()
        self.first_global_batch: list[Any] = []  # Only rank 0 knows it.
        self._steps = steps  # Only rank 0 reads these.
        self._plan = plan
        self._channel = channel
        self._step_numbers = itertools.count(plan.first_step)
        self._has_more_chunks = True
        self._on_receive: Callable[[_ReadTask], None] | None = None
        self._follows_loop = steerable is not None
        # The queue stays ahead of what any rank's workers prefetch, and one more task shows which is the last.
        self._min_pending = 1 if self._follows_loop else plan.prefetch_steps + 2
        self._chunk_size = 1 if self._follows_loop else plan.prefetch_steps + STEPS_PER_CHUNK
        self._num_steps_left = None if steerable is None else _declared_steps_left(steerable, plan)

    def __iter__(self) -> Iterator[tuple[_ReadTask, bool | None]]:
        while True:
            if self._has_more_chunks and len(self.pending) < self._min_pending:
                self.receive_chunk()
            if not self.pending:
                return
            task = self.pending.popleft()
            if not self._follows_loop:
                yield task, not self.pending
            elif self._num_steps_left is None:
                yield task, None
            else:
                self._num_steps_left -= 1
                yield task, self._num_steps_left == 0

    def send_to(self, on_receive: Callable[[_ReadTask], None]) -> None:
        """Call `on_receive` with each pending task, and with each later one as it arrives."""
        self._on_receive = on_receive
        for task in self.pending:
            on_receive(task)

    def receive_chunk(self) -> None:
        channel = self._channel
        chunk_per_rank: list[list[tuple[int, int, list[Any]]]] = []
        if channel.rank == 0:
            chunk_per_rank = [[] for _ in range(channel.world_size)]
            for step in itertools.islice(self._steps, self._chunk_size):
                if not self.first_global_batch:
                    self.first_global_batch = step.global_batch()
                global_size = sum(map(len, step.indices_per_rank))
                for chunk, indices in zip(chunk_per_rank, step.indices_per_rank):
                    chunk.append((step.advance, global_size, indices))
        chunk = channel.scatter(Call("the loader's next batches"), chunk_per_rank)
        self._has_more_chunks = len(chunk) == self._chunk_size
        for advance, global_size, indices in chunk:
            if advance < channel.world_size:
                raise TooFewSamples(advance, channel.world_size)
            task = _ReadTask(indices, self._plan.batch_seed(next(self._step_numbers)), advance, global_size)
            self.pending.append(task)
            if self._on_receive is not None:
                self._on_receive(task)


def _declared_steps_left(source: DataSource, plan: SweepPlan) -> int | None:
    """Return how many steps the sampler's `len()` promises. A sampler that the loop may steer can't be read ahead."""
    if source.fixed_batching:
        num_steps = source.num_steps_if_fixed_size(plan.num_shards, plan.skip_samples)
        return None if num_steps is None else num_steps - plan.skip_steps
    with ForkedRNG(plan.order_seed(), source.generators):  # A batch sampler's `len()` may draw random numbers.
        num_batches = source.num_batches()
    return None if num_batches is None else num_batches - plan.first_step


class _TaskSampler:
    """A batch sampler that yields the tasks that were added to it."""

    def __init__(self) -> None:
        self._tasks: collections.deque[_ReadTask] = collections.deque()

    def add(self, task: _ReadTask) -> None:
        self._tasks.append(task)

    def __iter__(self) -> Iterator[IndicesThatSeed]:
        while self._tasks:
            task = self._tasks.popleft()
            yield IndicesThatSeed(task.indices, task.seed)
