"""Watches the batches that the loop gets, and has loaders read them in a way that any world size repeats."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ...._data.same_data import summarize
from ...._runtime.hooks import TOOL_HOOKS, GivenBatch
from ...._utils import compat, pytree
from ...._utils.frames import is_devshim_file, user_line
from ...._utils.log import log_and_ignore
from ...._utils.rng import ForkedRNG, derive_seed
from ..events import Batch, Fact, OwnData
from .draws import DrawSteering
from .journal import Journal

# A dataset may flip a coin of its own, which two reads would often miss.
_READS_TO_INSPECT = 8


class DataWatcher:
    def __init__(self, journal: Journal, draws: DrawSteering, on_batch: Callable[[Batch], None]) -> None:
        self._journal = journal
        self._plan = journal.plan
        self._draws = draws
        self._on_batch = on_batch
        self._enlarged: weakref.WeakSet[Any] = weakref.WeakSet()
        self._rng = ForkedRNG()
        self._imitated_ranks = self._plan.imitated_ranks if self._plan.nprocs == 1 and not journal.is_natural else 1

    def install(self) -> None:
        TOOL_HOOKS.max_steps_per_pass = self._plan.steps_per_pass
        TOOL_HOOKS.min_batch_size = self._imitated_ranks
        TOOL_HOOKS.on_batch = self._record_batch
        TOOL_HOOKS.on_loader = self._adapt_data_loader
        TOOL_HOOKS.on_own_batch_statistics = lambda: self._journal.observe(Fact.OWN_BATCH_STATISTICS)
        plain_iter = DataLoader.__iter__

        def watched_iter(data_loader: DataLoader[Any]) -> Any:
            if not is_devshim_file(compat.caller_frame().f_code.co_filename):
                self._note_plain_pass(data_loader)
            return plain_iter(data_loader)

        DataLoader.__iter__ = watched_iter  # type: ignore[method-assign]

    def _record_batch(self, given: GivenBatch) -> None:
        journal = self._journal
        with compat.disable_torch_function():
            shapes = [leaf.shape for leaf in pytree.leaves(given.batch) if isinstance(leaf, torch.Tensor)]
        journal.batch_sizes = {size for shape in shapes for size in shape}
        if given.step is not None and given.step + 1 == self._plan.steps_per_pass:
            journal.observe(Fact.CUT_PASS)
        tensors = journal.summarize(given.batch) if torch.is_grad_enabled() else []
        self._on_batch(Batch(user_line(), tensors, given.step, None if given.is_own else given.size, given.is_own))

    def _note_plain_pass(self, data_loader: Any) -> None:
        if _has_distributed_sampler(data_loader):
            self._journal.observe(Fact.DISTRIBUTED_SAMPLER)
            self._enlarge_batches(data_loader)
        elif torch.is_grad_enabled():
            self._journal.observe(Fact.PLAIN_DATA_LOADER)

    def _adapt_data_loader(self, data: Any, per_rank: bool, shard: bool | None) -> None:
        self._journal.observe(Fact.LOADER)
        if per_rank or not _reads_whole_dataset(data):
            self._journal.write(OwnData(None))
        elif shard is False:
            self._journal.write(OwnData(self._fingerprint(data.dataset)))
        if not isinstance(data, DataLoader) or self._journal.is_natural:
            return
        if _has_distributed_sampler(data):
            self._journal.observe(Fact.DISTRIBUTED_SAMPLER)
        if per_rank or _has_distributed_sampler(data):
            self._enlarge_batches(data)
        if not isinstance(data.dataset, IterableDataset):
            self._look_for_own_generator(data)
            if data.num_workers:  # The draws of `collate_fn` can only be steered in this process.
                self._journal.observe(Fact.WORKERS)
                vars(data).update(num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)

    def _fingerprint(self, dataset: Any) -> int | None:
        with log_and_ignore("read a few samples, whose errors the loop will meet itself", Exception):
            size = len(dataset)
            with self._draws.paused(), self._rng.reseeded(0):
                return derive_seed(size, summarize([dataset[index] for index in (0, size // 2, size - 1)]))
        return None

    def _enlarge_batches(self, data_loader: Any) -> None:
        if isinstance(data_loader.batch_sampler, BatchSampler) and data_loader not in self._enlarged:
            self._enlarged.add(data_loader)
            data_loader.batch_sampler.batch_size *= self._imitated_ranks

    def _look_for_own_generator(self, data_loader: Any) -> None:
        reads = []
        with log_and_ignore("read a sample, whose error the loop will meet itself", Exception), self._draws.paused():
            for _ in range(_READS_TO_INSPECT):
                with self._rng.reseeded(0):
                    reads.append(summarize(data_loader.dataset[0]))
        if any(read != reads[0] for read in reads):
            self._journal.observe(Fact.OWN_GENERATOR)
            if data_loader.worker_init_fn is None:  # That may give each worker a seed.
                self._draws.note_unsteered_noise(f"the dataset at {user_line()}", lambda: derive_seed(reads))


def _reads_whole_dataset(data: Any) -> bool:
    if not isinstance(data, DataLoader) or type(data.batch_sampler) is not BatchSampler:
        return False
    return type(data.batch_sampler.sampler) in (RandomSampler, SequentialSampler)


def _has_distributed_sampler(data_loader: Any) -> bool:
    samplers = (data_loader.sampler, getattr(data_loader.batch_sampler, "sampler", None))
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers)
