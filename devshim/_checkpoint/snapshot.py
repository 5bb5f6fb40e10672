"""Turns the user's objects into what `torch.load(weights_only=True)` opens on any machine."""

import functools
import os
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .._backends import Backend
from .._runtime.loaders import SavedLoader, state_dict_of_all_ranks
from .._utils import compat, pytree
from .._utils.arrays import is_array, is_numpy_scalar
from .._utils.errors import CheckpointError
from .._utils.tensors import is_sharded
from .state_dicts import get_metadata, is_stateful, rename_keys, set_metadata, strip_wrappers

# The types that `weights_only` loading accepts, besides tensors. It refuses their subclasses.
_PYTHON_VALUES = {type(None), bool, int, float, complex, str, bytes, bytearray}
_TORCH_VALUES = {torch.Size, torch.dtype, torch.device, torch.layout, torch.qscheme}
_MAPPINGS = {dict, OrderedDict, Counter}
_COLLECTIONS = {list, tuple, set}


class _StateDict:
    """Marks what a `state_dict()` returned. The user didn't choose its mappings, so any kind is stored as a dict."""

    def __init__(self, owner: Any) -> None:
        self.value = state_dict_of_all_ranks(owner) if isinstance(owner, SavedLoader) else owner.state_dict()
        if isinstance(owner, nn.Module):
            self.value = rename_keys(self.value, functools.partial(strip_wrappers, owner))


def collect_states(obj: Any) -> Any:
    """Return `obj` with each object that has a `state_dict()` replaced by that."""
    try:
        return pytree.map_leaves(lambda leaf: _StateDict(leaf) if is_stateful(leaf) else leaf, obj, is_stateful)
    except pytree.TooDeepError as error:
        raise CheckpointError(f"{error} Nothing was written.") from None


def to_storable(states: Any, backend: Backend) -> Any:
    """Return the result of `collect_states` as plain values and CPU tensors, or raise a `CheckpointError`."""
    device_tensors: dict[int, torch.Tensor] = {}  # Both are keyed by the id of the tensor on the device.
    cpu_copies: dict[int, torch.Tensor] = {}

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_cpu or tensor.is_meta):
            device_tensors[id(tensor)] = tensor
        return tensor

    def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in cpu_copies:
            return cpu_copies[id(tensor)]
        # `torch.save` would store a tensor's Python attributes too, and they could be anything.
        return tensor if tensor.is_leaf and not vars(tensor) else tensor.detach()

    # The first walk refuses what can't be stored, and finds the device's tensors, which then come in one transfer.
    _PlainCopier(collect).copy(states, "obj")
    if device_tensors:
        cpu_copies.update(zip(device_tensors, _download_keeping_ties(list(device_tensors.values()), backend)))
    return _PlainCopier(to_cpu).copy(states, "obj")


def _download_keeping_ties(tensors: list[torch.Tensor], backend: Backend) -> list[torch.Tensor]:
    """Tied weights, which a state dict holds as separate objects, become one CPU tensor and are stored once."""
    cpu_copies = backend.download(tensors)
    first_copies: dict[object, torch.Tensor] = {}
    for index, (tensor, cpu_copy) in enumerate(zip(tensors, cpu_copies)):
        if tensor.layout is torch.strided:
            first_copy = first_copies.setdefault((compat.storage_id(tensor), tensor.shape, tensor.dtype), cpu_copy)
            # XLA reports the same storage, offset and strides for different views, so the values decide.
            if first_copy is not cpu_copy and torch.equal(first_copy, cpu_copy):
                cpu_copies[index] = first_copy
    return cpu_copies


class _PlainCopier:
    """Copies a nest into the types that `weights_only` loading accepts, with `convert_tensor` applied to tensors.

    `pytree.map_leaves` won't do here, because it keeps each container's type and doesn't look at keys.
    """

    def __init__(self, convert_tensor: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._convert_tensor = convert_tensor

    def copy(self, value: Any, path: str, in_state_dict: bool = False, depth: int = 0) -> Any:
        cls = type(value)
        if depth > pytree.MAX_DEPTH:
            raise _refusal(f"{path:.80}", "part of a cycle, or nested too deep", "Store a flatter nest")
        if cls is _StateDict:
            return self.copy(value.value, path, in_state_dict=True, depth=depth)
        if isinstance(value, torch.Tensor) and is_sharded(value):
            raise _refusal(path, "sharded over the ranks", "Save it with torch.distributed.checkpoint")
        if cls is torch.Tensor or cls is nn.Parameter:
            return self._convert_tensor(value)
        if cls in _MAPPINGS or (in_state_dict and isinstance(value, Mapping)):
            return self._copy_mapping(value, path, in_state_dict, depth + 1)
        if cls in _COLLECTIONS:
            return cls(
                self.copy(item, pytree.child_path(path, index), in_state_dict, depth + 1)
                for index, item in enumerate(value)
            )
        return _plain_value(value, path)

    def _copy_mapping(self, mapping: Mapping[Any, Any], path: str, in_state_dict: bool, depth: int) -> Any:
        copied: Any = type(mapping)() if type(mapping) in _MAPPINGS else {}
        for key, item in mapping.items():
            copied_item = self.copy(item, pytree.child_path(path, key), in_state_dict, depth)
            copied[self.copy(key, f"A key of {path}", in_state_dict, depth)] = copied_item
        if type(mapping) is OrderedDict and (metadata := get_metadata(mapping)) is not None:
            set_metadata(copied, self.copy(metadata, f"The metadata of {path}", in_state_dict, depth))
        return copied


def _plain_value(value: Any, path: str) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.torch_version.TorchVersion):
        return str.__str__(value)
    if is_numpy_scalar(value) and type(value.item()) in _PYTHON_VALUES:
        value = value.item()
    # These two are pickled with instructions that `weights_only` loading refuses.
    if type(value) is int and pickle.dumps(value, protocol=2)[2:3] == pickle.LONG4:
        raise _refusal(path, "an integer of more than 2,039 bits", "Store it as a string")
    if type(value) is bytes and not value:
        raise _refusal(path, "empty bytes", "Store None or a bytearray")
    if type(value) in _PYTHON_VALUES or type(value) in _TORCH_VALUES:
        return value
    raise _refusal(path, f"a {type(value).__name__}", _hint_for(value))


def _hint_for(value: object) -> str:
    if is_array(value):
        return "Store torch.from_numpy(array), or array.tolist()"
    if isinstance(value, torch.Tensor):
        return "Store its .as_subclass(torch.Tensor)"
    if pytree.as_node(value) is not None:
        return "Store its contents as a dict, list, tuple or set"
    return "Store tensors, numbers, strings, lists and dicts, or give its class state_dict() and load_state_dict()"


def _refusal(path: str, description: str, hint: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is {description}, which can't go in a file that torch.load(weights_only=True) opens anywhere. "
        f"{hint}. Nothing was written."
    )
