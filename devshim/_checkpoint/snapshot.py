"""Turns the user's objects into what `torch.load(weights_only=True)` opens on any machine."""

import os
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .. import _tree
from .._collectives.cargo import is_sharded
from .._errors import CheckpointError
from .._world import Session

_VALUES = {type(None), bool, int, float, complex, str, bytes, bytearray}
_TORCH_VALUES = {torch.Size, torch.dtype, torch.device, torch.layout, torch.qscheme}
_MAPPINGS = {dict, OrderedDict, Counter}


def is_stateful(obj: object) -> bool:
    return callable(getattr(type(obj), "state_dict", None))


def plain_key(module: Any, key: str) -> str:
    """A key of `module`'s state, without what DDP and `torch.compile` add to it at any depth."""
    kept = []
    for part in key.split("."):
        is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if part != "_orig_mod" and not (part == "module" and is_parallel):
            kept.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(kept)


def renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> "OrderedDict[str, Any]":
    new: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):
        new._metadata = renamed(state._metadata, rename)
    return new  # type: ignore[no-any-return]


class _State:
    """What a `state_dict()` returned. The user did not choose its containers, so they are not held against them."""

    def __init__(self, owner: Any) -> None:
        self.value = owner.state_dict()
        if isinstance(owner, nn.Module):
            self.value = renamed(self.value, lambda key: plain_key(owner, key))


def with_states(obj: Any) -> Any:
    try:
        return _tree.map_leaves(lambda leaf: _State(leaf) if is_stateful(leaf) else leaf, obj, is_stateful)
    except _tree.NestError as error:
        raise CheckpointError(f"{error} Nothing was written.") from None


def storable(states: Any, session: Session) -> Any:
    """The result of `with_states` as plain values and CPU tensors, or a `CheckpointError` that names the value."""
    away: dict[int, torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_cpu or tensor.is_meta):
            away[id(tensor)] = tensor
        return tensor

    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_cpu or tensor.is_meta):
            return fetched[id(tensor)]
        return tensor if tensor.is_leaf and not vars(tensor) else tensor.detach()

    _plain(states, "obj", note)
    fetched = dict(zip(away, _download_tied(list(away.values()), session))) if away else {}
    return _plain(states, "obj", on_cpu)


def _download_tied(tensors: list[torch.Tensor], session: Session) -> list[torch.Tensor]:
    """Tied weights, which a state dict holds as separate objects, become one CPU tensor."""
    copies = session.backend.download(tensors)
    firsts: dict[object, torch.Tensor] = {}
    for index, (tensor, copy) in enumerate(zip(tensors, copies)):
        if tensor.layout is torch.strided:
            # XLA reports the same storage, offset and strides for different views, so the values decide.
            first = firsts.setdefault((tensor.untyped_storage()._cdata, tensor.shape, tensor.dtype), copy)
            if first is not copy and torch.equal(first, copy):
                copies[index] = first
    return copies


def _plain(value: Any, path: str, move: Callable[[torch.Tensor], Any], in_state: bool = False, depth: int = 0) -> Any:
    def child(key: object, item: Any) -> Any:
        return _plain(item, _tree.child_path(path, key), move, in_state, depth + 1)

    kind = type(value)
    if depth > _tree.MAX_DEPTH:
        raise _refusal(f"{path:.80}", "part of a cycle, or nested too deep", "Store a flatter nest")
    if kind is _State:
        return _plain(value.value, path, move, True, depth)
    if isinstance(value, torch.Tensor) and is_sharded(value):
        raise _refusal(path, "sharded over the ranks", "Save it with torch.distributed.checkpoint")
    if kind is torch.Tensor or kind is nn.Parameter:
        return move(value)
    if kind in _MAPPINGS or (in_state and isinstance(value, Mapping)):
        new: Any = (kind if kind in _MAPPINGS else dict)()
        for key, item in value.items():
            new[_plain(key, f"A key of {path}", move, in_state, depth + 1)] = child(key, item)
        if kind is OrderedDict and hasattr(value, "_metadata"):
            new._metadata = child(_tree.Attribute("_metadata"), value._metadata)
        return new
    if kind in (list, tuple, set):
        return kind(child(index, item) for index, item in enumerate(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _tree.is_numpy_scalar(value) and type(value.item()) in _VALUES:
        return _plain(value.item(), path, move)
    if isinstance(value, torch.torch_version.TorchVersion):
        return str.__str__(value)
    if kind is int and pickle.dumps(value, 2)[2:3] == pickle.LONG4:
        raise _refusal(path, "an integer of more than 2,039 bits", "Store it as a string")
    if kind is bytes and not value:
        raise _refusal(path, "empty bytes", "Store None or a bytearray")
    if kind in _VALUES or kind in _TORCH_VALUES:
        return value
    raise _refusal(path, f"a {kind.__name__}", _cure(value))


def _cure(value: object) -> str:
    if _tree.is_array(value):
        return "Store torch.from_numpy(array), or array.tolist()"
    if isinstance(value, torch.Tensor):
        return "Store its .as_subclass(torch.Tensor)"
    if _tree.split(value) is not None:
        return "Store its contents as a dict, list, tuple or set"
    return "Store tensors, numbers, strings, lists and dicts, or give its class state_dict() and load_state_dict()"


def _refusal(path: str, what: str, cure: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is {what}, which can't go in a file that torch.load(weights_only=True) opens anywhere. "
        f"{cure}. Nothing was written."
    )
