"""Puts a checkpoint's contents into live objects: all of it on all ranks, or nothing.

The live nest and the saved one are first walked together. That checks what can be checked and changes nothing, and
results in a list of changes (`changes.py`).
"""

import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import nn

from .._ops import averages, seed
from .._runtime.loaders import SavedLoader
from .._utils import pytree
from .._utils.arrays import get_numpy, is_array
from .._utils.errors import CheckpointError
from .._utils.frames import warn
from .._utils.text import counted
from .._utils.versions import check_state_header
from .changes import Changes, RiskyLoad, Undo
from .fit import DoesNotFit, check_keys, describe
from .nests import PER_RANK_KIND, PER_RANK_VERSION, PerRank, holds_live_object
from .plain import (
    PLAIN_COLLECTIONS,
    as_kind_of,
    entries_as_kind_of,
    fields_of,
    is_mutable_record,
    items_as_kind_of,
    plain_key,
    with_fields,
)
from .reading import OpenedFile
from .restore_module import plan_module
from .restore_optimizer import plan_optimizer
from .shared_targets import are_equal
from .state_dicts import is_stateful, kind_of_state, stored_state

# Gives the value that takes the place of a live one, in the last stage. It is None where that was restored in place.
_Replacement = Callable[[], Any] | None
# A backup of these would need every rank and the device. Nothing that may fail comes after them, so they need none.
_LOADED_LAST: dict[type, tuple[str, int]] = {
    seed.Generators: ("generators", seed.STATE_VERSION),
    averages.Averages: ("averages", averages.STATE_VERSION),
}


def restore(into: Any, file: OpenedFile, file_path: str) -> Any:
    """Restore `into`, and return what `load` returns. All ranks must call this, even those whose `into` is None."""
    changes = Changes(file)
    result = [into]

    def plan() -> None:
        planner = _Planner(changes)
        if replacement := planner.plan(into, file.contents, "into", is_root=True):
            changes.safe_changes.append(lambda: operator.setitem(result, 0, replacement()))
        changes.targets.check()
        planner.refuse_positions_saved_twice()

    changes.plan_and_make(plan, file_path)
    return result[0]


