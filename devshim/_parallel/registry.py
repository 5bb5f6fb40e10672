"""Remembers what went through `replicate` and `shard`, without keeping it alive.

All ranks replicate the same things in the same order, so each parameter gets one index that means the same on every
rank. A set of parameters travels as a mask: an integer with the bit of each index set.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from .._backends import ddp
from .._utils import compat
from .._utils.errors import DevshimError
from .._utils.frames import is_user_file
from .._utils.tensors import is_fsdp_tensor
from .graph import Graph

Tensors = dict[int, torch.Tensor]  # By the index of a replicated parameter.
# The backward pass runs inside the context that this returns, which gives a sharded model's whole parameters.
AroundBackward = Callable[[Graph], contextlib.AbstractContextManager[list[nn.Parameter]]]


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
        self.parameter_id = id(parameter)  # When it was last seen.
        self.watched_id: int | None = None  # That of the parameter that has the hook.
        self._module: Callable[[], nn.Module | None] = _nothing
        if module is None:
            self.find: Callable[[], torch.Tensor | None] = weakref.ref(parameter)
        else:
            self._bind(module, key)

    def _bind(self, module: nn.Module, key: str) -> None:
        parameters = compat.own_parameters(module)
        # A scripted module's are in no dict, and can't be replaced.
        self.find = functools.partial(
            (parameters if isinstance(parameters, dict) else dict(parameters.items())).get, key
        )
        self._module = weakref.ref(module, self._outlive_module)

    def _outlive_module(self, _: object) -> None:
        parameter = self.find()
        self.find = _nothing if parameter is None else weakref.ref(parameter)

    def refresh(self) -> bool:
        """Follow a parameter that has another name, as after pruning. Return whether this slot is still of use."""
        module = self._module()
        if module is not None and self.find() is None:
            for owner in module.modules():
                for key, parameter in compat.own_parameters(owner).items():
                    if id(parameter) == self.parameter_id:
                        self._bind(owner, key)
        if (found := self.find()) is not None:
            self.parameter_id = id(found)
        return module is not None or found is not None


def _nothing() -> None:
    return None


class ShardedModel(NamedTuple):
    number: int  # The same on every rank.
    around_backward: AroundBackward


class Registry:
    """One rank's replicated parameters and modules, and its sharded models."""

    def __init__(self) -> None:
        # The parameters whose `.grad` holds this rank's part only, after `backward(sync=False)`. They are kept alive
        # until it is reduced, since each rank's garbage collector would free them at another time.
        self.deferred: Tensors = {}
        self.unreduced: set[int] = set()  # Those that autograd has given a gradient since it was last reduced.
        self.synchronized: set[int] = set()  # Those of synchronised batch normalisations.
        # Those that something in torch held before `replicate`. It may be a DDP wrapper that devshim has not seen.
        self.maybe_in_ddp: set[int] = set()
        self._renormalized: set[int] = set()  # Those of embeddings with `max_norm`.
        # By id, the leaves to which `backward` has given a gradient that nobody reduces.
        self.unreplicated: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.sharded: weakref.WeakKeyDictionary[nn.Module, ShardedModel] = weakref.WeakKeyDictionary()
        self.num_sharded = 0
        # Every submodule of a replicated or sharded model, by a number that is the same on every rank.
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._num_modules = 0
        self._slots: dict[int, _Slot] = {}
        self._num_slots = 0
        self._index_by_id: dict[int, int] = {}  # A cache. An id may have been reused.

    def add_module(self, model: nn.Module) -> None:
        self._refresh()
        self._add_buffers_of(model)
        for path, module in model.named_modules(prefix=type(model).__name__):
            for attribute, parameter in compat.own_parameters(module).items():
                if parameter is not None:
                    index = self._add(parameter, _Slot(f"{path}.{attribute}", parameter, module, attribute))
                    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                        self._renormalized.add(index)

    def add_sharded(self, model: nn.Module, around_backward: AroundBackward) -> None:
        """Add a model whose gradients FSDP2 averages. `around_backward` must not refer to the model."""
        self.sharded[model] = ShardedModel(self.num_sharded, around_backward)
        self.num_sharded += 1
        self._add_buffers_of(model)

    def _add_buffers_of(self, model: nn.Module) -> None:
        known_modules = set(map(id, self._modules.values()))
        for module in model.modules():
            if id(module) not in known_modules:
                self._modules[self._num_modules] = module
                self._num_modules += 1

    def add_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        self._refresh()
        for parameter in parameters:
            self._add(parameter, _Slot(describe_parameter(parameter), parameter))

    def _add(self, parameter: torch.Tensor, slot: _Slot) -> int:
        if id(parameter) not in self._index_by_id:
            self._slots[self._num_slots] = slot
            self._index_by_id[id(parameter)] = self._num_slots
            if compat.is_held_by_torch(parameter):
                self.maybe_in_ddp.add(self._num_slots)
            self._num_slots += 1
        index = self._index_by_id[id(parameter)]
        self.watch({index: parameter})
        return index

    def watch(self, parameters: Mapping[int, torch.Tensor]) -> None:
        """From now on, note in `unreduced` when these get a gradient. A frozen parameter can't have the hook yet."""
        self.unreduced.difference_update(parameters)
        for index, parameter in parameters.items():
            slot = self._slots.get(index)
            if slot is not None and slot.watched_id != id(parameter) and parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(functools.partial(_note, self.unreduced, index))
                slot.watched_id = id(parameter)

    def refuse_renormalized(self, indices: Iterable[int]) -> None:
        if self._renormalized and (found := self._renormalized.intersection(indices)):
            raise DevshimError(
                f"{self.name_of(min(found))} has max_norm, with which each rank rescales the rows of its own samples, "
                "so the replicas would drift apart. Leave out max_norm, and call weight.data.renorm_(2, 0, max_norm) "
                "after each optimizer step."
            )

    def _refresh(self) -> None:
        self._slots = {index: slot for index, slot in self._slots.items() if slot.refresh()}
        self._index_by_id = {}
        for index, slot in self._slots.items():
            if (parameter := slot.find()) is not None:
                self._index_by_id.setdefault(id(parameter), index)  # Weights may have been tied since.

    def indices_of(self, tensors: Iterable[torch.Tensor]) -> list[int | None]:
        """Return each tensor's index, or None if it isn't replicated."""
        tensors = list(tensors)
        indices = self._cached_indices(tensors)
        unknown = [tensor for tensor, index in zip(tensors, indices) if index is None] if None in indices else ()
        if any(isinstance(each, nn.Parameter) and id(each) not in self.unreplicated for each in unknown):
            self._refresh()  # One may have taken another's place, as after `load_state_dict(assign=True)`.
            return self._cached_indices(tensors)
        return indices

    def _cached_indices(self, tensors: list[torch.Tensor]) -> list[int | None]:
        slots = self._slots
        indices = map(self._index_by_id.get, map(id, tensors))
        return [i if i is not None and slots[i].find() is tensor else None for i, tensor in zip(indices, tensors)]

    def find(self, index: int) -> torch.Tensor | None:
        parameter = self._slots[index].find() if index in self._slots else None
        return self.deferred.get(index) if parameter is None else parameter

    def require(self, index: int) -> torch.Tensor:
        """Return a parameter for which another rank has a gradient."""
        if self.find(index) is None:
            self._refresh()
        if (parameter := self.find(index)) is None:
            raise DevshimError(
                "Another rank has a gradient for a replicated parameter that this rank has deleted. Keep the same "
                "models on every rank."
            )
        return parameter

    def name_of(self, index: int) -> str:
        return self._slots[index].name

    def parameters(self) -> Tensors:
        """Return every replicated parameter that is still alive, by index."""
        self._refresh()
        found = {index: self.find(index) for index in self._index_by_id.values()}
        return {index: parameter for index, parameter in found.items() if parameter is not None}

    def modules_with_buffers(self) -> list[tuple[int, nn.Module]]:
        return [(number, module) for number, module in self._modules.items() if compat.own_buffers(module)]


