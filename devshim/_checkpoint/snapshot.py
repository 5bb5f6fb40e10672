"""Copies the object that is being saved into plain containers, and compares it between the ranks.

Its tensors stay where they are. Only rank 0's values are stored, so any that differ on another rank would be lost.
"""

import marshal
import zlib
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .._backends.sharding import is_spread
from .._ops.checksums import checksums
from .._runtime import Call, RankContext
from .._runtime.loaders import SavedLoader
from .._utils import pytree
from .._utils.errors import CheckpointError
from .._utils.tensors import is_fsdp_tensor
from .nests import PER_RANK_KIND, PER_RANK_VERSION, PerRank
from .plain import PLAIN_COLLECTIONS, PLAIN_MAPPINGS, NoPlainForm, are_all_numbers, fields_of, plain_leaf
from .ranks import raise_on_all_ranks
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
# A large tensor's checksum is a sum, which can't tell two shuffles apart. So its first values are compared as well.
_NUM_FIRST_VALUES = 64
_MAX_PATHS_SHOWN = 5


class OwnPart(NamedTuple):
    """A part that `per_rank` marked."""

    value: Any  # This rank's.
    values_by_rank: list[Any]  # The list in the snapshot's contents, which rank 0 has yet to fill.


class _Place(NamedTuple):
    """Where the walk is."""

    path: str = "obj"
    depth: int = 0
    in_state_dict: bool = False
    in_per_rank: bool = False
    is_compared: bool = True

    def child(self, key: object) -> "_Place":
        return _Place(pytree.child_path(self.path, key), self.depth + 1, *self[2:])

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
        self.leaves: list[tuple[str, Any]] = []  # The values that should be the same on all ranks, with their paths.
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
            self.leaves.append((place.path, value))
        return value

    def _add_tensor(self, tensor: torch.Tensor, place: _Place) -> Any:
        if is_spread(tensor):
            if place.in_per_rank and self._context.world_size > 1:
                raise NoPlainForm("a sharded tensor inside per_rank()", "Take it out of per_rank()")
            if self._context.world_size < self._context.outside_solo.world_size:
                raise NoPlainForm("sharded over ranks that solo() leaves out", "Call save() on every rank")
            self.spread_tensors[place.path] = tensor
            return tensor
        if is_fsdp_tensor(tensor):
            raise NoPlainForm("a parameter of the first version of FSDP", "Save it with torch.distributed.checkpoint")
        return self._add_leaf(tensor if type(tensor) in (torch.Tensor, nn.Parameter) else plain_leaf(tensor), place)

    def _add_own_part(self, state: Any, place: _Place) -> Any:
        if place.in_per_rank or place.in_state_dict:
            outer = "another per_rank()" if place.in_per_rank else "a state_dict()"
            raise NoPlainForm(f"a per_rank() inside {outer}", "Mark only the outer object")
        part = OwnPart(self._copy(state, place._replace(in_per_rank=True, is_compared=False)), [])
        self.own_parts[place.path] = part
        return {"kind": PER_RANK_KIND, "version": PER_RANK_VERSION, "ranks": part.values_by_rank}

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


def take_snapshot(context: RankContext, obj: object, name: str) -> tuple[Snapshot, str | None]:
    """Return this rank's view of `obj`, and why a run could not resume from it. All ranks must call this."""
    snapshot = Snapshot(context, obj)
    # All ranks contribute to these parts, so all must have them.
    own_parts = [f"{path} is per_rank" for path in snapshot.own_parts]
    spread = [f"{path} is sharded: {t.dtype} {tuple(t.shape)}" for path, t in snapshot.spread_tensors.items()]
    call = Call(f"{name}, with what it stores", tuple(sorted(own_parts + spread)))
    raise_on_all_ranks(context, call, snapshot.refusal)
    return snapshot, _describe_differences(context, snapshot) or next(iter(snapshot.loop_refusals), None)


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


def _describe_differences(context: RankContext, snapshot: Snapshot) -> str | None:
    """Name the values that differ between the ranks. A rank that passed None in place of the object is left out."""
    if context.world_size == 1:
        return None

    def find_differences(fingerprints: dict[str, int]) -> list[str]:
        own = None if snapshot.contents is None else fingerprints
        return context.channel.all_reduce(Call("save(), comparing the ranks' values"), own, _differing_paths)

    fingerprints = _fingerprints(context, snapshot.leaves)
    if not find_differences({"obj": _hash(sorted(fingerprints.items()))}):  # Usually one number is enough.
        return None
    paths = find_differences(fingerprints)
    more = f" and {len(paths) - _MAX_PATHS_SHOWN} more" if len(paths) > _MAX_PATHS_SHOWN else ""
    return (
        f"The ranks differ in {', '.join(paths[:_MAX_PATHS_SHOWN])}{more}, and a checkpoint holds only rank 0's value. "
        "If each rank needs its own back, put it in devshim.per_rank({...}). If it is a metric, pass it through "
        "devshim.reduce() first. If it is a time, pass it through devshim.broadcast()."
    )


def _differing_paths(by_rank: list[dict[str, int] | None]) -> list[str]:
    tables = [table for table in by_rank if table is not None]
    paths = dict.fromkeys(path for table in tables for path in table)
    return [path for path in paths if len({table.get(path) for table in tables}) > 1]


def _fingerprints(context: RankContext, leaves: list[tuple[str, Any]]) -> dict[str, int]:
    tensors = {path: _dense_values(value) for path, value in leaves if torch.is_tensor(value) and not value.is_meta}
    sums = checksums(context, list(tensors.values()))
    first_values = context.backend.download([each.flatten()[:_NUM_FIRST_VALUES].clone() for each in tensors.values()])
    summaries = dict(zip(tensors, zip(sums, checksums(context, first_values))))
    return {path: _hash((_describe(value), summaries.get(path))) for path, value in leaves}


def _dense_values(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor.values() if tensor.is_nested or tensor.layout is not torch.strided else tensor


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, None if value.is_nested else value.shape
    if isinstance(value, list | tuple):
        return zlib.crc32(marshal.dumps(list(value), 2))  # Later versions mark the objects that appear twice.
    return value.type if isinstance(value, torch.device) else value  # Each rank has a device of its own.


def _hash(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())
