"""Mends two things that a sharded tensor gets wrong without a word, once a model is sharded.

- A reduction of a DTensor, such as `parameter.grad.norm()`, holds only this rank's term until something needs the rest,
  and `.item()` returns that term. Reading such a value now reduces it first.
- Assigning to a parameter's `.data` changes nothing. That is now refused.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._runtime import Call, current_context
from .._utils import compat
from .._utils.errors import DevshimError, MismatchError

_READING_METHODS = ("item", "__float__", "__int__", "__bool__", "__format__")


@functools.cache
def patch_sharded_tensors() -> None:
    from torch.distributed.tensor import DTensor  # It is slow to import.

    for name in _READING_METHODS:
        setattr(DTensor, name, _on_whole_value(getattr(torch.Tensor, name)))
    DTensor.data = property(torch.Tensor.data.__get__, _assign_data)  # type: ignore[assignment,attr-defined]


def _assign_data(tensor: Any, value: Any) -> None:
    # `parameter.data *= 0.5` assigns what it has changed in place.
    is_same = hasattr(value, "to_local") and compat.storage_id(value.to_local()) == compat.storage_id(tensor.to_local())
    if isinstance(tensor, torch.nn.Parameter) and not is_same:
        raise DevshimError(
            "Assigning to the .data of a sharded parameter would change nothing. Write into it, with "
            "parameter.data.copy_(value)."
        )
    torch.Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]


def _on_whole_value(read: Callable[..., Any]) -> Callable[..., Any]:
    def read_whole_value(tensor: Any, *args: Any) -> Any:
        if tensor.numel() != 1:
            return read(tensor, *args)
        if not all(placement.is_replicate() for placement in tensor.placements):
            _agree_on_reading()
        return read(tensor.detach().full_tensor(), *args)

    return read_whole_value


def _agree_on_reading() -> None:
    try:
        current_context().outside_solo.channel.barrier(Call("reading a number from a sharded tensor"))
    except MismatchError as error:
        raise MismatchError(
            f"{error}\nEach rank has only a part of this number. Call .item() on every rank, and then use the result "
            "where you need it."
        ) from None
