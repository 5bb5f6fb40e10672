"""Refuses a call whose tensors are on different devices, and names the module that holds the stray one."""

import torch
from torch import nn

from ..._utils import compat
from ..._utils.device_mix import find_device_mix
from ..._utils.errors import DevshimError
from .locations import describe_call, running_modules


def check_devices(function_name: str, tensors: list[torch.Tensor]) -> None:
    mix = find_device_mix(function_name, tensors)
    if mix is None:
        return
    stray, device = mix
    name, hint = _identify(stray)
    raise DevshimError(
        f"Wrong device: {name} of shape {tuple(stray.shape)} is on {stray.device}, but the other arguments of "
        f"{describe_call(function_name)} are on {device}. {hint}"
    )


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
