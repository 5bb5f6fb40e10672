"""Pads a batch's variable lengths to a few sizes, so that a compiling backend sees few shapes."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from .. import _tree
from .._errors import whole_number

_SMALLEST_BUCKET = 8
_EXAMPLES = "such as pad={'input_ids': 0, 'labels': -100} for dict batches, or pad=(0, None) for (x, y) batches"


class Padding:
    """`fills` mirrors the batch, with a fill value in the place of each tensor to pad.

    - A dict, a tokenizer's output, a namedtuple or a dataclass: `{"input_ids": 0, "labels": -100}`.
      Fields that it does not name are left alone.
    - A tuple or a list: `(0, None)`, one entry a field, where None leaves the field alone.
    - One tensor: `0`.

    Dimension 1 is padded at its end. For others, write `(fill, dim, ...)`: `{"image": (0.0, 2, 3)}`.
    A length grows to the next of `buckets`, by default the powers of two from 8.
    """

    def __init__(self, fills: Any, buckets: Iterable[int] | None = None) -> None:
        given = [(path, fill) for path, fill in _tree.flatten(fills, "pad") if fill is not None]
        for path, fill in given:
            if not isinstance(fill, Real) or fills is True:
                raise TypeError(f"{path} is {fill!r}. Give a number to fill each field with, {_EXAMPLES}.")
        if not given:
            raise ValueError(f"pad is {fills!r}, which pads nothing. Give each field's fill value, {_EXAMPLES}.")
        if buckets is not None and not (isinstance(buckets, Iterable) and (buckets := list(buckets))):
            raise TypeError(f"buckets is {buckets!r}. Pass the lengths to pad to, such as (64, 128, 200).")
        self._fills = fills
        self._buckets = sorted(whole_number(size, "A size in buckets", 1) for size in buckets or ())

    def __call__(self, batch: Any) -> Any:
        return self._padded(batch, self._fills, "batch")

    def _padded(self, field: Any, fills: Any, path: str) -> Any:
        if fills is None:
            return field
        if isinstance(field, torch.Tensor):
            return self._padded_tensor(field, fills, path)
        parts = _tree.split(field)
        if parts is None:
            raise TypeError(f"pad= names {path}, a {type(field).__name__}. Only tensors are padded: leave it out.")
        keys, children = list(parts[0]), parts[1]
        if isinstance(fills, Mapping) and all(key in keys for key in fills):
            fills = [fills.get(key) for key in keys]
        elif not isinstance(fills, tuple | list) or len(fills) != len(keys) or isinstance(field, Mapping):
            raise ValueError(
                f"pad= gives {fills!r} for {path}, a {type(field).__name__} with the fields {keys}. "
                f"Give each field its own fill value, {_EXAMPLES}."
            )
        paths = [_tree.child_path(path, key) for key in keys]
        return parts[2](list(map(self._padded, children, fills, paths)))

    def _padded_tensor(self, tensor: torch.Tensor, entry: Any, path: str) -> torch.Tensor:
        fill, *dims = entry if isinstance(entry, tuple | list) and entry else [entry]
        shape = list(tensor.shape)
        for dim in dims or [1]:
            if not isinstance(fill, Real) or not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
                raise ValueError(
                    f"pad= gives {entry!r} for {path}, a tensor of shape {tuple(tensor.shape)}. Give a fill value "
                    "to pad dimension 1, (fill, dim, ...) to pad others, or None if its length is fixed."
                )
            shape[dim] = self._bucket(shape[dim], path)
        if not (tensor.is_floating_point() or tensor.is_complex()) and torch.tensor(fill).to(tensor).item() != fill:
            raise ValueError(f"pad= fills {path} with {fill!r}, which {tensor.dtype} can't hold. Give one that it can.")
        padded = tensor.new_full(shape, fill)
        padded[tuple(map(slice, tensor.shape))] = tensor
        return padded

    def _bucket(self, length: int, path: str) -> int:
        if not self._buckets:
            return max(_SMALLEST_BUCKET, 1 << (length - 1).bit_length())
        if length > self._buckets[-1]:
            raise ValueError(f"{path} has length {length}, but buckets ends at {self._buckets[-1]}. Add a larger size.")
        return next(size for size in self._buckets if size >= length)
