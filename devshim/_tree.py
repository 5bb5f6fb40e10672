"""The one walk over nests of containers."""

import copy
import dataclasses
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

MAX_DEPTH = 200

IsLeaf = Callable[[Any], bool]
# A container's keys, its children, and what builds one like it around other children.
Parts = tuple[Iterable[Any], Sequence[Any], Callable[[list[Any]], Any]]

_PLAIN = frozenset({torch.Tensor, str, bytes, int, float, bool, type(None), torch.Size, PackedSequence})


class NestError(ValueError):
    """A nest that can't be walked."""


class Attribute(str):
    """A key that is written `.name` in a path."""


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_numpy_scalar(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


def is_set(value: object) -> bool:
    return isinstance(value, set | frozenset)


def split(obj: Any) -> Parts | None:
    """Takes a container apart. A leaf gives None."""
    kind = type(obj)
    if kind in _PLAIN:
        return None
    if kind is list or kind is tuple:
        return range(len(obj)), obj, kind
    if kind is dict:
        return obj, list(obj.values()), lambda children: dict(zip(obj, children))
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return map(Attribute, obj._fields), obj, kind._make
    if isinstance(obj, dict | UserDict):
        return obj, list(obj.values()), lambda children: _dict_like(obj, children)
    if isinstance(obj, list | deque | UserList):
        return range(len(obj)), list(obj), lambda children: _list_like(obj, children)
    if node := _pytree.SUPPORTED_NODES.get(kind):
        parts, context = node.flatten_fn(obj)
        return range(len(parts)), parts, lambda children: node.unflatten_fn(children, context)
    if isinstance(obj, Mapping):
        values = list(obj.values())
        return obj, values, lambda children: _mapping_like(obj, values, children)
    if isinstance(obj, tuple | set | frozenset):
        members = list(obj)
        return range(len(members)), members, lambda children: _constructed(obj, members, children, children)
    if isinstance(obj, torch.Tensor | torch.nn.Module | type):
        return None
    if isinstance(obj, SimpleNamespace) or dataclasses.is_dataclass(obj):
        declared = [field.name for field in dataclasses.fields(obj)] if dataclasses.is_dataclass(obj) else []
        names = [name for name in dict.fromkeys([*declared, *getattr(obj, "__dict__", ())]) if hasattr(obj, name)]
        values = [getattr(obj, name) for name in names]
        return map(Attribute, names), values, lambda children: _record_like(obj, names, children)
    return None


def _dict_like(obj: Any, children: list[Any]) -> Any:
    try:
        new = copy.copy(obj)
        if getattr(obj, "__dict__", None) is obj:  # the attribute-access idiom, which copying undoes
            new.__dict__ = new
        for key, child in zip(obj, children):
            new[key] = child
    except (TypeError, KeyError):  # read-only, or its __getattr__ defeats copying
        return _constructed(obj, list(obj.values()), children, dict(zip(obj, children)))
    return new


def _list_like(obj: Any, children: list[Any]) -> Any:
    new = copy.copy(obj)
    new.clear()
    new.extend(children)
    return new


def _mapping_like(obj: Mapping[Any, Any], old: list[Any], children: list[Any]) -> Any:
    if not isinstance(obj, MutableMapping) or _same(old, children):
        return _constructed(obj, old, children, dict(zip(obj, children)))
    # A shallow copy would share the dict inside with the original.
    new = copy.deepcopy(obj, {id(value): value for value in old})
    new.update(zip(obj, children))
    return new


def _constructed(obj: Any, old: list[Any], children: list[Any], contents: Any) -> Any:
    if _same(old, children) and type(obj) is not set:
        return obj
    try:
        return type(obj)(contents)
    except TypeError as error:
        name, plain = type(obj).__name__, type(contents).__name__
        raise TypeError(
            f"Can't build a new {name} from a {plain} of its contents ({error}). Pass a {plain}, "
            "or register the class with torch.utils._pytree.register_pytree_node."
        ) from None


def _same(old: list[Any], children: list[Any]) -> bool:
    return all(before is after for before, after in zip(old, children))


def _record_like(obj: Any, names: list[str], children: list[Any]) -> Any:
    new = copy.copy(obj)
    for name, child in zip(names, children):
        object.__setattr__(new, name, child)
    return new


def check_depth(depth: int, obj: object) -> None:
    if depth >= MAX_DEPTH:
        raise NestError(
            f"A {type(obj).__name__} contains itself (a cycle), or is nested more than {MAX_DEPTH} deep. "
            "Remove the cycle, or pass a flatter nest."
        )


def child_path(path: str, key: object) -> str:
    return f"{path}.{key}" if type(key) is Attribute else f"{path}[{key!r}]"


def map_leaves(change: Callable[[Any], Any], obj: Any, is_leaf: IsLeaf | None = None, depth: int = 0) -> Any:
    """A nest like `obj`, with `change(leaf)` for each leaf."""
    parts = None if type(obj) in _PLAIN or (is_leaf and is_leaf(obj)) else split(obj)
    if parts is None:
        return change(obj)
    check_depth(depth, obj)
    return parts[2]([map_leaves(change, child, is_leaf, depth + 1) for child in parts[1]])


def flatten(obj: Any, path: str = "", is_leaf: IsLeaf | None = None, depth: int = 0) -> list[tuple[str, Any]]:
    """Each leaf with its path, in the order of `map_leaves`."""
    parts = None if type(obj) in _PLAIN or (is_leaf and is_leaf(obj)) else split(obj)
    if parts is None:
        return [(path, obj)]
    check_depth(depth, obj)
    found = []
    for key, child in zip(parts[0], parts[1]):
        found += flatten(child, child_path(path, key), is_leaf, depth + 1)
    return found


def unflatten(obj: Any, leaves: Iterable[Any], is_leaf: IsLeaf | None = None) -> Any:
    """A nest like `obj` that holds `leaves`."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), obj, is_leaf)