class _Planner:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._loader_streams: list[tuple[list[Any], str]] = []  # What each loader would skip in, and its path.
        # The user's own stateful objects, each with its saved state and its path.
        self._other_states: list[tuple[Any, Any, str]] = []
        self._fetch_all = changes.file.fetch_all

    def plan(self, live: Any, saved: Any, path: str, is_root: bool = False) -> _Replacement:
        """Plan to restore `live`: in place if something else may refer to it, and otherwise by replacing it."""
        if isinstance(live, PerRank):
            self._plan_own_part(live.state, saved, path)
            return None
        if kind_of_state(saved) == PER_RANK_KIND and not (is_root and live is None):
            raise DoesNotFit(
                f"the file has a value for each rank at {path}", hint="Put it in devshim.per_rank() here too"
            )
        if isinstance(live, torch.Tensor):
            self._plan_tensor(live, saved, path)
            return None
        if is_stateful(live):
            self._plan_stateful(live, saved, path)
            return None
        if is_array(live) and _can_fill(live, saved):
            self._plan_tensor(torch.from_numpy(live), saved, path)
            return None
        if isinstance(saved, Mapping) and (isinstance(live, Mapping) or fields_of(live) is not None):
            return self._plan_entries(live, saved, path, is_root)
        if isinstance(live, MutableSequence | tuple | set) and type(saved) in PLAIN_COLLECTIONS:
            return self._plan_items(live, saved, path, is_root)
        if holds_live_object(live) or (is_root and live is not None):
            raise DoesNotFit(f"{path} is {describe(live)}, and the file has {describe(saved)}")
        return lambda: as_kind_of(live, self._fetch_all(saved))

    def _plan_tensor(self, live: torch.Tensor, saved: Any, path: str) -> None:
        self._changes.check_tensor(live, saved, path)
        if live.is_meta:
            raise DoesNotFit(f"{path} is on the meta device, outside any module", hint="Pass the module itself")
        self._changes.fill_later(live, saved)

    def _plan_own_part(self, live: Any, saved: Any, path: str) -> None:
        context = self._changes.context
        if kind_of_state(saved) != PER_RANK_KIND:
            hint = "To give every rank that value, load it once without per_rank()"
            raise DoesNotFit(f"{path} is per_rank, and the file has one value for all ranks", hint)
        _check_header(saved, PER_RANK_KIND, PER_RANK_VERSION, path)
        if len(saved["ranks"]) == context.world_size:
            self.plan(live, saved["ranks"][context.rank], path, is_root=True)
        elif context.rank == 0:
            warn(
                f"{path} is per_rank, and was saved by {counted(len(saved['ranks']), 'rank')}, but this run has "
                f"{context.world_size}. It was left as it is. To restore it, resume on the same number of ranks."
            )

    def _plan_entries(self, live: Any, saved: Mapping[Any, Any], path: str, is_root: bool) -> _Replacement:
        """Plan for a mapping, or for the fields of a record."""
        fields = None if isinstance(live, Mapping) else fields_of(live)
        entries = dict(live) if fields is None else fields
        is_mutable = isinstance(live, MutableMapping) or is_mutable_record(live)
        # The run fills an empty dict, a Counter or a defaultdict as it goes, so these get all that was saved.
        is_table = fields is None and type(live) is not dict and not is_root and not holds_live_object(live)
        if is_mutable and (is_table or not entries):
            if fields is None or hasattr(live, "__dict__"):
                self._plan_refill(live if fields is None else vars(live), saved, path)
            return None

        check_keys(map(plain_key, entries), saved, path)
        replacements = {}
        for key, value in entries.items():
            child_path = pytree.child_path(path, key if fields is None else pytree.AttributeKey(key))
            if replacement := self.plan(value, saved[plain_key(key)], child_path):
                replacements[key] = replacement
        if is_mutable:
            self._plan_assignments(live, replacements, operator.setitem if fields is None else setattr, saved, path)
            return None
        rebuild = with_fields if fields is not None else lambda old, new: type(old)({**old, **new})
        return (lambda: rebuild(live, {key: get() for key, get in replacements.items()})) if replacements else None

    def _plan_items(self, live: Any, saved: Any, path: str, is_root: bool) -> _Replacement:
        """Plan for a list, a tuple, a deque or a set."""
        # A list such as `[args, counts]`, passed as `into` itself, only carries objects that the program refers to.
        is_carrier = is_root and len(live) == len(saved) and any(is_array(x) or is_mutable_record(x) for x in live)
        if not (holds_live_object(live) or pytree.is_namedtuple(live) or is_carrier):
            # A collection of plain values, such as a history of losses, may have any length.
            if isinstance(live, deque) and live.maxlen is not None and len(saved) > live.maxlen:
                raise DoesNotFit(f"{path} holds at most {live.maxlen} items, and the file has {describe(saved)}")
            if isinstance(live, tuple | bytearray) or isinstance(live, set) != isinstance(saved, set):
                return lambda: as_kind_of(live, self._fetch_all(saved))
            self._plan_refill(live, saved, path)
            return None
        if isinstance(saved, set) or len(live) != len(saved):
            raise DoesNotFit(f"{path} is {describe(live)}, and the file has {describe(saved)}")
        planned = [self.plan(item, saved[index], pytree.child_path(path, index)) for index, item in enumerate(live)]
        replacements = {index: replacement for index, replacement in enumerate(planned) if replacement}
        if not isinstance(live, tuple):
            self._plan_assignments(live, replacements, operator.setitem, saved, path)
            return None
        make = getattr(type(live), "_make", tuple)
        return (lambda: make(get() if get else item for item, get in zip(live, planned))) if replacements else None

    def _plan_assignments(
        self,
        live: Any,
        replacements: Mapping[Any, Callable[[], Any]],
        assign: Callable[..., None],
        saved: Any,
        path: str,
    ) -> None:
        def assign_all() -> None:
            for key, replacement in replacements.items():
                assign(live, key, replacement())

        self._changes.targets.add_object(live, saved, path)
        self._changes.safe_changes.append(assign_all)

    def _plan_refill(self, live: Any, saved: Any, path: str) -> None:
        def refill() -> None:
            convert = entries_as_kind_of if isinstance(live, Mapping) else items_as_kind_of
            contents = convert(live, self._fetch_all(saved))
            live.clear()
            if isinstance(live, MutableSequence):
                live.extend(contents)
            else:
                live.update(contents)

        self._changes.targets.add_object(live, saved, path)
        self._changes.safe_changes.append(refill)

    def _plan_stateful(self, live: Any, saved: Any, path: str) -> None:
        changes = self._changes
        if not hasattr(live, "load_state_dict"):
            raise TypeError(f"{path} is a {type(live).__name__}, with no load_state_dict(). Add one, or leave it out.")
        changes.targets.add_object(live, saved, path)
        if isinstance(live, nn.Module):
            plan_module(changes, live, saved, path)
        elif isinstance(live, torch.optim.Optimizer):
            plan_optimizer(changes, live, saved, path)
        elif type(live) in _LOADED_LAST:
            _check_header(saved, *_LOADED_LAST[type(live)], path)
            changes.last_loads.append(RiskyLoad(path, lambda: saved, lambda: lambda: None, live.load_state_dict))
        elif isinstance(live, SavedLoader):
            self._plan_loader(live, saved, path)
        elif isinstance(live, torch.amp.GradScaler) and saved == {}:  # It was disabled on the backend that saved it.
            return
        else:
            if isinstance(live, torch.optim.lr_scheduler.LRScheduler):  # It would accept any dict.
                check_keys([key for key in stored_state(live) if not key.startswith("_")], saved, path)
            self._other_states.append((live, saved, path))
            changes.risky_loads.append(self._load_with_backup(live, saved, path))

    def _plan_loader(self, live: Any, saved: Any, path: str) -> None:
        try:
            self._loader_streams.append((live._streams_to_skip(saved), path))  # noqa: SLF001
        except (CheckpointError, KeyError, TypeError, ValueError) as error:
            raise DoesNotFit(f"{path} refused its state: {error}") from None
        self._changes.last_loads.insert(0, RiskyLoad(path, lambda: saved, live._back_up, live.load_state_dict))  # noqa: SLF001

    def refuse_positions_saved_twice(self) -> None:
        """A loader skips what its pass has read. If its stream has gone there by itself, as much again is lost."""
        for streams, loader_path in self._loader_streams:
            stream_ids = set(map(id, streams))
            for live, saved, path in self._other_states:
                if id(live) in stream_ids and not are_equal(live.state_dict(), saved):
                    raise DoesNotFit(
                        f"{path} and its loader {loader_path} would each skip what was read before the save",
                        hint="Keep just one of the two in into, since either restores the position",
                    )

    def _load_with_backup(self, live: Any, saved: Any, path: str) -> RiskyLoad:
        def back_up() -> Undo:
            return functools.partial(live.load_state_dict, copy.deepcopy(live.state_dict()))

        def load(state: Any) -> None:
            # Its present state shows which values it expects as arrays, paths and so on.
            live.load_state_dict(as_kind_of(live.state_dict(), state))

        return RiskyLoad(path, lambda: self._fetch_all(saved), back_up, load)


def _can_fill(array: Any, saved: Any) -> bool:
    """Whether a NumPy array can take the saved values in place, and hold them exactly."""
    if not isinstance(saved, torch.Tensor) or array.shape != saved.shape:
        return False
    is_shareable = array.flags.writeable and array.dtype.isnative and all(stride > 0 for stride in array.strides)
    if not is_shareable or array.dtype.kind not in "biufc":
        return False
    saved_dtype = as_kind_of(array, torch.empty(0, dtype=saved.dtype, device="cpu")).dtype
    return bool(get_numpy().can_cast(saved_dtype, array.dtype))


def _check_header(saved: Any, kind: str, newest_version: int, path: str) -> None:
    try:
        check_state_header(saved, kind, newest_version)
    except CheckpointError as error:
        raise DoesNotFit(f"{path} refused its state: {error}") from None
