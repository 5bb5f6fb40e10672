"""The plain forms in which a checkpoint stores values, and the way back to the kinds that the program uses.

A value is plain if `torch.load(weights_only=True)` opens it on any machine.
"""

import argparse
import copy
import dataclasses
import enum
import os
import pickle
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Hashable, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import torch

from .._utils import pytree
from .._utils.arrays import get_numpy, is_array, is_numpy_scalar

# The types that `weights_only` loading accepts, besides tensors. It refuses their subclasses.
_PYTHON_VALUES = {type(None), bool, int, float, complex, str, bytes, bytearray}
_TORCH_VALUES = {torch.Size, torch.dtype, torch.device, torch.layout, torch.qscheme}
PLAIN_MAPPINGS = {dict, OrderedDict, Counter}
PLAIN_COLLECTIONS = {list, tuple, set}


class NoPlainForm(Exception):
    """A value can't be stored. `description` says what it is, and `hint` what to do."""

    def __init__(self, description: str, hint: str) -> None:
        super().__init__(description)
        self.description = description
        self.hint = hint


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a record: a namedtuple, a dataclass or a namespace. Return None for anything else."""
    if pytree.is_namedtuple(value):
        return dict(zip(value._fields, value))
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    return None


def is_mutable_record(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return not value.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return isinstance(value, argparse.Namespace | SimpleNamespace)


def with_fields(record: Any, fields: dict[str, Any]) -> Any:
    """Return a record like this one that holds `fields`."""
    if pytree.is_namedtuple(record):
        return record._replace(**fields)
    rebuilt = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(rebuilt, name, value)  # This also works on a frozen dataclass.
    return rebuilt


def are_all_numbers(items: Collection[Any]) -> bool:
    """Whether these are plain as they are, so that a walk can pass over them in one go."""
    kinds = set(map(type, items))
    if kinds <= {float, bool, type(None)}:
        return True
    return kinds <= {int, float, bool} and abs(max(items, key=abs)) < 2**1024


def plain_leaf(value: Any) -> Any:
    """Return the plain form of a value that is no container and no tensor, or raise `NoPlainForm`."""
    if isinstance(value, enum.Enum):
        return plain_leaf(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.torch_version.TorchVersion):
        return str.__str__(value)
    if is_array(value):
        return _plain_array(value)
    if is_numpy_scalar(value) and type(value.item()) in _PYTHON_VALUES:
        value = value.item()
    # These two are pickled with instructions that `weights_only` loading refuses.
    if type(value) is int and pickle.dumps(value, protocol=2)[2:3] == pickle.LONG4:
        raise NoPlainForm("an integer of more than 2,039 bits", "Store it as a string")
    if type(value) is bytes and not value:
        raise NoPlainForm("empty bytes", "Store None or a bytearray")
    if type(value) in _PYTHON_VALUES or type(value) in _TORCH_VALUES:
        return value
    raise NoPlainForm(f"a {type(value).__name__}", _hint_for(value))


def _plain_array(array: Any) -> Any:
    numpy = get_numpy()
    if type(array) not in (numpy.ndarray, numpy.memmap):  # A masked array would lose its mask.
        raise NoPlainForm(f"a {type(array).__name__}", "Store its parts as plain arrays")
    if array.dtype.kind == "U":
        return array.tolist()
    try:
        # torch can't share an array that is read-only, reversed or in another byte order, so those are copied.
        is_reversed = any(stride < 0 for stride in array.strides)
        source = array.copy() if is_reversed else array
        return torch.from_numpy(numpy.require(source, array.dtype.newbyteorder("="), ["C", "W", "E"]))
    except TypeError:
        raise NoPlainForm(f"an array of dtype {array.dtype}", "Store an array of numbers, or a list") from None


def _hint_for(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "Store its .as_subclass(torch.Tensor)"
    if isinstance(value, torch.Generator):
        return "Store its get_state(), and pass that to set_state() after load()"
    if isinstance(value, random.Random):
        return "Store its getstate(), and pass that to setstate() after load()"
    if hasattr(value, "bit_generator"):  # NumPy's generators.
        return "Store its bit_generator.state, and assign that again after load()"
    if pytree.as_node(value) is not None:
        return "Store its contents as a dict, list, tuple or set"
    return "Store tensors, numbers, strings, lists and dicts, or give its class state_dict() and load_state_dict()"


def plain_key(key: Any) -> Any:
    """Return the key under which a checkpoint stores the entry of a mapping."""
    if isinstance(key, enum.Enum | os.PathLike):
        return plain_leaf(key)
    return key


def as_kind_of(like: Any, saved: Any) -> Any:
    """Return a saved value as the kind of thing that `like` is. Where it can't be one, return it as it was saved."""
    if isinstance(like, Mapping) and isinstance(saved, Mapping):
        return _as_mapping(like, saved)
    if (fields := fields_of(like)) is not None:
        if not isinstance(saved, Mapping) or fields.keys() != saved.keys():
            return saved
        return with_fields(like, {name: as_kind_of(value, saved[name]) for name, value in fields.items()})
    if isinstance(like, list | tuple | deque | set | frozenset) and type(saved) in PLAIN_COLLECTIONS:
        items = items_as_kind_of(like, saved)
        if isinstance(like, deque):
            return deque(items, like.maxlen)
        return frozenset(items) if type(like) is frozenset and type(saved) is set else type(saved)(items)
    return _as_leaf(like, saved)


