"""`split`."""

import collections
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from .._backends.sharding import spread_batch
from .._runtime import RankContext, current_context
from .._runtime.current_batch import BatchInfo, current_batches, show_batch_to_tools
from .._utils import pytree
from .._utils.arguments import check_int
from .._utils.arrays import is_array
from .same_data import check_same_value
from .splitting import share_of

T = TypeVar("T")

# The key of `split`'s latest batch in `CurrentBatches`. No object has this id.
_SOURCE = 0
_COMPARED_CALLS = (1, 2, 16, 256)


def split(value: T, dim: int = 0) -> T:
    """Take this rank's share of a batch that every rank holds whole. It is for loops with no DataLoader.

    The shares are in rank order, differ by at most one sample, and may be empty. `gather` undoes it, and `backward`
    takes its default weight from it. Nothing is moved to another device. All ranks must call this, since the first
    call and a few later ones compare their batches.

    Args:
        value: A tensor, an array, or a tuple, dict or other nest of them, each with one entry a sample along `dim`.
            A list is taken as a list of samples, so pass `(x, y)` and not `[x, y]`.
        dim: The dimension of the samples.

    Returns:
        The same shape of thing as `value`. Its tensors are views.

    Raises:
        MismatchError: The ranks passed different batches.

    Example:
        >>> x, y = devshim.split((torch.ones(64, 8), torch.zeros(64)))
        >>> len(x)  # On three ranks: 22, 21 and 21.
        64
    """
    dim = check_int(dim, "dim", -64, 63)
    context = current_context()
    lengths = {path: _length(path, leaf, dim) for path, leaf in _columns(value)}
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"split() shares out samples along dimension {dim}, but the fields have these lengths: {lengths}. "
            "Pass tensors, arrays or lists that each have one entry a sample."
        )
    num_samples = max(lengths.values())
    share = share_of(num_samples, context.rank, context.world_size)
    result: T = pytree.map_leaves(lambda leaf: _take(leaf, share, dim), value, _is_list_of_samples)
    if context.world_size > 1 and _is_time_to_compare(context, value):
        check_same_value(context, value)
    _record(context, BatchInfo(share.stop - share.start, num_samples, f"a split batch of {num_samples} samples"))
    spread_batch(context.backend, result, dim)
    show_batch_to_tools(result, num_samples)
    return result


class _CallCounts(collections.Counter[object]):
    """How often one rank has split each kind of batch."""


def _is_time_to_compare(context: RankContext, value: Any) -> bool:
    """Comparing waits for the other ranks and for the device. A DataLoader's worker can't reach either."""
    kind = tuple((path, getattr(leaf, "dtype", None), getattr(leaf, "ndim", None)) for path, leaf in _columns(value))
    counts = context.state(_CallCounts)
    counts[kind] += 1
    return counts[kind] in _COMPARED_CALLS and get_worker_info() is None


def _is_list_of_samples(value: Any) -> bool:
    is_tuple_of_values = type(value) is tuple and not pytree.holds_tensor_or_array(value) and not _holds_list(value)
    return isinstance(value, list | range) or is_tuple_of_values


def _holds_list(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, list) for value in values)


def _is_column(leaf: Any) -> bool:
    return _is_list_of_samples(leaf) or ((torch.is_tensor(leaf) or is_array(leaf)) and leaf.ndim > 0)


def _columns(value: Any) -> list[tuple[str, Any]]:
    return [(path, leaf) for path, leaf in pytree.flatten(value, "value", _is_list_of_samples) if _is_column(leaf)]


def _length(path: str, column: Any, dim: int) -> int:
    if _is_list_of_samples(column):
        return len(column)
    if not -column.ndim <= dim < column.ndim:
        raise ValueError(f"dim is {dim}, but {path} has shape {tuple(column.shape)}. Split that field on its own.")
    return int(column.shape[dim])


def _take(leaf: Any, share: slice, dim: int) -> Any:
    if not _is_column(leaf):
        return leaf
    if _is_list_of_samples(leaf):
        return leaf[share]
    return leaf[(*[slice(None)] * (dim % leaf.ndim), share)]


def _record(context: RankContext, info: BatchInfo) -> None:
    batches = current_batches(context)
    # An evaluation between a step's `split` and its `backward` must not change that step's weight.
    if torch.is_grad_enabled() or not batches.has_training_batch:
        batches.add(_SOURCE, info)
        batches.ended_sources.append(_SOURCE)
    else:
        batches.evaluation_size = info.local_size
