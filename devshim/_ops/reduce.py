"""`reduce`. Tensors and arrays are reduced in buckets, and Python numbers in Python, which keeps them exact."""

import functools
import math
import numbers
from typing import Any, TypeVar

import torch

from .._backends.sharding import gather_whole
from .._runtime import Call, collective, current_context
from .._utils import pytree
from .._utils.arguments import check_choice
from .._utils.arrays import is_array, is_numpy_scalar
from .._utils.tensors import is_fsdp_tensor
from . import staging
from .all_reduce import all_reduce_tensors
from .weights import apply_weight, check_weight, describe_op, divide_by_total

T = TypeVar("T")


@collective
def reduce(value: T, op: str = "mean", *, weight: float | torch.Tensor | None = None) -> T:
    """Combine a value over the ranks, such as a loss or a count. All ranks must call this, and all get the result.

    Mappings are matched by key, and NaN propagates. Sums and products of integer tensors are int64, and their mean
    is float64 (float32 on a TPU and on MPS). Half precision is accumulated in float32, Python numbers keep their
    precision, and the sum of booleans is a count.

    Args:
        value: A tensor, a number, a NumPy array, or any nest of them. It is not changed.
        op: "mean", "sum", "min", "max" or "prod".
        weight: This rank's weight in a mean, as a number or a 0-d tensor. For a mean over a batch, pass `len(x)`,
            since shares can be unequal. A rank with weight 0 adds nothing, even a NaN. If all weights are 0, the mean
            is NaN. A device tensor is read to the CPU only if `value` holds a Python number.

    Returns:
        A nest like `value`. Each leaf is of the kind that it was, on the same device, and detached.

    Example:
        >>> devshim.reduce({"correct": 45, "seen": 50}, "sum")
        {'correct': 45, 'seen': 50}
    """
    op = check_choice(op, ("mean", "sum", "min", "max", "prod"), "op")
    weight = check_weight(weight, op)
    context = current_context()
    leaves = pytree.flatten(value, "value", pytree.is_set)

    details = [describe_op(op, weight)]
    tensors: dict[int, torch.Tensor] = {}  # Both are keyed by the index in `leaves`.
    python_numbers: dict[int, Any] = {}
    for index in pytree.order_by_path(leaves):
        path, leaf = leaves[index]
        if isinstance(leaf, numbers.Number) and not is_numpy_scalar(leaf):
            python_numbers[index] = leaf
            is_complex = isinstance(leaf, complex)
            details.append(f"{path}: a number")
        else:
            if isinstance(leaf, torch.Tensor) and leaf.ndim == 0 and is_fsdp_tensor(leaf):  # Such as a gradient's norm.
                context.outside_solo.channel.barrier(Call("reduce() of a number from a sharded model", (path,)))
                leaf = gather_whole(leaf)
            tensors[index] = _as_tensor(path, leaf)
            is_complex = tensors[index].is_complex()
            location = " on the device" if staging.stays_on_device(context, tensors[index]) else ""
            details.append(staging.describe_tensor(path, tensors[index]) + location)
        if is_complex and op not in ("mean", "sum"):
            raise TypeError(f"{path} is complex, and op is {op!r}. Complex values take 'mean' and 'sum'.")
    if isinstance(weight, torch.Tensor) and (python_numbers or not staging.stays_on_device(context, weight)):
        weight = check_weight(context.backend.download([weight])[0], op)

    own_numbers = (list(python_numbers.values()), weight if python_numbers else None)
    reduced_tensors, reduced_numbers = all_reduce_tensors(
        context,
        Call("reduce()", tuple(details)),
        list(tensors.values()),
        op,
        weight,
        extra=(own_numbers, functools.partial(_reduce_all_numbers, op)),
    )

    results = [leaf for _, leaf in leaves]
    for index, number in zip(python_numbers, reduced_numbers):
        results[index] = number
    for index, tensor in zip(tensors, reduced_tensors):
        results[index] = _from_tensor(tensor, original=results[index])
    reduced: T = pytree.unflatten(value, results, pytree.is_set)
    return reduced


def _as_tensor(path: str, leaf: Any) -> torch.Tensor:
    if (is_array(leaf) or is_numpy_scalar(leaf)) and leaf.dtype.kind in "biufc":
        # torch needs an array, in this machine's byte order and with no negative strides.
        leaf = torch.from_numpy(leaf[...].astype(leaf.dtype.newbyteorder("="), order="C"))
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(
            f"{path} is a {type(leaf).__name__} ({leaf!r:.40}), but reduce() takes tensors, numbers and numeric "
            "arrays. Leave it out, or use gather()."
        )
    staging.refuse_sparse(path, leaf)
    if leaf.dtype is torch.uint64 and bool((leaf.long() < 0).any()):
        raise ValueError(f"{path} holds a value past int64, in which integers are reduced. Pass Python ints.")
    return leaf


def _from_tensor(tensor: torch.Tensor, original: Any) -> Any:
    """Undo `_as_tensor`."""
    if isinstance(original, torch.Tensor):
        return tensor
    return tensor.numpy() if is_array(original) else tensor.numpy()[()]


def _reduce_all_numbers(op: str, extras: list[tuple[list[Any], float | None]]) -> list[Any]:
    """`extras` holds each rank's Python numbers and its weight."""
    numbers_by_rank, weights = zip(*extras)
    return [_reduce_number(values, op, weights) for values in zip(*numbers_by_rank)]


def _reduce_number(values: tuple[Any, ...], op: str, weights: tuple[Any, ...]) -> Any:
    if op == "sum":
        return sum(values)
    if op == "prod":
        return math.prod(values)
    if op == "mean" and weights[0] is None:
        return sum(values) / len(values)
    if op == "mean":
        return divide_by_total(sum(map(apply_weight, values, weights)), sum(weights), zero_if_no_weight=False)
    if any(value != value for value in values):  # Python's min and max can lose a NaN.
        return math.nan
    return min(values) if op == "min" else max(values)
