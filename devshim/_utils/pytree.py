"""Walks over pytrees: nested containers, such as a batch or a checkpoint, with tensors and other values as leaves.

torch's own pytrees treat most subclasses and all dataclasses as leaves. Users expect those to be entered and to keep
their type, so `as_node` knows more containers. It is the only place that does: every walk goes through it.
"""

import copy
import dataclasses
import functools
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from . import compat
from .arrays import is_array

MAX_DEPTH = 200

IsLeaf = Callable[[Any], bool]

# Checked first, for speed. The last two are tuples, but each is one value.
_LEAF_TYPES = frozenset({torch.Tensor, str, bytes, int, float, bool, type(None), torch.Size, PackedSequence})


class TooDeepError(ValueError):
    """A pytree contains itself, or is nested deeper than `MAX_DEPTH`."""


class AttributeKey(str):
    """A key that is written `.name` in a path, and not `['name']`."""


class Node(NamedTuple):
    """One container, taken apart."""

    keys: Iterable[Any]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]  # Builds a container like this one around other children.


def map_leaves(fn: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf | None = None, depth: int = 0) -> Any:
    """Return a pytree like `tree`, with `fn(leaf)` in place of each leaf. `is_leaf` keeps a container whole."""
    cls = type(tree)
    if cls in _LEAF_TYPES or (is_leaf and is_leaf(tree)):
        return fn(tree)
    # Every training step moves a batch, and most batches are plain containers, so these skip building a `Node`.
    if depth < MAX_DEPTH:
        if cls is dict:
            return {key: map_leaves(fn, child, is_leaf, depth + 1) for key, child in tree.items()}
        if cls is list or cls is tuple:
            return cls([map_leaves(fn, child, is_leaf, depth + 1) for child in tree])
    node = as_node(tree)
    if node is None:
        return fn(tree)
    check_depth(depth, tree)
    return node.rebuild([map_leaves(fn, child, is_leaf, depth + 1) for child in node.children])


def flatten(tree: Any, path: str = "", is_leaf: IsLeaf | None = None, depth: int = 0) -> list[tuple[str, Any]]:
    """Return a `(path, leaf)` pair for each leaf, in the order of `map_leaves`. `path` names the root."""
    if type(tree) in _LEAF_TYPES or (is_leaf and is_leaf(tree)):
        return [(path, tree)]
    node = as_node(tree)
    if node is None:
        return [(path, tree)]
    check_depth(depth, tree)
    pairs = []
    for key, child in zip(node.keys, node.children):
        pairs += flatten(child, child_path(path, key), is_leaf, depth + 1)
    return pairs


def leaves(tree: Any, is_leaf: IsLeaf | None = None) -> list[Any]:
    """Return the leaves, in the order of `map_leaves`."""
    return [leaf for _, leaf in flatten(tree, is_leaf=is_leaf)]


def holds_tensor_or_array(tree: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) or is_array(leaf) for leaf in leaves(tree))


def unflatten(tree: Any, new_leaves: Iterable[Any], is_leaf: IsLeaf | None = None) -> Any:
    """Return a pytree like `tree` that holds `new_leaves`."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree, is_leaf)


def order_by_path(flattened: list[tuple[str, Any]]) -> list[int]:
    """Return the indices of `flatten`'s pairs in an order that doesn't depend on the order of any mapping's keys."""
    return sorted(range(len(flattened)), key=lambda index: flattened[index][0])


def child_path(path: str, key: object) -> str:
    if type(key) is AttributeKey:
        return f"{path}.{key}"
    return f"{path}[{key!r}]"


def check_depth(depth: int, container: object) -> None:
    if depth >= MAX_DEPTH:
        raise TooDeepError(
            f"A {type(container).__name__} contains itself (a cycle), or is nested more than {MAX_DEPTH} deep. "
            "Remove the cycle, or pass a flatter nest."
        )


