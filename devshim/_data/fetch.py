"""Reads one batch of a dataset with indices, in this process or in a DataLoader's worker.

Each sample is read under a seed of its own, so its augmentation is the same on any number of ranks and workers, and
takes nothing from the loop's generators. That costs time, so a dataset is only watched until it is seen to draw.
"""

import functools
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import StackDataset, Subset, default_collate

from .._utils import compat
from .._utils.rng import ForkedRNG, get_numpy_random, seed_cpu_generators
from .generators import GeneratorSet, States
from .source import DataSource

# An odd multiplier that spreads neighbouring places over all seeds.
_SEED_STRIDE = 0x9E3779B97F4A7C15
_HAS_DRAWN = object()


class Share(NamedTuple):
    """The samples that one rank reads for one step."""

    indices: list[Any]
    first_place: int  # The first one's place in the sweep. The others follow it.
    sample_seed: int
    share_seed: int


class Fetcher:
    """Reads and collates shares. `takes_lists` says that the dataset is indexed with a whole batch at once."""

    def __init__(self, dataset: Any, collate_fn: Any, takes_lists: bool, may_draw: bool) -> None:
        self._may_draw = may_draw
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._takes_lists = takes_lists
        self._reads_one_by_one = not takes_lists and not _reads_whole_batches(dataset)
        self._generators = GeneratorSet()
        self._fingerprints: object = None
        self._states: States = {}  # As they were with those fingerprints.
        self._rng = ForkedRNG()
        seed_numpy = getattr(get_numpy_random(), "seed", lambda _: None)
        self._seeders = random.seed, torch.default_generator.manual_seed, seed_numpy
        self._draws: bool | None = None  # The first batch shows it, and a later one may set it.

    def read(self, share: Share) -> Any:
        if not self._may_draw:
            return self._read_at_once(share.indices)
        if self._draws is False and (batch := self._read_unless_it_draws(share.indices)) is not _HAS_DRAWN:
            return batch
        with self._rng.reseeded(None if self._reads_one_by_one else share.share_seed):
            batch = self._read_seeded(share)
        self._draws = bool(self._draws)
        return batch

    def _read_unless_it_draws(self, indices: list[Any]) -> Any:
        """If the dataset draws after all, forget its draws, its batch and its error."""
        generators = self._generators
        with ForkedRNG.lock:
            before = generators.fingerprints()
            if before != self._fingerprints:
                self._fingerprints, self._states = before, generators.get_states(before)
            try:
                batch = self._read_at_once(indices)
                if generators.fingerprints() == before:
                    return batch
            except Exception:
                if generators.fingerprints() == before:
                    raise
            generators.set_states(self._states)
        self._draws = True
        return _HAS_DRAWN

    def _read_at_once(self, indices: list[Any]) -> Any:
        return self._collate_fn(self.get_samples(indices))

    def get_samples(self, indices: list[Any]) -> Any:
        """Read what `collate_fn` gets, as the DataLoader itself would."""
        dataset = self._dataset
        if self._takes_lists:
            return dataset[indices]
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def _read_seeded(self, share: Share) -> Any:
        if not self._reads_one_by_one:
            return self._note_draws(self._read_at_once, share.indices)
        seed_python, seed_torch, seed_numpy = self._seeders
        samples = []
        read = self.get_samples if self._draws else functools.partial(self._note_draws, self.get_samples)
        for place, index in enumerate(share.indices, share.first_place):
            seed = (share.sample_seed + place * _SEED_STRIDE) % 2**63
            seed_python(seed)
            seed_torch(seed)
            seed_numpy(seed >> 32)  # With torch's seed, it would draw from the same stream of bits.
            samples += read([index])
        if self._collate_fn is default_collate:
            return default_collate(samples)
        seed_cpu_generators(share.share_seed)
        return self._note_draws(self._collate_fn, samples)

    def _note_draws(self, function: Any, argument: Any) -> Any:
        if self._draws:
            return function(argument)
        before = self._generators.fingerprints()
        result = function(argument)
        if self._generators.fingerprints() != before:
            self._draws = True
        return result


def _reads_whole_batches(dataset: Any) -> bool:
    """Whether `__getitems__` does work of its own. Those of torch's wrappers only pass the indices on."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is Subset.__getitems__:
        return _reads_whole_batches(dataset.dataset)
    if method is StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(_reads_whole_batches, parts.values() if isinstance(parts, dict) else parts))
    return bool(getattr(dataset, "__getitems__", None))


class _WorkerDataset:
    """The dataset of a DataLoader whose workers read shares. Its `start` is that DataLoader's `worker_init_fn`."""

    def __init__(self, data_loader: Any, takes_lists: bool, may_draw: bool) -> None:
        self._arguments = data_loader.dataset, data_loader.collate_fn, takes_lists, may_draw
        self._worker_init_fn = data_loader.worker_init_fn

    def start(self, worker_id: int) -> None:
        self._fetcher = Fetcher(*self._arguments)
        compat.set_worker_dataset(self._arguments[0])  # The user's code expects to find its own there.
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)

    def __getitem__(self, share: Share) -> Any:
        return self._fetcher.read(share)


def _as_it_is(batch: Any) -> Any:
    return batch


def data_loader_for_shares(source: DataSource, shares: Iterable[Share], **settings: Any) -> Any:
    """Return a copy of the user's DataLoader, whose workers read these shares."""
    data_loader = source.copy_data_loader(**settings)
    dataset = _WorkerDataset(data_loader, source.takes_lists, source.may_draw)
    vars(data_loader).update(
        dataset=dataset, worker_init_fn=dataset.start, collate_fn=_as_it_is, sampler=shares, batch_sampler=None
    )
    return data_loader
