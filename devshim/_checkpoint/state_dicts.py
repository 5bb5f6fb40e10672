"""The state dicts of modules, optimizers and other stateful objects, as a checkpoint stores them."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .._utils import compat


def is_stateful(obj: object) -> bool:
    return callable(getattr(type(obj), "state_dict", None))


def is_partitioned_optimizer(obj: object) -> bool:
    """Whether each rank holds the state of some parameters only, as with `ZeroRedundancyOptimizer`."""
    return isinstance(obj, torch.optim.Optimizer) and hasattr(obj, "consolidate_state_dict")


def kind_of_state(value: object) -> str | None:
    """Return the `kind` in the header of a state that one of devshim's own objects stored, or None."""
    if type(value) is dict and type(value.get("version")) is int and type(value.get("kind")) is str:
        kind: str = value["kind"]
        return kind
    return None


def stored_state(owner: Any) -> Any:
    """Return `owner.state_dict()`, without what belongs to the program and not to its state."""
    state = owner.state_dict()
    if isinstance(owner, nn.Module):
        return rename_keys(state, functools.partial(strip_wrappers, owner))
    if isinstance(owner, torch.optim.lr_scheduler.LRScheduler):
        return _without_functions(state)
    return state


def _without_functions(state: Any) -> Any:
    """A scheduler's state is its attributes, which may be functions, as in `SWALR`. Its constructor sets them again."""
    if type(state) is list:
        return [_without_functions(item) for item in state]
    if type(state) is not dict:
        return state
    return {
        key: _without_functions(value)
        for key, value in state.items()
        if not (inspect.isroutine(value) or isinstance(value, functools.partial))
    }


def _wrapped_name(module: nn.Module | None) -> str | None:
    """If the module is a wrapper, return the name of the child that it wraps."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    if module is not None and compat.child_module(module, compat.COMPILED_MODULE_ATTRIBUTE) is not None:
        return compat.COMPILED_MODULE_ATTRIBUTE
    return None


def add_wrappers(module: nn.Module, key: str) -> str:
    """Undo `strip_wrappers`, also for a key that the module doesn't have."""
    names = []
    owner: nn.Module | None = module
    for name in key.split("."):
        while owner is not None and (wrapped_name := _wrapped_name(owner)):
            names.append(wrapped_name)
            owner = compat.child_module(owner, wrapped_name)
        names.append(name)
        owner = None if owner is None else compat.child_module(owner, name)
    return ".".join(names)


def strip_wrappers(module: nn.Module, key: str) -> str:
    """Return a key of `module`'s state dict as it would be with no wrapper, at any depth."""
    kept_names = []
    owner: nn.Module | None = module
    for name in key.split("."):
        if name not in (compat.COMPILED_MODULE_ATTRIBUTE, _wrapped_name(owner)):
            kept_names.append(name)
        owner = None if owner is None else compat.child_module(owner, name)
    return ".".join(kept_names)


def get_metadata(state: Mapping[str, Any]) -> Any:
    """Return the submodules' versions, by path, that a module's state dict carries. None if there are none."""
    return getattr(state, compat.STATE_DICT_METADATA_ATTRIBUTE, None)


def set_metadata(state: "OrderedDict[str, Any]", metadata: Any) -> None:
    setattr(state, compat.STATE_DICT_METADATA_ATTRIBUTE, metadata)


def rename_keys(state: Mapping[str, Any], rename: Callable[[str], str]) -> "OrderedDict[str, Any]":
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    if (metadata := get_metadata(state)) is not None:
        set_metadata(renamed, rename_keys(metadata, rename))
    return renamed
