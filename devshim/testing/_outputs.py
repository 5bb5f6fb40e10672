"""Takes what a function returned apart into values that can be compared."""

import enum
import numbers
import pickle
import types
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .._utils import pytree
from .._utils.arrays import is_array, is_numpy_scalar

_COMPARABLE = (torch.Tensor, torch.Size, torch.dtype, numbers.Number, str, bytes, type, enum.Enum, types.NoneType)


def flatten_outputs(output: Any, path: str) -> dict[str, Any]:
    """Return the tensors and plain values in `output`, by path. Other objects, such as a distribution, are opened.

    Raises:
        TypeError: Something in it can't be compared.
    """
    flat: dict[str, Any] = {}
    _flatten_into(flat, output, path, opened={})
    return flat


def _flatten_into(flat: dict[str, Any], value: Any, path: str, opened: dict[int, Any]) -> None:
    """`opened` holds the objects seen so far, by id, which ends a cycle."""
    for leaf_path, leaf in pytree.flatten(value, path):
        if isinstance(leaf, torch.device):  # It is meant to differ.
            continue
        if isinstance(leaf, _COMPARABLE) or is_array(leaf) or is_numpy_scalar(leaf) or _is_named_function(leaf):
            flat[leaf_path] = leaf
        elif id(leaf) not in opened:
            opened[id(leaf)] = leaf
            flat[f"the type of {leaf_path}"] = type(leaf)
            for name, part in _parts(leaf, leaf_path).items():
                _flatten_into(flat, part, f"{leaf_path}.{name}", opened)


def _is_named_function(value: Any) -> bool:
    """A lambda or a closure is a new object in each run, with values inside that can't be seen."""
    return isinstance(value, types.FunctionType | types.BuiltinFunctionType) and "<" not in value.__qualname__


def _parts(obj: Any, path: str) -> dict[str, Any]:
    """Return an object's contents by name. The pickle protocol gives all of them, or refuses."""
    if isinstance(obj, PackedSequence):
        return obj._asdict()
    try:
        reduced = obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except (TypeError, pickle.PicklingError):
        raise TypeError(
            f"{path} is a {type(obj).__name__}, which can't be compared. Wrap the call in a function that returns "
            "tensors, numbers, or objects that hold them."
        ) from None
    if isinstance(reduced, str):  # The name of a constant, such as `torch.strided`.
        return {"name": reduced}
    _, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
    parts = {"arguments": arguments, "items": [*(list_items or ()), *(dict_items or ())]}
    return parts | (state if isinstance(state, dict) else {"state": state})
