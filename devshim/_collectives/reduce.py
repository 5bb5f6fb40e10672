"""`reduce`."""

import math
import numbers
from typing import Any, TypeVar

import torch

from .. import _tree
from .._agreement import Call
from .._errors import one_of
from .._world import current
from . import cargo
from .packet import checked_weight, describe_op, reduce_tensors

T = TypeVar("T")


def reduce(value: T, op: str = "mean", *, weight: float | torch.Tensor | None = None) -> T:
    """Every rank gets the `mean`, `sum`, `min`, `max` or `prod` of a tensor, a number, an array or a nest of them.

    Each leaf comes back as the kind it was, on its device, detached. `weight` makes `mean` a weighted mean.
    """
    op = one_of(op, ("mean", "sum", "min", "max", "prod"), "op")
    weight = checked_weight(weight, op)
    session = current()
    leaves = _tree.flatten(value, "value", _tree.is_set)
    results = [leaf for _, leaf in leaves]
    details, tensors, plain = [describe_op(op, weight)], {}, {}
    for index in sorted(range(len(leaves)), key=lambda index: leaves[index][0]):
        path, leaf = leaves[index]
        if isinstance(leaf, numbers.Number) and not _tree.is_numpy_scalar(leaf):
            plain[index], is_complex = leaf, isinstance(leaf, complex)
            details.append(f"{path}: a number")
        else:
            tensor = tensors[index] = _as_tensor(path, leaf)
            is_complex = tensor.is_complex()
            details.append(cargo.describe(path, tensor) + " on the device" * cargo.stays_on_device(session, tensor))
        if is_complex and op not in ("mean", "sum"):
            raise TypeError(f"{path} is complex, and op is {op!r}. Complex values take 'mean' and 'sum'.")

    if isinstance(weight, torch.Tensor) and (plain or not cargo.stays_on_device(session, weight)):
        weight = checked_weight(session.backend.download([weight])[0], op)

    def merge(notes: list[tuple[list[Any], Any]]) -> list[Any]:
        weights = None if weight is None else [own for _, own in notes]
        return [_fold(column, op, weights) for column in zip(*(values for values, _ in notes))]

    note = list(plain.values()), weight if plain else None
    call = Call("reduce()", tuple(details))
    reduced, folded = reduce_tensors(session, call, list(tensors.values()), op, weight, note, merge)
    for index, number in zip(plain, folded):
        results[index] = number
    for index, tensor in zip(tensors, reduced):
        kind = results[index]
        is_tensor, is_array = isinstance(kind, torch.Tensor), _tree.is_array(kind)
        results[index] = tensor if is_tensor else tensor.numpy() if is_array else tensor.numpy()[()]
    return _tree.unflatten(value, results, _tree.is_set)  # type: ignore[no-any-return]


def _as_tensor(path: str, leaf: Any) -> torch.Tensor:
    if (_tree.is_array(leaf) or _tree.is_numpy_scalar(leaf)) and leaf.dtype.kind in "biufc":
        leaf = torch.from_numpy(leaf[...].astype(leaf.dtype.newbyteorder("="), order="C"))
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(
            f"{path} is a {type(leaf).__name__} ({leaf!r:.40}), but reduce() takes tensors, numbers and numeric "
            "arrays. Leave it out, or use gather()."
        )
    if leaf.layout is not torch.strided:
        raise TypeError(f"{path} is a sparse tensor. Pass its .to_dense().")
    if leaf.dtype is torch.uint64 and bool((leaf.long() < 0).any()):
        raise ValueError(f"{path} holds a value past int64, in which integers are reduced. Pass Python ints.")
    return leaf


def _fold(values: tuple[Any, ...], op: str, weights: list[float] | None) -> Any:
    if weights is not None:
        total = sum(weights)
        return sum(value * weight for value, weight in zip(values, weights) if weight) / total if total else math.nan
    if op in ("min", "max"):
        return math.nan if any(value != value for value in values) else min(values) if op == "min" else max(values)
    return math.prod(values) if op == "prod" else sum(values) if op == "sum" else sum(values) / len(values)
