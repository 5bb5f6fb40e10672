"""Makes a number that is read from a sharded tensor the whole tensor's.

A reduction of a DTensor, such as `parameter.grad.norm()`, holds only this rank's term until something needs the rest.
torch's `.item()` returns that term without a word. So once a model is sharded, reading such a value reduces it first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._runtime import Call, current_context
from .._utils.errors import MismatchError

_READING_METHODS = ("item", "__float__", "__int__", "__bool__", "__format__")


@functools.cache
def make_scalars_readable() -> None:
    from torch.distributed.tensor import DTensor  # It is slow to import.

    for name in _READING_METHODS:
        setattr(DTensor, name, _on_whole_value(getattr(torch.Tensor, name)))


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