def _note(indices: set[int], index: int, parameter: torch.Tensor) -> None:
    if parameter.grad is not None:  # A custom function may have given none.
        indices.add(index)


class Leaves:
    """The tensors that one backward pass will give a gradient, by who reduces it."""

    def __init__(self, graph: Graph, registry: Registry) -> None:
        self.replicated: Tensors = {}  # devshim does.
        self.dense: Tensors = {}  # Those of them that are sure to get a dense gradient.
        self.local: list[torch.Tensor] = []  # Nobody does, as for an input that needs a gradient.
        self._registry = registry
        self._wrapped_ids = ddp.parameter_ids() | compat.fsdp2_parameter_ids()
        unwrapped = [leaf for leaf in graph.leaves.values() if id(leaf) not in self._wrapped_ids]
        may_hide_wrapped = graph.has_custom_functions and bool(self._wrapped_ids)
        self.has_ddp_or_fsdp = len(unwrapped) < len(graph.leaves) or may_hide_wrapped  # They average some gradients.

        for leaf, index in zip(unwrapped, registry.indices_of(unwrapped)):
            if index is None and isinstance(leaf, nn.Parameter) and is_fsdp_tensor(leaf):
                self.has_ddp_or_fsdp = True
            elif index is None:
                self.local.append(leaf)
            else:
                self.replicated[index] = leaf
                if id(leaf) not in graph.sparse_leaf_ids:
                    self.dense[index] = leaf

    def all_replicated(self) -> Tensors:
        """Return every trainable parameter that devshim reduces, also those that the graph doesn't show."""
        parameters = self._registry.parameters().items()
        return {index: each for index, each in parameters if each.requires_grad and id(each) not in self._wrapped_ids}


def describe_parameter(parameter: torch.Tensor) -> str:
    """For a message, look for its name among the variables of the user's running functions. This is slow."""
    shape = tuple(parameter.shape)
    frame: FrameType | None = compat.caller_frame()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            for variable, value in list(frame.f_locals.items()):
                if name := _name_within(variable, value, parameter):
                    return f"{name} (shape {shape})"
        frame = frame.f_back
    return f"a parameter of shape {shape}"


def _name_within(variable: str, value: object, parameter: torch.Tensor) -> str | None:
    if value is parameter:
        return variable
    if issubclass(type(value), nn.Module):  # `isinstance` would wake up lazy proxies.
        module: nn.Module = value  # type: ignore[assignment]
        return next((name for name, own in module.named_parameters(prefix=variable) if own is parameter), None)
    return None
