"""Slices and joins batches that are already collated, for `shard=True` on an iterable that devshim can't look into."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch

from .._utils import pytree
from .._utils.arrays import get_numpy, is_array


class CollatedBatch:
    """A collated batch that acts like a list of samples.

    Its *columns* have one entry for each sample: tensors and arrays along dimension 0, and lists of plain values. Any
    other leaf is the same in every slice.
    """

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.leaves = dict(pytree.flatten(batch, "batch", _is_column))  # By path.
        lengths = {path: len(leaf) for path, leaf in self.leaves.items() if _is_column(leaf)}
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"shard=True splits a batch along dimension 0, but its fields have these lengths: {lengths}. "
                "Give every field one row a sample, or pass a plain DataLoader, which is split before collating."
            )
        self._length = max(lengths.values())

    @staticmethod
    def copy_of(batch: Any) -> "CollatedBatch":
        """Copy the columns. Steps are put together one batch ahead, and a stream may reuse its buffers meanwhile."""
        return CollatedBatch(pytree.map_leaves(_copy_if_column, batch, _is_column))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, samples: slice) -> "CollatedBatch":
        return self._with_leaves(leaf[samples] if _is_column(leaf) else leaf for leaf in self.leaves.values())

    def __add__(self, other: "CollatedBatch") -> "CollatedBatch":
        return self._with_leaves(_concatenate(path, leaf, other.leaves.get(path)) for path, leaf in self.leaves.items())

    def _with_leaves(self, leaves: Iterable[Any]) -> "CollatedBatch":
        return CollatedBatch(pytree.unflatten(self.batch, list(leaves), _is_column))


def guess_num_samples(batch: Any) -> int | None:
    """Return the length that most of a batch's fields have, or None if it has none."""
    lengths = [len(leaf) for leaf in pytree.leaves(batch, _is_column) if _is_column(leaf)]
    return collections.Counter(lengths).most_common(1)[0][0] if lengths else None


def refuse_list_of_samples(batch: Any) -> None:
    """Refuse a list with one tensor for each sample, whose tensors would be cut as if they were fields.

    `[x, y]` and `[ids, mask, labels]` are lists too, so only a longer run of tensors of one kind counts as samples.
    """
    for path, leaf in pytree.flatten(batch, "batch", _is_list_of_samples):
        if _is_list_of_samples(leaf):
            raise ValueError(
                f"shard=True splits each tensor along dimension 0, but {path} is a list of {len(leaf)} similar "
                "tensors. If each is a sample, stack them, or call devshim.split() on the list. If each is a field, "
                "yield a tuple."
            )


def _is_list_of_samples(value: Any) -> bool:
    if type(value) is not list or len(value) < 3 or not all(map(torch.is_tensor, value)):
        return False
    is_one_kind = len({(tensor.dtype, tensor.ndim) for tensor in value}) == 1
    return is_one_kind and (len(value) > 3 or value[0].is_floating_point())


def _is_column(leaf: Any) -> bool:
    if isinstance(leaf, list | tuple) and not pytree.is_namedtuple(leaf):
        return not pytree.holds_tensor_or_array(leaf)
    return (torch.is_tensor(leaf) or is_array(leaf)) and leaf.ndim > 0


def _copy_if_column(leaf: Any) -> Any:
    if torch.is_tensor(leaf):
        return leaf.clone()
    return copy.copy(leaf) if _is_column(leaf) else leaf


def _concatenate(path: str, first: Any, second: Any) -> Any:
    if not _is_column(first):
        return first
    try:
        if isinstance(first, list | tuple):
            return first + second
        if torch.is_tensor(first):
            return torch.cat([first, second])
        return get_numpy().concatenate([first, second])
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"A batch with fewer samples than ranks must join its neighbour, but {path} does not fit ({error}). "
            "Drop the short batch, or pass a plain DataLoader, which is joined before collating."
        ) from None
