"""Pads a batch's variable lengths to a few sizes, so that a compiling backend sees few shapes."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from .._utils import pytree
from .._utils.arguments import check_int

_SMALLEST_DEFAULT_LENGTH = 8
_EXAMPLES = "such as pad={'input_ids': 0, 'labels': -100} for dict batches, or pad=(0, None) for (x, y) batches"


class Padding:
    """Pads each batch that it is called with.

    Args:
        fills: Mirrors the batch, with a fill value in the place of each tensor to pad. For a mapping, a namedtuple
            or a dataclass it is a dict, and fields that it doesn't name are left alone. For a tuple or a list it is
            a tuple, in which None leaves a field alone. Dimension 1 is padded, unless the fill value is
            written as `(fill, dim, ...)`.
        buckets: The lengths to pad to. The default is the powers of two from 8.
        on_left: Pad at the start of each dimension, and not at its end.
    """

    def __init__(self, fills: Any, buckets: Iterable[int] | None = None, on_left: bool = False) -> None:
        _check_fills(fills)
        self._fills = fills
        self._on_left = on_left
        self._lengths = None if buckets is None else _check_buckets(buckets)

    def __call__(self, batch: Any) -> Any:
        return self._pad_field(batch, self._fills, "batch")

    def _pad_field(self, field: Any, fills: Any, path: str) -> Any:
        if fills is None:
            return field
        if isinstance(field, torch.Tensor):
            return self._pad_tensor(field, fills, path)
        node = pytree.as_node(field)
        if node is None:
            raise TypeError(f"pad= names {path}, a {type(field).__name__}. Only tensors are padded: leave it out.")
        keys = list(node.keys)
        if isinstance(fills, Mapping) and all(key in keys for key in fills):
            fills = [fills.get(key) for key in keys]
        elif not isinstance(fills, tuple | list) or len(fills) != len(keys) or isinstance(field, Mapping):
            raise ValueError(
                f"pad= gives {fills!r} for {path}, a {type(field).__name__} with the fields {keys}. "
                f"Give each field its own fill value, {_EXAMPLES}."
            )
        paths = [pytree.child_path(path, key) for key in keys]
        return node.rebuild(list(map(self._pad_field, node.children, fills, paths)))

    def _pad_tensor(self, tensor: torch.Tensor, entry: Any, path: str) -> torch.Tensor:
        """`entry` is a fill value, or `(fill, dim, ...)`."""
        fill, *dims = entry if isinstance(entry, tuple | list) and entry else [entry]
        shape = list(tensor.shape)
        for dim in dims or [1]:
            if not isinstance(fill, Real) or not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
                raise ValueError(
                    f"pad= gives {entry!r} for {path}, a tensor of shape {tuple(tensor.shape)}. Give a fill value "
                    "to pad dimension 1, (fill, dim, ...) to pad others, or None if its length is fixed."
                )
            shape[dim] = self._padded_length(shape[dim], path)
        is_exact_dtype = not (tensor.is_floating_point() or tensor.is_complex())
        if is_exact_dtype and torch.tensor(fill, device="cpu").to(tensor).item() != fill:
            raise ValueError(f"pad= fills {path} with {fill!r}, which {tensor.dtype} can't hold. Give one that it can.")
        padded = tensor.new_full(shape, fill)
        starts = [whole - size if self._on_left else 0 for whole, size in zip(shape, tensor.shape)]
        padded[tuple(slice(start, start + size) for start, size in zip(starts, tensor.shape))] = tensor
        return padded

    def _padded_length(self, length: int, path: str) -> int:
        if self._lengths is None:
            return max(_SMALLEST_DEFAULT_LENGTH, 1 << (length - 1).bit_length())
        if length > self._lengths[-1]:
            raise ValueError(f"{path} has length {length}, but buckets ends at {self._lengths[-1]}. Add a larger size.")
        return next(size for size in self._lengths if size >= length)


def _check_fills(fills: Any) -> None:
    entries = [(path, fill) for path, fill in pytree.flatten(fills, "pad") if fill is not None]
    for path, fill in entries:
        if not isinstance(fill, Real) or fills is True:
            raise TypeError(f"{path} is {fill!r}. Give a number to fill each field with, {_EXAMPLES}.")
    if not entries:
        raise ValueError(f"pad is {fills!r}, which pads nothing. Give each field's fill value, {_EXAMPLES}.")


def _check_buckets(buckets: Any) -> list[int]:
    lengths = list(buckets) if isinstance(buckets, Iterable) else []
    if not lengths:
        raise TypeError(f"buckets is {buckets!r}. Pass the lengths to pad to, such as (64, 128, 200).")
    return sorted(check_int(length, "A size in buckets", 1) for length in lengths)
