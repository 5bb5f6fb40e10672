"""Questions about a tensor's memory, and its bytes without a copy."""

import ctypes
import pickle
from typing import Any

import torch

from . import compat


def as_pickle_buffer(data: torch.Tensor | torch.UntypedStorage) -> pickle.PickleBuffer:
    """Return the bytes of a CPU tensor or storage, with no copy if it is contiguous. They unpickle as a bytearray.

    No memoryview comes in between. Python crashes if it collects one that a buffer holds, as an error's frames may.
    """
    if isinstance(data, torch.Tensor):
        data = data.resolve_conj().resolve_neg().contiguous()
    num_bytes = data.nbytes if isinstance(data, torch.Tensor) else data.nbytes()
    if num_bytes == 0:
        return pickle.PickleBuffer(bytearray())
    array: Any = (ctypes.c_char * num_bytes).from_address(data.data_ptr())
    array.owner = data  # The memory must live as long as the buffer.
    return pickle.PickleBuffer(array)


def tensor_from_buffer(buffer: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return a flat tensor that shares the memory of a writable buffer."""
    if len(buffer) == 0:  # torch.frombuffer refuses an empty one.
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype)


def is_fsdp_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a DTensor or belongs to FSDP. Importing those to ask would be slow."""
    return hasattr(tensor, "full_tensor") or compat.is_fsdp_flat_parameter(tensor)


def expanded_dimensions(tensor: torch.Tensor) -> list[int]:
    """Return the dimensions that `expand()` gave a stride of 0. torch refuses to write to such a tensor."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.numel() == 0:
        return []
    return [dim for dim in range(tensor.ndim) if tensor.size(dim) > 1 and tensor.stride(dim) == 0]


def overwrite(target: torch.Tensor, value: torch.Tensor) -> None:
    """Copy `value` into `target`, which may be a parameter or an expanded tensor."""
    with torch.no_grad():
        for dim in expanded_dimensions(target):
            target = target.narrow(dim, 0, 1)
            value = value.narrow(dim, 0, 1)
        target.copy_(value)
