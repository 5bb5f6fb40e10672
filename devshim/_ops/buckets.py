"""Buckets: many tensors joined in one flat buffer, so that they cost one collective."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch

from .._runtime import RankContext
from .weights import Weight, apply_weight, divide_by_total

# A bucket is a copy of its tensors. The limit keeps that from becoming a second copy of a model.
MAX_BUCKET_BYTES = 25 << 20


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return, for each distinct key, the indices at which it appears."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def plan_buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """Yield each bucket's indices into `tensors`. It has one dtype, and only a lone tensor exceeds the size limit."""
    for same_dtype in group_indices([tensor.dtype for tensor in tensors]):
        indices: list[int] = []
        bucket_bytes = 0
        for index in same_dtype:
            tensor_bytes = tensors[index].numel() * tensors[index].element_size()
            if indices and bucket_bytes + tensor_bytes > MAX_BUCKET_BYTES:
                yield indices
                indices = []
                bucket_bytes = 0
            indices.append(index)
            bucket_bytes += tensor_bytes
        yield indices


def accumulation_dtype(context: RankContext, tensor: torch.Tensor, op: str) -> torch.dtype:
    """Return the dtype in which a real tensor is reduced."""
    if tensor.is_floating_point():
        return torch.float64 if tensor.dtype is torch.float64 else torch.float32
    if op != "mean":
        return torch.int64
    return torch.float64 if tensor.is_cpu else context.backend.widest_float


def complex_to_real(tensor: torch.Tensor) -> torch.Tensor:
    """Return a complex tensor's two parts along a new last dimension, and any other tensor as it is."""
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def restore_dtype(result: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Undo `complex_to_real` and the accumulation dtype."""
    if original.is_complex():
        result = torch.complex(result[..., 0], result[..., 1])
    return result.to(original.dtype)


class Bucket:
    """Tensors that are reduced together. Build it, reduce `flat` over the ranks, and call `unpack`.

    A mean travels as a sum. For a weighted one, `flat` holds the weighted values and then the weight itself, so that
    the same collective gives the total weight.

    Args:
        context: This rank's context.
        tensors: Real tensors from `staging.stage`, with one accumulation dtype. They are copied, and never changed.
        op: "mean", "sum", "min", "max" or "prod".
        weight: This rank's weight in a mean.
    """

    def __init__(self, context: RankContext, tensors: Sequence[torch.Tensor], op: str, weight: Weight = None) -> None:
        self._context = context
        self._is_mean = op == "mean"
        self._is_weighted = weight is not None
        self._shapes = [tensor.shape for tensor in tensors]
        self.collective_op = "sum" if self._is_mean else op
        dtype = accumulation_dtype(context, tensors[0], op)
        device = tensors[0].device if tensors[0].is_cpu or context.world_size == 1 else context.comm_device
        pieces = []
        for tensor in tensors:
            needs_conversion = tensor.dtype is not dtype or tensor.device != device  # Asking is faster than `.to`.
            pieces.append(tensor.flatten().to(device, dtype) if needs_conversion else tensor.flatten())
        if weight is None:
            self.flat = torch.cat(pieces)
        else:
            self.flat = apply_weight(torch.cat([*pieces, pieces[0].new_ones(1)]), weight)

    def all_reduce(self) -> None:
        """Reduce `flat` through the communicator. The ranks must have agreed on the call."""
        communicator = self._context.communicator_for(self.flat.device)
        if len(self.flat) == 0:
            return
        if self.collective_op in ("sum", "prod") or not self.flat.is_floating_point():
            self.flat = communicator.all_reduce(self.flat, self.collective_op)
            return
        # Neither gloo, NCCL nor XLA is sure to keep a NaN in a min or a max, so a flag goes along for each value.
        nan_flags = self.flat.isnan().to(self.flat.dtype) * (1 if self.collective_op == "max" else -1)
        values, nan_flags = communicator.all_reduce(torch.cat([self.flat, nan_flags]), self.collective_op).chunk(2)
        self.flat = values.masked_fill(nan_flags != 0, math.nan)

    def unpack(self, *, zero_if_no_weight: bool = False) -> list[torch.Tensor]:
        """Return the reduced tensors, as views of `flat`, in the accumulation dtype."""
        values = self.flat
        if self._is_weighted:
            values = divide_by_total(values[:-1], values[-1], zero_if_no_weight=zero_if_no_weight)
        elif self._is_mean:
            values = values.div_(self._context.world_size)
        pieces = values.split_with_sizes([shape.numel() for shape in self._shapes])
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in zip(pieces, self._shapes)]
