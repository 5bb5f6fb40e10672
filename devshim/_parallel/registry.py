"""Remembers what went through `replicate` and `shard`, without keeping it alive.

All ranks replicate the same things in the same order, so each parameter gets one index that means the same on every
rank. A set of parameters travels as a mask: an integer with the bit of each index set.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from .._runtime import RankContext
from .._utils import compat
from .names import describe_parameter

# Takes the loss, and whether this rank has weight 0. The backward pass runs inside the context that it returns.
AroundBackward = Callable[[torch.Tensor, bool], contextlib.AbstractContextManager[None]]


def mask_of(indices: Iterable[int]) -> int:
    mask = 0
    for index in indices:
        mask |= 1 << index
    return mask


def union_of(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union


def indices_in(mask: int) -> list[int]:
    """Return the indices in a mask, from the highest down. Gradients become ready in about that order."""
    indices = []
    while mask:
        indices.append(mask.bit_length() - 1)
        mask ^= 1 << indices[-1]
    return indices


class _Slot:
    """Where a parameter is found: in its module if it has one, so that it can be replaced there.

    A weak reference to a parameter breaks `torch.utils.swap_tensors`, so one is taken only if there is no module.
    """

    def __init__(self, name: str, parameter: torch.Tensor, module: nn.Module | None = None, key: str = "") -> None:
        self.name = name  # As messages show it.
        self.find: Callable[[], torch.Tensor | None]
        self._is_in_module = module is not None
        if module is None:
            self.find = weakref.ref(parameter)
        else:
            self.find = functools.partial(compat.own_parameters(module).get, key)
            self._module = weakref.ref(module, self._outlive_module)

    def is_alive(self) -> bool:
        return self._is_in_module or self.find() is not None

    def _outlive_module(self, _: object) -> None:
        parameter = self.find()
        self.find = _nothing if parameter is None else weakref.ref(parameter)
        self._is_in_module = False


def _nothing() -> None:
    return None


class ShardedModel(NamedTuple):
    number: int  # The same on every rank.
    around_backward: AroundBackward


@dataclasses.dataclass
class Registry:
    """One rank's replicated parameters and modules, and its sharded models."""

    # The parameters whose `.grad` holds this rank's part only, after `backward(sync=False)`. They are kept alive until
    # it is reduced, since each rank's garbage collector would free them at another time.
    deferred: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    sharded: "weakref.WeakKeyDictionary[nn.Module, ShardedModel]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    num_sharded: int = 0
    # Every submodule of a replicated or sharded model, by a number that is the same on every rank.
    _modules: "dict[int, weakref.ref[nn.Module]]" = dataclasses.field(default_factory=dict)
    _num_modules: int = 0
    _slots: dict[int, _Slot] = dataclasses.field(default_factory=dict)
    _num_slots: int = 0
    _index_by_id: dict[int, int] = dataclasses.field(default_factory=dict)  # A cache. An id may have been reused.

    def add_module(self, model: nn.Module) -> None:
        self._refresh()
        self.add_buffers_of(model)
        for path, module in model.named_modules(prefix=type(model).__name__):
            for attribute, parameter in compat.own_parameters(module).items():
                if parameter is not None:
                    self._add(parameter, _Slot(f"{path}.{attribute}", parameter, module, attribute))

    def add_buffers_of(self, model: nn.Module) -> None:
        known_modules = {id(module) for _, module in self.modules()}
        for module in model.modules():
            if id(module) not in known_modules:
                self._modules[self._num_modules] = weakref.ref(module)
                self._num_modules += 1

    def add_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        self._refresh()
        for parameter in parameters:
            self._add(parameter, _Slot(describe_parameter(parameter), parameter))

    def _add(self, parameter: torch.Tensor, slot: _Slot) -> None:
        if id(parameter) not in self._index_by_id:
            self._slots[self._num_slots] = slot
            self._index_by_id[id(parameter)] = self._num_slots
            self._num_slots += 1

    def _refresh(self) -> None:
        self._slots = {index: slot for index, slot in self._slots.items() if slot.is_alive()}
        self._modules = {number: module for number, module in self._modules.items() if module() is not None}
        self._index_by_id = {}
        for index, slot in self._slots.items():
            if (parameter := slot.find()) is not None:
                self._index_by_id.setdefault(id(parameter), index)  # Weights may have been tied since.

    def index_of(self, tensor: torch.Tensor) -> int | None:
        index = self._index_by_id.get(id(tensor))
        if index is not None and self._slots[index].find() is tensor:
            return index
        if not isinstance(tensor, nn.Parameter):
            return None
        self._refresh()  # It may have taken another's place, as after `load_state_dict(assign=True)`.
        return self._index_by_id.get(id(tensor))

    def indices_of(self, tensors: Iterable[torch.Tensor]) -> list[int | None]:
        """Like `index_of` for each tensor, but this looks for replaced parameters only once."""
        indices = []
        is_cache_fresh = False
        for tensor in tensors:
            index = self._index_by_id.get(id(tensor)) if is_cache_fresh else self.index_of(tensor)
            is_cache_fresh = is_cache_fresh or (index is None and isinstance(tensor, nn.Parameter))
            indices.append(index)
        return indices

    def find(self, index: int) -> torch.Tensor | None:
        parameter = self._slots[index].find() if index in self._slots else None
        return self.deferred.get(index) if parameter is None else parameter

    def name_of(self, index: int) -> str:
        return self._slots[index].name

    def parameters(self) -> dict[int, torch.Tensor]:
        """Return every replicated parameter that is still alive, by index."""
        self._refresh()
        found = {index: self.find(index) for index in self._index_by_id.values()}
        return {index: parameter for index, parameter in found.items() if parameter is not None}

    def modules(self) -> Iterator[tuple[int, nn.Module]]:
        for number, reference in self._modules.items():
            if (module := reference()) is not None:
                yield number, module


def register_sharded(context: RankContext, model: nn.Module, around_backward: AroundBackward) -> None:
    """Tell `backward` of a model whose gradients FSDP2 averages. `around_backward` must not refer to the model."""
    registry = context.state(Registry)
    registry.sharded[model] = ShardedModel(registry.num_sharded, around_backward)
    registry.num_sharded += 1
    registry.add_buffers_of(model)
