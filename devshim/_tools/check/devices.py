"""Refuses a call whose tensors are on different devices, and names the module that holds the stray one."""

import torch
from torch import nn

from ..._utils import compat
from ..._utils.errors import DevshimError
from .locations import describe_call, running_modules

# These move tensors, copy one's properties, work pair by pair, or take lengths or indices that may be on the CPU.
_MAY_MIX = ("to", "copy_", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_", "is_same_size", "module_load")
_MAY_MIX_PREFIXES = ("new", "_", "backward", "grad", "lstm", "gru", "rnn_", "ctc_loss", "tensor_split", "index_put")
_MAY_MIX_SPECIAL_METHODS = ("__getitem__", "__setitem__", "__set__", "__deepcopy__")


def check_devices(function_name: str, tensors: list[torch.Tensor]) -> None:
    tensors = [tensor for tensor in tensors if tensor.ndim or not tensor.is_cpu]  # A CPU scalar goes with anything.
    if len({tensor.device for tensor in tensors}) < 2 or _may_mix_devices(function_name):
        return
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    stray = next(tensor for tensor in tensors if tensor.device != device)
    name, hint = _identify(stray)
    raise DevshimError(
        f"Wrong device: {name} of shape {tuple(stray.shape)} is on {stray.device}, but the other arguments of "
        f"{describe_call(function_name)} are on {device}. {hint}"
    )


def _may_mix_devices(function_name: str) -> bool:
    if function_name.startswith("__"):
        return function_name in _MAY_MIX_SPECIAL_METHODS
    return function_name in _MAY_MIX or function_name.startswith(_MAY_MIX_PREFIXES)


def _identify(stray: torch.Tensor) -> tuple[str, str]:
    """Return the tensor's path in the running model, if it has one, and how to get it onto the device."""
    module_stack = running_modules()
    if module_stack:
        model = module_stack[0]
        for path, module in model.named_modules(prefix=type(model).__name__):
            if name := _find_in(vars(module), stray):
                hint = f"A plain attribute does not move with its module: use register_buffer({name!r}, ...)."
                return f"{path}.{name}", hint
            if name := _find_in(_parameters_and_buffers(module), stray):
                return f"{path}.{name}", "Call devshim.replicate(model) once the model is complete."
    return "a tensor", "Make it with device=devshim.device(), or move it with devshim.to_device()."


def _parameters_and_buffers(module: nn.Module) -> dict[str, object]:
    return {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}


def _find_in(attributes: dict[str, object], tensor: torch.Tensor) -> str | None:
    """Return the name of the attribute that is `tensor`, or that `tensor` is a view of."""
    base = compat.view_base(tensor)
    for name, value in attributes.items():
        if value is tensor or (base is not None and value is base):
            return name
    return None
