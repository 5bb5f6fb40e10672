"""Checks that what a checkpoint holds fits a live tensor, module or optimizer, without changing it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .._utils import compat
from .._utils.tensors import expanded_dimensions, is_sharded
from .state_dicts import get_metadata, rename_keys, strip_wrappers

# The entries of an optimizer's state that have their parameter's shape.
_PARAMETER_SHAPED_STATE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
# These choose an optimizer's kernels, and one device's choice fails on another. The live optimizer keeps its own.
_KERNEL_OPTIONS = ("capturable", "fused", "foreach")
_MAX_KEYS_SHOWN = 5


class DoesNotFit(Exception):
    """The message says which part doesn't fit, and is meant to follow "The file does not fit: "."""


class ModuleState(NamedTuple):
    state_dict: Any  # Under the keys that the live module uses, with any wrappers' prefixes.
    cannot_fail: bool  # Whether loading it is sure to succeed.


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__}"


def check_keys(wanted_keys: Iterable[Any], saved: Any, path: str) -> None:
    """Check that `saved` is a mapping with at least these keys."""
    if not isinstance(saved, Mapping):
        raise DoesNotFit(f"{path} needs a dict, and the file has {describe(saved)}")
    if missing := [key for key in wanted_keys if key not in saved]:
        raise DoesNotFit(f"{path} needs {_list_keys(missing)}, and the file has {_list_keys(saved)}")


def check_tensor(live: torch.Tensor, saved: Any, path: str) -> None:
    if is_sharded(live):
        raise DoesNotFit(f"{path} is sharded over the ranks. Load before sharding, or use torch.distributed.checkpoint")
    if not isinstance(saved, torch.Tensor) or not (nn.parameter.is_lazy(live) or live.shape == saved.shape):
        raise DoesNotFit(f"{path} is {describe(live)}, and the file has {describe(saved)}")
    if saved.is_meta or saved.layout != live.layout or not torch.can_cast(saved.dtype, live.dtype):
        raise DoesNotFit(f"{path} is {_describe_type(live)}, and the file has {_describe_type(saved)}")
    if expanded_dimensions(live):
        raise DoesNotFit(f"{path} was made by expand(), so it can't be written to unless it is a .clone() of that")


def fit_module(module: nn.Module, saved: Any, path: str) -> ModuleState:
    live = module.state_dict(keep_vars=True)
    check_keys((), saved, path)
    if live.keys() != saved.keys():  # The module may be wrapped, and the file has no wrappers' prefixes.
        check_keys([strip_wrappers(module, key) for key in live], saved, path)
        live_keys = {strip_wrappers(module, key): key for key in (*(get_metadata(live) or ()), *live)}
        saved = rename_keys(saved, lambda key: live_keys.get(key, key))
    if unexpected := saved.keys() - live.keys():
        raise DoesNotFit(f"the file has {_list_keys(unexpected)}, for which {path} has no place")

    cannot_fail = type(module).load_state_dict is nn.Module.load_state_dict
    submodules = dict(module.named_modules(remove_duplicate=False))
    for key, value in live.items():
        if not isinstance(value, torch.Tensor):  # It is a submodule's extra state, which only that can judge.
            cannot_fail = False
            continue
        try:
            check_tensor(value, saved[key], f"{path}.{strip_wrappers(module, key)}")
        except DoesNotFit:
            # A submodule with its own loading code may resize itself to fit, as a quantization observer does.
            owner = submodules.get(key.rpartition(".")[0], module)
            if is_sharded(value) or not compat.customizes_loading(owner):
                raise
            cannot_fail = False
    return ModuleState(saved, cannot_fail)


def fit_optimizer(optimizer: torch.optim.Optimizer, saved: Any, path: str) -> Any:
    """Return the state dict to load. torch itself would accept state of any shape, and fail at the next step."""
    check_keys(("state", "param_groups"), saved, path)
    live_sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if live_sizes != saved_sizes:
        raise DoesNotFit(f"{path} has groups of {live_sizes} parameters, and the file has {saved_sizes}")
    groups = []
    for live_group, saved_group in zip(optimizer.param_groups, saved["param_groups"]):
        groups.append(saved_group | {key: live_group[key] for key in _KERNEL_OPTIONS if key in live_group})
        for parameter, number in zip(live_group["params"], saved_group["params"]):
            _check_parameter_state(parameter, saved["state"].get(number, {}), f"parameter {number} of {path}")
    return {**saved, "param_groups": groups}


def _check_parameter_state(parameter: torch.Tensor, state: dict[str, Any], name: str) -> None:
    if nn.parameter.is_lazy(parameter):
        return
    for key, value in state.items():
        if key in _PARAMETER_SHAPED_STATE and torch.is_tensor(value) and value.ndim and value.shape != parameter.shape:
            raise DoesNotFit(f"{name} is {describe(parameter)}, and its {key} in the file is {describe(value)}")


def _describe_type(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} ({tensor.layout}, on {tensor.device.type})"


def _list_keys(keys: Iterable[Any]) -> str:
    names = sorted(map(repr, keys))
    if not names:
        return "nothing"
    listed = ", ".join(names[:_MAX_KEYS_SHOWN])
    return f"{listed} and {len(names) - _MAX_KEYS_SHOWN} more" if len(names) > _MAX_KEYS_SHOWN else listed