def items_as_kind_of(like: Any, saved: Any) -> list[Any]:
    """Return the items of a saved collection. Any that `like` has no item for take the kind of its last one."""
    if are_all_numbers(like):
        return list(saved)
    examples = list(like)
    return [as_kind_of(examples[min(index, len(examples) - 1)], item) for index, item in enumerate(saved)]


def entries_as_kind_of(like: Mapping[Any, Any], saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the entries of a saved mapping, with the keys and the kinds of values that `like` has for them."""
    live_keys = {plain_key(key): key for key in like}
    return {
        live_keys.get(key, key): as_kind_of(like[live_keys[key]], value) if key in live_keys else value
        for key, value in saved.items()
    }


def _as_mapping(like: Mapping[Any, Any], saved: Mapping[Any, Any]) -> Any:
    # A copy of a plain mapping keeps a state dict's metadata, and a copy of a defaultdict keeps its factory.
    rebuilt: Any = copy.copy(like if isinstance(like, dict) and type(like) not in PLAIN_MAPPINGS else saved)
    entries = entries_as_kind_of(like, saved)
    rebuilt.clear()
    for key, value in entries.items():
        rebuilt[key] = value
    return rebuilt


def _as_leaf(like: Any, saved: Any) -> Any:
    if isinstance(like, enum.Enum) and type(saved) in _PYTHON_VALUES:
        return next((member for member in type(like) if member.value == saved), saved)
    if isinstance(like, PurePath) and isinstance(saved, str):
        return type(like)(saved)
    if is_array(like) and isinstance(saved, torch.Tensor):
        return (saved.float() if saved.dtype is torch.bfloat16 else saved).numpy(force=True)
    if is_array(like) and like.dtype.kind == "U" and isinstance(saved, list | str):
        return get_numpy().array(saved, dtype=str)
    if is_numpy_scalar(like) and type(saved) in (bool, int, float, complex, str):
        return _as_numpy_scalar(like, saved)
    return saved


def _as_numpy_scalar(like: Any, saved: Any) -> Any:
    """Return `saved` in the type of `like` if that holds it exactly, and otherwise in NumPy's default type for it."""
    numpy = get_numpy()
    exact = numpy.asarray(saved)
    if (exact.dtype.kind == like.dtype.kind == "f") or (exact.dtype.kind in "iub" and like.dtype.kind in "iubf"):
        with numpy.errstate(over="ignore"):
            converted = exact.astype(like.dtype)
        if converted.item() == saved or numpy.isnan(exact):
            return converted[()]
    return exact[()]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def view_key(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for dense tensors that show the same memory in the same way, as tied weights do."""
    memory = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
    return memory, tensor.dtype, tensor.is_conj(), tensor.is_neg()
