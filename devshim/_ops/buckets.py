"""Buckets: many tensors joined in one flat one, so that they cost one collective."""

import collections
import math
from collections.abc import Sequence

import torch

from .._runtime import RankContext
from .._utils import compat

# A bucket is a copy of its tensors. The limit keeps that from becoming a second copy of a model.
MAX_BUCKET_BYTES = 25 << 20


class _Indices(list[int]):
    num_bytes = 0


def plan_buckets(tensors: Sequence[torch.Tensor], max_bytes: float = math.inf) -> list[list[int]]:
    """Return each bucket's indices into `tensors`, in the order in which they fill. Each has one dtype and device."""
    full: list[list[int]] = []
    filling: dict[object, _Indices] = collections.defaultdict(_Indices)
    for index, tensor in enumerate(tensors):
        num_bytes = tensor.nbytes
        if 2 * num_bytes >= max_bytes:  # Alone, it may need no copy.
            full.append([index])
            continue
        kind = (tensor.dtype, tensor.device)
        bucket = filling[kind]
        bucket.append(index)
        bucket.num_bytes += num_bytes
        if bucket.num_bytes >= max_bytes:
            full.append(filling.pop(kind))
    return [*full, *filling.values()]


def accumulation_dtype(context: RankContext, tensor: torch.Tensor, op: str) -> torch.dtype:
    """Return the real dtype in which a tensor is reduced."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.float64 if tensor.dtype in (torch.float64, torch.complex128) else torch.float32
    if op != "mean":
        return torch.int64
    return torch.float64 if tensor.is_cpu else context.backend.widest_float


def flatten(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Return a flat copy of one bucket's tensors, in a real `dtype`. A complex number takes two places."""
    flat = compat.flatten_all(tensors)
    if flat.is_complex():
        flat = torch.stack([flat.real, flat.imag], -1).view(-1)  # XLA has no `view_as_real`.
    return flat.to(dtype, copy=len(tensors) == 1)


def unflatten(flat: torch.Tensor, like: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """Undo `flatten`. The results are views of one tensor of `dtype`."""
    if dtype.is_complex and not flat.is_complex():
        flat = torch.complex(*flat.view(-1, 2).unbind(1))
    pieces = flat.to(dtype).split_with_sizes([tensor.numel() for tensor in like])
    return [piece if tensor.ndim == 1 else piece.view(tensor.shape) for piece, tensor in zip(pieces, like)]
