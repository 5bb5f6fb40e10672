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
from .._utils.rng import ForkedRNG, seed_cpu_generators
from .iteration import stop_workers
from .order import STEPS_PER_CHUNK, EpochOrder, StepIndices
from .plan import EpochPlan, LocalBatch, TooFewSamples
from .source import DataSource


class _ReadTask(NamedTuple):
    """One local batch to read."""

    indices: list[Any]
    seed: int
    num_samples: int  # As in `LocalBatch`.


class IndexedReader:
    """Yields this rank's batches, for a `DataSource` that `is_indexed`."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._order = EpochOrder(source)
        self._idle_data_loaders: list[Any] = []  # Kept from epoch to epoch, for their persistent workers.

    def count_steps(self, plan: EpochPlan) -> int:
        return self._order.count_steps(plan)

    def read(self, plan: EpochPlan, channel: ControlChannel) -> Generator[LocalBatch, None, None]:
        tasks = _TaskQueue(self._order.steps(plan), plan, channel)
        if self._source.num_workers:
            return self._read_in_workers(tasks, plan)
        return self._read_in_this_process(tasks)

    def _read_in_this_process(self, tasks: "_TaskQueue") -> Generator[LocalBatch, None, None]:
        data_loader = self._source.data
        rng = ForkedRNG()
        for task in tasks:
            if self._source.may_draw_random_numbers:
                with rng.reseeded(task.seed):
                    batch = _fetch(data_loader, task.indices)
            else:
                batch = _fetch(data_loader, task.indices)
            yield LocalBatch(batch, task.num_samples)

    def _read_in_workers(self, tasks: "_TaskQueue", plan: EpochPlan) -> Generator[LocalBatch, None, None]:
        """Read through a copy of the user's DataLoader, whose sampler is the queue of this rank's tasks."""
        sampler_attribute = "sampler" if self._source.data.batch_sampler is None else "batch_sampler"
        if self._idle_data_loaders:
            data_loader = self._idle_data_loaders.pop()
        else:
            data_loader = self._source.copy_data_loader(**{sampler_attribute: _TaskSampler()})
        data_loader.generator = torch.Generator().manual_seed(plan.batch_seed(-1))  # It gives the workers' seeds.
        tasks.on_receive = getattr(data_loader, sampler_attribute).add
        tasks.receive_chunk()  # The workers ask for indices as soon as they start.
        # This takes a lock, so replica threads fork in turns. filelock, which torch uses, refuses overlapping forks.
        with ForkedRNG():
            iterator = iter(data_loader)
        is_exhausted = False
        try:
            for task in tasks:
                yield LocalBatch(next(iterator), task.num_samples)
            is_exhausted = True
            self._idle_data_loaders.append(data_loader)
        finally:
            stop_workers(data_loader, iterator, is_exhausted)


class _TaskQueue:
    """Iterates over this rank's tasks for one epoch. They come from rank 0, a chunk of steps at a time.

    Receiving is a collective call, so it happens in the training loop, at the same step on every rank. It stays ahead
    of what any rank's workers prefetch.
    """

    def __init__(self, steps: Iterator[StepIndices], plan: EpochPlan, channel: ControlChannel) -> None:
        self._steps = steps  # Only rank 0 reads these.
        self._plan = plan
        self._channel = channel
        self._step_numbers = itertools.count(plan.first_step)
        self._tasks: collections.deque[_ReadTask] = collections.deque()
        self._has_more_chunks = True
        self.on_receive: Callable[[_ReadTask], None] | None = None  # Called with each task as it arrives.

    def __iter__(self) -> Iterator[_ReadTask]:
        while True:
            if self._has_more_chunks and len(self._tasks) <= self._plan.prefetch_steps + 1:
                self.receive_chunk()
            if not self._tasks:
                return
            yield self._tasks.popleft()

    def receive_chunk(self) -> None:
        channel = self._channel
        chunk_size = STEPS_PER_CHUNK + self._plan.prefetch_steps
        chunk_per_rank = []
        if channel.rank == 0:
            steps = list(itertools.islice(self._steps, chunk_size))
            for rank in range(channel.world_size):
                chunk_per_rank.append([(step.num_samples, step.indices_per_rank[rank]) for step in steps])
        chunk = channel.scatter(Call("the loader's next batches"), chunk_per_rank)
        self._has_more_chunks = len(chunk) == chunk_size
        for num_samples, indices in chunk:
            if num_samples < channel.world_size:
                raise TooFewSamples(num_samples, channel.world_size)
            task = _ReadTask(indices, self._plan.batch_seed(next(self._step_numbers)), num_samples)
            self._tasks.append(task)
            if self.on_receive is not None:
                self.on_receive(task)


def _fetch(data_loader: Any, indices: list[Any]) -> Any:
    """Read and collate one batch, as the DataLoader itself would."""
    dataset = data_loader.dataset
    if data_loader.batch_sampler is None:  # With `batch_size=None`, the dataset gets all the indices at once.
        samples = dataset[indices]
    elif getattr(dataset, "__getitems__", None):
        samples = dataset.__getitems__(indices)
    else:
        samples = [dataset[index] for index in indices]
    return data_loader.collate_fn(samples)


class _TaskSampler:
    """A batch sampler that yields the tasks that were added to it."""

    def __init__(self) -> None:
        self._tasks: collections.deque[_ReadTask] = collections.deque()

    def add(self, task: _ReadTask) -> None:
        self._tasks.append(task)

    def __iter__(self) -> Iterator["_IndicesThatSeed"]:
        while self._tasks:
            yield _IndicesThatSeed(self._tasks.popleft())


class _IndicesThatSeed:
    """Unpickles as a plain list of indices, and seeds the process that unpickles it.

    The DataLoader pickles each batch's indices to send them to a worker. So whichever worker gets the batch is seeded
    just before it reads it, and the user's dataset needs no wrapper.
    """

    def __init__(self, task: _ReadTask) -> None:
        self._task = task

    def __reduce__(self) -> Any:
        return _seed_and_return, (self._task.seed, self._task.indices)


def _seed_and_return(seed: int, indices: list[Any]) -> list[Any]:
    seed_cpu_generators(seed)
    return indices
