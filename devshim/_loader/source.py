"""What `loader` was given, and one pass over it."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Generator, Iterable, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from .. import _tree
from .._agreement import Link
from .._random import Borrowed, derive

_STORED = (TensorDataset, torch.Tensor, list, tuple, range)


@dataclasses.dataclass(frozen=True)
class Pass:
    """Where a pass starts, and who shares it. `link` is a world of one if the data is this rank's own."""

    seed: int
    number: int
    link: Link
    own_rank: int  # this rank's number in the world, whether or not it shares the data
    lookahead: int = 0  # the most batches that any rank's workers ask for ahead of the loop
    sets_epoch: bool = False  # whatever the user has set since: a resumed pass needs the order that it began with
    skip_samples: int = 0
    skip_steps: int = 0
    owed: "Pass | None" = None  # the end of an earlier pass, which was too short for a step of its own

    def order_seed(self) -> int:
        return derive(self.seed, self.number, self.own_rank - self.link.rank)

    def batch_seed(self, step: int) -> int:
        return derive(self.seed, self.number, self.own_rank, step)


class Regular(NamedTuple):
    """Batches of one size, which can be cut anew for another world."""

    sampler: Any
    batch_size: int
    drop_last: bool


class TooFewLeft(Exception):
    """A pass holds fewer samples than there are ranks."""


class Source:
    """The user's data, taken apart but never changed."""

    def __init__(self, data: Any, per_rank: bool) -> None:
        self.data, self.per_rank = data, per_rank
        is_loader = isinstance(data, DataLoader)
        self.dataset: Any = self.data.dataset if is_loader else data
        self.samplers: list[Any] = []  # from the outermost in
        sampler = self.data._index_sampler if is_loader else None
        while sampler is not None and not any(sampler is outer for outer in self.samplers):
            self.samplers.append(sampler)
            sampler = getattr(sampler, "sampler", None)
        held = [getattr(owner, "generator", None) for owner in (data, *self.samplers)]
        self.generators = list({id(g): g for g in held if isinstance(g, torch.Generator)}.values())
        self.is_distributed = any(isinstance(sampler, DistributedSampler) for sampler in self.samplers)
        self.may_split_itself = any(getattr(sampler, "num_replicas", 1) not in (1, None) for sampler in self.samplers)
        is_stream = isinstance(self.dataset, IterableDataset)
        is_batched = type(data) is DataLoader and (
            self.data.batch_sampler is not None or isinstance(self.data.sampler, BatchSampler)
        )
        self.has_indices = is_batched and not is_stream
        self.has_samples = is_batched and is_stream
        outer = self.samplers[0] if is_loader else None
        is_regular = type(outer) is BatchSampler
        self.regular = (
            Regular(outer.sampler, outer.batch_size, outer.drop_last) if outer is not None and is_regular else None
        )
        self.workers: int = self.data.num_workers if is_loader else 0
        self.prefetch: int = self.workers and self.workers * self.data.prefetch_factor
        self.never_draws = is_loader and data.collate_fn is default_collate and _is_stored(self.dataset)
        self.epochs_given: dict[int, int] = {}

    def facts(self) -> tuple[str, ...]:
        """What ranks that share the data must agree on."""
        settings = f"batch_size={self.regular.batch_size}, drop_last={self.regular.drop_last}, " if self.regular else ""
        return f"dataset: {_outline(self.dataset)}", f"{settings}per_rank={self.per_rank}"

    def sample_count(self) -> int | None:
        if self.regular and not isinstance(self.dataset, IterableDataset):
            return _length(self.regular.sampler)
        return _length(self.dataset) if self.regular or self.has_indices else None

    def step_size(self, ranks: int) -> int:
        assert self.regular is not None
        return self.regular.batch_size * (ranks if self.per_rank else 1)

    def borrowed(self, pass_: Pass) -> Borrowed:
        """The generators for this pass's order. It also tells whatever has `set_epoch`, unless the user does."""
        for owner in self._with_epochs():
            if pass_.sets_epoch or self._is_as_we_left_it(owner):
                owner.set_epoch(pass_.number)
                self.epochs_given[id(owner)] = pass_.number
        return Borrowed(pass_.order_seed(), self.generators)

    def leaves_epoch_to_us(self) -> bool:
        return all(map(self._is_as_we_left_it, self._with_epochs())) and bool(self._with_epochs())

    def _with_epochs(self) -> list[Any]:
        owners = self.samplers if self.has_indices else [*self.samplers, self.dataset]
        return [owner for owner in owners if hasattr(owner, "set_epoch")]

    def _is_as_we_left_it(self, owner: Any) -> bool:
        return bool(epoch_of(owner) == self.epochs_given.get(id(owner), 0))

    def variant(self, **settings: Any) -> Any:
        """The user's DataLoader with other settings. Its own `__setattr__` refuses them."""
        loader = copy.copy(self.data)
        vars(loader).update(settings, _iterator=None)
        return loader


def epoch_of(owner: Any) -> Any:
    """What `set_epoch` last got, or None where that can't be read."""
    return getattr(owner, "epoch", getattr(owner, "_epoch", None))


def drawing(items: Iterable[Any], generators: Borrowed, at_once: int = 1) -> Generator[Any, None, None]:
    """`items`, read under `generators`."""
    with generators:
        remaining = iter(items)
    is_finished = False
    try:
        while not is_finished:
            with generators:
                drawn = list(itertools.islice(remaining, at_once))
            is_finished = len(drawn) < at_once
            yield from drawn
    finally:
        stop_workers(items, remaining, is_finished)


def stop_workers(loader: Any, iterator: Any, is_finished: bool) -> None:
    """A traceback can keep an iterator alive, so its workers are not left to the garbage collector."""
    is_persistent = getattr(loader, "_iterator", None) is iterator
    if hasattr(iterator, "_shutdown_workers") and not (is_finished and is_persistent):
        iterator._shutdown_workers()
        if is_persistent:
            loader._iterator = None


def _length(data: object) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a wrapper around something with no length
        return None


def _is_stored(dataset: Any) -> bool:
    """Whether reading a sample runs none of the user's code."""
    return _is_stored(dataset.dataset) if type(dataset) is Subset else type(dataset) in _STORED


def _outline(dataset: Any) -> str:
    if isinstance(dataset, Subset):
        indices = dataset.indices.tolist() if hasattr(dataset.indices, "tolist") else dataset.indices
        try:
            keys: tuple[Any, ...] = tuple(map(operator.index, indices))
            digest = hash(keys)
        except TypeError:  # such as strings, whose hashes differ between processes
            keys = tuple(key for _, key in _tree.flatten(list(indices)) if isinstance(key, str | int))
            digest = derive(keys)
        return f"a Subset of {len(indices)} ({[*keys[:3]]}..., #{digest % 16**8:08x}) of {_outline(dataset.dataset)}"
    if isinstance(dataset, ConcatDataset):
        return " + ".join(map(_outline, dataset.datasets))
    return "a stream" if _length(dataset) is None else f"length {len(dataset)}"