def is_set(value: object) -> bool:
    """An `is_leaf` for calls that match leaves by position, which a set's members don't have."""
    return isinstance(value, set | frozenset)


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def as_node(obj: Any) -> Node | None:
    """Take a container apart. Return None for a leaf."""
    cls = type(obj)
    if cls in _LEAF_TYPES:
        return None
    if cls is list or cls is tuple:
        return Node(range(len(obj)), obj, cls)
    if cls is dict:
        return Node(obj, list(obj.values()), lambda children: dict(zip(obj, children)))
    if is_namedtuple(obj):
        return Node(map(AttributeKey, obj._fields), obj, cls._make)
    if isinstance(obj, dict | UserDict):
        return Node(obj, list(obj.values()), functools.partial(_rebuild_dict_subclass, obj))
    if isinstance(obj, list | deque | UserList):
        return Node(range(len(obj)), list(obj), functools.partial(_rebuild_list_subclass, obj))
    if registered := compat.registered_pytree_node(cls):
        parts, context = registered.flatten_fn(obj)
        return Node(range(len(parts)), parts, lambda children: registered.unflatten_fn(children, context))
    if isinstance(obj, Mapping):
        values = list(obj.values())
        return Node(obj, values, functools.partial(_rebuild_mapping, obj, values))
    if isinstance(obj, tuple | set | frozenset):
        members = list(obj)
        return Node(range(len(members)), members, functools.partial(_rebuild_collection, obj, members))
    if isinstance(obj, torch.Tensor | torch.nn.Module | type):  # Any of these may be a dataclass too.
        return None
    if isinstance(obj, SimpleNamespace) or dataclasses.is_dataclass(obj):
        return _record_as_node(obj)
    return None


def _record_as_node(record: Any) -> Node:
    """Take apart a dataclass or a `SimpleNamespace`, with any attributes that were added to it later."""
    names = []
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    names += [name for name in getattr(record, "__dict__", ()) if name not in names]

    def rebuild(children: list[Any]) -> Any:
        rebuilt = copy.copy(record)
        for name, child in zip(names, children):
            object.__setattr__(rebuilt, name, child)  # This also works on a frozen dataclass.
        return rebuilt

    return Node(map(AttributeKey, names), [getattr(record, name) for name in names], rebuild)


def _rebuild_dict_subclass(original: Any, children: list[Any]) -> Any:
    try:
        rebuilt = copy.copy(original)
        # Some classes offer their keys as attributes by being their own `__dict__`, and copying undoes that.
        if getattr(original, "__dict__", None) is original:
            rebuilt.__dict__ = rebuilt
        for key, child in zip(original, children):
            rebuilt[key] = child
    except (TypeError, KeyError):  # It is read-only, or its `__getattr__` defeats copying.
        if _are_same_objects(list(original.values()), children):
            return original
        return _call_constructor(original, dict(zip(original, children)))
    return rebuilt


def _rebuild_list_subclass(original: Any, children: list[Any]) -> Any:
    rebuilt = copy.copy(original)
    rebuilt.clear()
    rebuilt.extend(children)
    return rebuilt


def _rebuild_mapping(original: Mapping[Any, Any], old_children: list[Any], children: list[Any]) -> Any:
    if _are_same_objects(old_children, children):
        return original
    if not isinstance(original, MutableMapping):
        return _call_constructor(original, dict(zip(original, children)))
    # A shallow copy would share its inner dict with the original. The memo keeps the values from being copied.
    rebuilt = copy.deepcopy(original, {id(child): child for child in old_children})
    rebuilt.update(zip(original, children))
    return rebuilt


def _rebuild_collection(original: Any, old_children: list[Any], children: list[Any]) -> Any:
    if type(original) is not set and _are_same_objects(old_children, children):
        return original
    return _call_constructor(original, children)


def _call_constructor(original: Any, contents: Any) -> Any:
    try:
        return type(original)(contents)
    except TypeError as error:
        plain_type = type(contents).__name__
        raise TypeError(
            f"Can't build a new {type(original).__name__} from a {plain_type} of its contents ({error}). "
            f"Pass a {plain_type}, or register the class with torch.utils._pytree.register_pytree_node."
        ) from None


def _are_same_objects(old_children: list[Any], children: list[Any]) -> bool:
    return all(old is new for old, new in zip(old_children, children))
