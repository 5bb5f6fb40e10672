"""Checksums with which ranks compare tensors, computed where each tensor is."""

import zlib
from collections.abc import Sequence

import torch

from .._runtime import RankContext
from .._utils.tensors import as_pickle_buffer

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Below this size, reading a CPU tensor's bytes is faster than a kernel, and also notices values that changed places.
_MAX_BYTES_TO_READ = 1 << 16


def checksums(context: RankContext, tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return a number for each dense tensor, which is equal for equal tensors. This waits for the device."""
    summaries = [_summarize(context, tensor.detach()) for tensor in tensors]
    return [zlib.crc32(as_pickle_buffer(summary)) for summary in context.backend.download(summaries)]


def _summarize(context: RankContext, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu and tensor.nbytes <= _MAX_BYTES_TO_READ:
        return tensor
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if context.backend.is_lazy and not tensor.is_cpu:  # XLA can't reinterpret a tensor's bits.
        values = tensor.float()
        return torch.stack([values.sum(), values.square().sum()])
    # A sum of integers doesn't depend on the order of its terms, and so not on the number of threads.
    bits = tensor.resolve_neg().view(_INTEGERS_BY_SIZE[tensor.element_size()])
    return bits.sum(dtype=bits.dtype)
