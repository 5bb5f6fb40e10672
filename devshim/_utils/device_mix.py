"""Finds a call whose tensors are on different devices. CUDA refuses most such calls, and XLA accepts them."""

from typing import NamedTuple

import torch

# These move tensors, copy one's properties, work pair by pair, or take lengths or indices that may be on the CPU.
_MAY_MIX = ("to", "copy_", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_", "is_same_size", "module_load")
_MAY_MIX_PREFIXES = ("new", "_", "backward", "grad", "lstm", "gru", "rnn_", "ctc_loss", "tensor_split", "index_put")
_MAY_MIX_SPECIAL_METHODS = ("__getitem__", "__setitem__", "__set__", "__deepcopy__")


class DeviceMix(NamedTuple):
    stray: torch.Tensor
    device: torch.device  # Where the other tensors are.


def find_device_mix(function_name: str, tensors: list[torch.Tensor]) -> DeviceMix | None:
    """Return the argument of a torch function that is on the wrong device, if there is one."""
    tensors = [tensor for tensor in tensors if tensor.ndim or not tensor.is_cpu]  # A CPU scalar goes with anything.
    if len({tensor.device for tensor in tensors}) < 2 or _may_mix_devices(function_name):
        return None
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    return DeviceMix(next(tensor for tensor in tensors if tensor.device != device), device)


def _may_mix_devices(function_name: str) -> bool:
    if function_name.startswith("__"):
        return function_name in _MAY_MIX_SPECIAL_METHODS
    return function_name in _MAY_MIX or function_name.startswith(_MAY_MIX_PREFIXES)
