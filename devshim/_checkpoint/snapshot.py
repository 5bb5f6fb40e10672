"""Walks the object that is being saved, and copies it into plain containers. Its tensors stay where they are."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .._backends.sharding import is_spread
from .._runtime import RankContext
from .._runtime.loaders import SavedLoader
from .._utils import pytree
from .._utils.errors import CheckpointError
from .._utils.tensors import is_sharded
from .per_rank import PerRank, stored_form
from .plain import PLAIN_COLLECTIONS, PLAIN_MAPPINGS, NoPlainForm, are_all_numbers, fields_of, plain_leaf
from .state_dicts import (
    get_metadata,
    is_partitioned_optimizer,
    is_stateful,
    kind_of_state,
    set_metadata,
    stored_state,
    strip_wrappers,
)

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# A longer list of numbers, such as a history of losses, is one leaf.
_MAX_ITEMS_WALKED = 100


class Leaf(NamedTuple):
    """A value that should be the same on all ranks."""

    path: str
    entry: str  # The path of the top-level entry that holds it.
    value: Any


class OwnPart(NamedTuple):
    """A part that `per_rank` marked."""

    value: Any  # This rank's.
    values_by_rank: list[Any]  # The list in the snapshot's contents, which rank 0 has yet to fill.


class _Place(NamedTuple):
    """Where the walk is."""

    path: str = "obj"
    entry: str = "obj"
    depth: int = 0
    in_state_dict: bool = False
    in_per_rank: bool = False
    is_compared: bool = True

    def child(self, key: object) -> "_Place":
        path = pytree.child_path(self.path, key)
        return _Place(path, self.entry if self.depth else path, self.depth + 1, *self[3:])

    def aside(self, description: str) -> "_Place":
        return self._replace(path=f"{description} of {self.path}", depth=self.depth + 1, is_compared=False)


class Snapshot:
    """One rank's view of what is being saved. All ranks must build one, since a `state_dict()` may be collective.

    For the same reason, the walk goes on after a value that can't be stored, and leaves the error in `refusal`.
    """

    def __init__(self, context: RankContext, obj: object) -> None:
        self._context = context
        self.refusal: CheckpointError | None = None
        self.loop_refusals: list[str] = []  # Why a loader could not resume exactly.
        self.leaves: list[Leaf] = []
        self.own_parts: dict[str, OwnPart] = {}  # By path.
        self.spread_tensors: dict[str, torch.Tensor] = {}  # By path.
        self.contents = self._copy(obj, _Place())

    def _copy(self, value: Any, place: _Place) -> Any:
        if place.depth > pytree.MAX_DEPTH:
            raise _refusal(f"{place.path:.80}", "part of a cycle, or nested too deep", "Store a flatter nest")
        try:
            return self._copy_or_refuse(value, place)
        except NoPlainForm as error:
            if self.refusal is None and (self._context.rank == 0 or place.in_per_rank):
                self.refusal = _refusal(place.path, error.description, error.hint)
            return self._add_leaf(error.description, place)

    def _copy_or_refuse(self, value: Any, place: _Place) -> Any:
        if isinstance(value, torch.Tensor):
            return self._add_tensor(value, place)
        if isinstance(value, PerRank):
            return self._add_own_part(value.state, place)
        if is_stateful(value) and not place.in_state_dict:
            return self._copy_state(value, place._replace(in_state_dict=True))
        if isinstance(value, Mapping):
            return self._copy_mapping(value, place)
        if (fields := fields_of(value)) is not None:
            return {name: self._copy(item, place.child(pytree.AttributeKey(name))) for name, item in fields.items()}
        if type(value) in (set, frozenset):
            members = {self._copy_key(member, place.aside("A member")) for member in value}
            self._add_leaf(sorted(map(repr, members)), place)  # Each process has its own order.
            return members
        if type(value) in (list, tuple, deque) and len(value) > _MAX_ITEMS_WALKED and are_all_numbers(value):
            return self._add_leaf(value if type(value) is tuple else list(value), place)
        if type(value) in PLAIN_COLLECTIONS or isinstance(value, deque):
            items = [self._copy(item, place.child(index)) for index, item in enumerate(value)]
            return tuple(items) if type(value) is tuple else items
        return self._add_leaf(plain_leaf(value), place)

    def _add_leaf(self, value: Any, place: _Place) -> Any:
        if place.is_compared:
            self.leaves.append(Leaf(place.path, place.entry, value))
        return value

    def _add_tensor(self, tensor: torch.Tensor, place: _Place) -> Any:
        if is_spread(tensor):
            if place.in_per_rank and self._context.world_size > 1:
                raise NoPlainForm("a sharded tensor inside per_rank()", "Take it out of per_rank()")
            if self._context.world_size < self._context.outside_solo.world_size:
                raise NoPlainForm("sharded over ranks that solo() leaves out", "Call save() on every rank")
            self.spread_tensors[place.path] = tensor
            return tensor
        if is_sharded(tensor):
            raise NoPlainForm("a parameter of the first version of FSDP", "Save it with torch.distributed.checkpoint")
        return self._add_leaf(tensor if type(tensor) in (torch.Tensor, nn.Parameter) else plain_leaf(tensor), place)

    def _add_own_part(self, state: Any, place: _Place) -> Any:
        if place.in_per_rank or place.in_state_dict:
            outer = "another per_rank()" if place.in_per_rank else "a state_dict()"
            raise NoPlainForm(f"a per_rank() inside {outer}", "Mark only the outer object")
        part = OwnPart(self._copy(state, place._replace(in_per_rank=True, is_compared=False)), [])
        self.own_parts[place.path] = part
        return stored_form(part.values_by_rank)

    def _copy_state(self, owner: Any, place: _Place) -> Any:
        if isinstance(owner, SavedLoader):
            saved = owner._state_dict_of_all_ranks()  # noqa: SLF001
            self.loop_refusals += [each["refusal"] for each in saved.get("ranks", [saved]) if each["refusal"]]
            return saved
        if is_partitioned_optimizer(owner):
            if self._context.world_size == self._context.outside_solo.world_size:
                owner.consolidate_state_dict(to=0)
            state = owner.state_dict() if self._context.rank == 0 else None
            return self._copy(state, place._replace(is_compared=False))
        if isinstance(owner, nn.Module):
            return self._copy_mapping(stored_state(owner), place, _buffers_that_ddp_overwrites(owner))
        return self._copy(stored_state(owner), place)

    def _copy_mapping(self, mapping: Mapping[Any, Any], place: _Place, may_differ: frozenset[str] = frozenset()) -> Any:
        if kind_of_state(mapping) in ("loader", "generators"):
            place = place._replace(is_compared=False)
        copied: Any = type(mapping)() if type(mapping) in PLAIN_MAPPINGS else {}
        key_place = place.aside("A key")
        for key, item in mapping.items():
            child = place.child(key)
            if key in may_differ or _is_running_statistic(key, mapping):
                child = child._replace(is_compared=False)
            copied[self._copy_key(key, key_place)] = self._copy(item, child)
        if type(mapping) is OrderedDict and (metadata := get_metadata(mapping)) is not None:
            set_metadata(copied, self._copy(metadata, place.aside("The metadata")))
        return copied

    def _copy_key(self, key: Any, place: _Place) -> Any:
        """Copy a key or a set's member, which must stay hashable."""
        if isinstance(key, tuple):
            return tuple(self._copy_key(item, place) for item in key)
        copied = self._copy(key, place)
        if isinstance(copied, dict | list | set):
            raise NoPlainForm(f"a container with a {type(key).__name__} as a key", "Use strings, numbers or tuples")
        return copied


def _is_running_statistic(key: object, state: Mapping[Any, Any]) -> bool:
    """Training never reads a normalisation layer's running statistics, so a correct program may let them differ."""
    if not isinstance(key, str) or not key.endswith(_RUNNING_STATISTICS):
        return False
    layer, dot, _ = key.rpartition(".")
    return all(layer + dot + name in state for name in _RUNNING_STATISTICS)


def _buffers_that_ddp_overwrites(module: nn.Module) -> frozenset[str]:
    """Return the keys of the buffers that get rank 0's value at the next forward pass anyway."""
    return frozenset(
        strip_wrappers(module, key)
        for name, submodule in module.named_modules()
        if isinstance(submodule, nn.parallel.DistributedDataParallel) and submodule.broadcast_buffers
        for key, _ in submodule.named_buffers(prefix=name)
    )


def _refusal(path: str, description: str, hint: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is {description}, which can't go in a file that torch.load(weights_only=True) opens anywhere. "
        f"{hint}. Nothing was written."
    )
