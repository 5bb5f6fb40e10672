"""Finds the name under which the user's code knows a parameter, for a warning."""

from types import FrameType

import torch
from torch import nn

from .._utils import compat
from .._utils.frames import is_user_file


def describe_parameter(parameter: torch.Tensor) -> str:
    """Look through the variables of the user's functions that are running. This is slow."""
    shape = tuple(parameter.shape)
    frame: FrameType | None = compat.caller_frame()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            for variable, value in list(frame.f_locals.items()):
                if name := _name_within(variable, value, parameter):
                    return f"{name} (shape {shape})"
        frame = frame.f_back
    return f"a parameter of shape {shape}"


def _name_within(variable: str, value: object, parameter: torch.Tensor) -> str | None:
    if value is parameter:
        return variable
    if issubclass(type(value), nn.Module):  # `isinstance` would wake up lazy proxies.
        module: nn.Module = value  # type: ignore[assignment]
        return next((name for name, own in module.named_parameters(prefix=variable) if own is parameter), None)
    return None
