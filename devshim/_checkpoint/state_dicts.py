"""State dicts without the prefixes that DDP and `torch.compile` add to their keys."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._utils import compat


def is_stateful(obj: object) -> bool:
    return callable(getattr(type(obj), "state_dict", None))


def strip_wrappers(module: nn.Module, key: str) -> str:
    """Return a key of `module`'s state dict as it would be with no wrapper, at any depth."""
    kept_names = []
    owner: nn.Module | None = module
    for name in key.split("."):
        is_parallel_wrapper = isinstance(owner, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if name != compat.COMPILED_MODULE_ATTRIBUTE and not (is_parallel_wrapper and name == "module"):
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
