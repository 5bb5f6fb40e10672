"""Decides when a `save(every=)` is due. Only rank 0 keeps the clocks.

Each path has a clock for each `every`. A new path takes over the time of the names that it seems to follow, with the
same `every`, so a name that changes on every call is still written. Two paths that are used side by side keep their own
clocks, so neither starves the other.
"""

import re
import time
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from .._runtime.hooks import TOOL_HOOKS
from .._utils.frames import user_line
from .state_dicts import is_stateful

_NUMBER = re.compile(r"\d+")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
# A name that changes on every call would otherwise use up memory without end.
_MAX_CLOCKS = 4096


class Clock(NamedTuple):
    started_at: float
    # A write was due in a pass's last batch. It waits for one call only, since a pass may have just one batch.
    was_postponed: bool = False

    def is_due(self, path: str, interval: float) -> bool:
        if self.was_postponed:
            return True
        if TOOL_HOOKS.is_save_due:
            return TOOL_HOOKS.is_save_due(path)
        return time.monotonic() - self.started_at >= interval


class SaveSchedule:
    def __init__(self) -> None:
        # By `every` and by path or series, with the least recently set one first.
        self._clocks: dict[tuple[float | None, Hashable], Clock] = {}

    def clock_for(self, path: str, obj: object, interval: float | None) -> Clock:
        if (interval, path) in self._clocks:
            return self._clocks[interval, path]
        keys = _keys_of(path, obj, interval)
        clock = next((self._clocks[key] for key in keys if key in self._clocks), Clock(time.monotonic()))
        for key in keys:
            self._set(key, self._clocks.get(key, clock))
        return clock

    def restart(self, path: str, obj: object, interval: float | None) -> None:
        """A write with no `every` restarts the clocks of its own path, and no series'."""
        keys = [key for key in self._clocks if key[1] == path] if interval is None else _keys_of(path, obj, interval)
        for key in keys:
            self._set(key, Clock(time.monotonic()))

    def postpone(self, path: str, obj: object, interval: float | None) -> None:
        clock = self.clock_for(path, obj, interval)._replace(was_postponed=True)
        for key in _keys_of(path, obj, interval):
            self._set(key, clock)

    def _set(self, key: tuple[float | None, Hashable], clock: Clock) -> None:
        self._clocks.pop(key, None)
        self._clocks[key] = clock
        if len(self._clocks) > _MAX_CLOCKS:
            del self._clocks[next(iter(self._clocks))]


def _keys_of(path: str, obj: object, interval: float | None) -> list[tuple[float | None, Hashable]]:
    """Return keys for `path` and for the series of names that it may belong to, from the surest to the loosest."""
    pattern = _NUMBER.sub("0", path)
    line = user_line()
    # One line may save several models in a loop, to names that differ only in their numbers.
    owners = tuple(id(value) for value in (obj.values() if isinstance(obj, Mapping) else [obj]) if is_stateful(value))
    series = [
        ("last number", _LAST_NUMBER.sub("0", path), owners),
        ("all", pattern, line, owners),
        ("pattern", pattern),
        ("objects", line, owners),
        ("line", line),
    ]
    return [(interval, key) for key in (path, *series)]
