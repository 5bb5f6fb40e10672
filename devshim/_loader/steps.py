"""The arithmetic of sharing batches among ranks. A batch here is a list of samples, or `Rows`."""

import copy
import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import _tree


def skipping(batches: Iterable[Any], samples: int) -> Iterator[Any]:
    """What comes after the first `samples`, with no empty batch."""
    for batch in batches:
        if samples < len(batch):
            yield batch[samples:] if samples else batch
        samples = max(samples - len(batch), 0)


def steps(batches: Iterable[Any], ranks: int, per_rank: bool) -> Iterator[list[Any]]:
    """The batches of each step. Only a step that is the only one can have fewer samples than ranks."""
    if ranks == 1:
        yield from ([batch] for batch in batches)
        return
    ready: list[Any] = []
    growing: list[Any] = []
    for batch in batches:
        growing.append(batch)
        if (len(growing) if per_rank else count(growing)) >= ranks:
            yield from filter(None, [ready])
            ready, growing = growing, []
    yield from filter(None, [ready, growing] if count(growing) >= ranks else [ready + growing])


def count(step: list[Any]) -> int:
    return sum(map(len, step))


def share(step: list[Any], rank: int, ranks: int, per_rank: bool) -> Any:
    if len(step) == ranks and (per_rank or ranks == 1):
        return step[rank]
    whole = functools.reduce(operator.add, step)
    size, larger = divmod(len(whole), ranks)
    start = rank * size + min(rank, larger)
    return whole[start : start + size + (rank < larger)]


def chunks(samples: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    while (chunk := list(itertools.islice(samples, size))) and (len(chunk) == size or not drop_last):
        yield chunk


def _is_column(leaf: Any) -> bool:
    if isinstance(leaf, list | tuple) and not hasattr(leaf, "_fields"):
        return not any(torch.is_tensor(item) or _tree.is_array(item) for _, item in _tree.flatten(leaf))
    return (torch.is_tensor(leaf) or _tree.is_array(leaf)) and leaf.ndim > 0


def _copy_column(leaf: Any) -> Any:
    return leaf.clone() if torch.is_tensor(leaf) else copy.copy(leaf) if _is_column(leaf) else leaf


class Rows:
    """A collated batch, cut and joined along dimension 0 of its tensors, arrays and lists of plain values."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self._leaves = dict(_tree.flatten(batch, "batch", _is_column))
        lengths = {path: len(leaf) for path, leaf in self._leaves.items() if _is_column(leaf)}
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"shard=True splits a batch along dimension 0, but its fields have these lengths: {lengths}. "
                "Give every field one row a sample, or pass a plain DataLoader, which is split before collating."
            )
        self._length = max(lengths.values())

    @staticmethod
    def copied(batch: Any) -> "Rows":
        """Steps are put together a batch ahead, and a stream may reuse its containers and buffers."""
        return Rows(_tree.map_leaves(_copy_column, batch, _is_column))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> "Rows":
        return self._holding(leaf[span] if _is_column(leaf) else leaf for leaf in self._leaves.values())

    def __add__(self, other: "Rows") -> "Rows":
        return self._holding(_joined(path, leaf, other._leaves.get(path)) for path, leaf in self._leaves.items())

    def _holding(self, leaves: Iterable[Any]) -> "Rows":
        return Rows(_tree.unflatten(self.batch, list(leaves), _is_column))


def _joined(path: str, first: Any, second: Any) -> Any:
    if not _is_column(first):
        return first
    try:
        if isinstance(first, list | tuple):
            return first + second
        return (torch.cat if torch.is_tensor(first) else sys.modules["numpy"].concatenate)([first, second])
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"A batch with fewer samples than ranks must join its neighbour, but {path} does not fit ({error}). "
            "Drop the short batch, or pass a plain DataLoader, which is joined before collating."
        ) from None
