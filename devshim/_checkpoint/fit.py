"""Checks that what a checkpoint holds fits a live object, without changing it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .._backends.sharding import is_spread
from .._utils.tensors import expanded_dimensions, is_fsdp_tensor

_MAX_KEYS_SHOWN = 5
_USUAL_HINT = "Build the objects as they were when saved, or leave that entry out of into"


class DoesNotFit(Exception):
    """The message says which part doesn't fit, and is meant to follow "The file does not fit: "."""

    def __init__(self, message: str, hint: str = _USUAL_HINT) -> None:
        super().__init__(message.rstrip("."))
        self.hint = hint


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a lazy tensor" if nn.parameter.is_lazy(value) else f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__}"


def check_keys(wanted_keys: Iterable[Any], saved: Any, path: str) -> None:
    """Check that `saved` is a mapping with at least these keys."""
    if not isinstance(saved, Mapping):
        raise DoesNotFit(f"{path} needs a dict, and the file has {describe(saved)}")
    if missing := [key for key in wanted_keys if key not in saved]:
        raise DoesNotFit(f"{path} needs {list_keys(missing)}, and the file has {list_keys(saved)}")


def check_writable(live: torch.Tensor, path: str) -> None:
    if nn.parameter.is_lazy(live):
        return
    if is_fsdp_tensor(live) and not is_spread(live):
        raise DoesNotFit(f"{path} belongs to the first version of FSDP", hint="Load before wrapping the model")
    if expanded_dimensions(live):
        raise DoesNotFit(f"{path} was made by expand(), so it can't be written to", hint="Pass a .clone() of it")
    if live.is_inference() and not torch.is_inference_mode_enabled():
        hint = "Make it under torch.no_grad(), or pass a .clone() of it"
        raise DoesNotFit(f"{path} was made in inference mode, so it can't be written to", hint)


def check_tensor(live: torch.Tensor, saved: Any, path: str, *, is_remote: bool) -> None:
    """`is_remote` says that another rank has the values of `saved`, which is then on the `meta` device here."""
    if not isinstance(saved, torch.Tensor) or not (nn.parameter.is_lazy(live) or live.shape == saved.shape):
        raise DoesNotFit(f"{path} is {describe(live)}, and the file has {describe(saved)}")
    is_same_kind = saved.layout == live.layout and saved.is_quantized == live.is_quantized
    if (saved.is_meta and not is_remote) or not is_same_kind or not torch.can_cast(saved.dtype, live.dtype):
        raise DoesNotFit(f"{path} is {_describe_type(live)}, and the file has {_describe_type(saved)}")


def _describe_type(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} ({tensor.layout}, on {tensor.device.type})"


def list_keys(keys: Iterable[Any]) -> str:
    names = sorted(map(repr, keys))
    if not names:
        return "nothing"
    listed = ", ".join(names[:_MAX_KEYS_SHOWN])
    return f"{listed} and {len(names) - _MAX_KEYS_SHOWN} more" if len(names) > _MAX_KEYS_SHOWN else listed
