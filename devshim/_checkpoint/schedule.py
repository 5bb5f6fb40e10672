"""Decides when a `save(every=)` is due. Only rank 0 keeps the clocks, and each `every` has its own.

Each path has a clock. A new path takes over the time of the closest earlier name, so a name that changes on every call
is still written. New paths that come side by side in one training step all start from the same time, so that writing
the first doesn't hold up the others.
"""

import re
import time
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from .._runtime.hooks import TOOL_HOOKS
from .._runtime.training_calls import TRAINING

_NUMBER = re.compile(r"\d+")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_ANY_NAME = ("any name",)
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


class Clocks:
    """The clocks of one `every`."""

    def __init__(self) -> None:
        self._clocks: dict[Hashable, Clock] = {}  # By path or pattern, with the least recently set one first.
        self._is_path_new = False  # In the latest call.
        self._step = TRAINING.steps
        self._first_clock_in_step = Clock(time.monotonic())
        self._num_new_in_step = self._num_new_in_last_step = 0

    def look_up(self, path: str) -> Clock:
        self._is_path_new = path not in self._clocks
        if self._is_path_new:
            patterns = self._patterns_of(path)
            closest = next((self._clocks[key] for key in patterns if key in self._clocks), Clock(time.monotonic()))
            for pattern in patterns:
                self._store(pattern, self._clocks.get(pattern, closest))
            self._store(path, self._shared_in_step(closest))
        return self._clocks[path]

    def _shared_in_step(self, clock: Clock) -> Clock:
        if self._step != TRAINING.steps:
            self._step = TRAINING.steps
            self._num_new_in_last_step, self._num_new_in_step = self._num_new_in_step, 0
            self._first_clock_in_step = clock
        self._num_new_in_step += 1
        # Any more than the last step had are from a loop that doesn't train, and follow each other.
        return self._first_clock_in_step if self._num_new_in_step <= self._num_new_in_last_step else clock

    def restart(self, path: str) -> None:
        """Note a write of the path that was looked up last."""
        for key in (path, *self._patterns_of(path)):
            self._store(key, Clock(time.monotonic()))

    def postpone(self, path: str) -> None:
        postponed = self._clocks[path]._replace(was_postponed=True)
        for key in (path, *self._patterns_of(path)):
            self._store(key, postponed)

    def restart_if_known(self, path: str) -> None:
        """Note a write with no `every`, which says nothing about other names."""
        if path in self._clocks:
            self._store(path, Clock(time.monotonic()))

    def _patterns_of(self, path: str) -> list[Hashable]:
        """Return what `path` has in common with the names that it may follow, with the closest match first."""
        patterns: list[Hashable] = [("last number", _LAST_NUMBER.sub("0", path)), ("numbers", _NUMBER.sub("0", path))]
        return [*patterns, _ANY_NAME] if self._is_path_new else patterns

    def _store(self, key: Hashable, clock: Clock) -> None:
        self._clocks.pop(key, None)
        self._clocks[key] = clock
        if len(self._clocks) > _MAX_CLOCKS:
            del self._clocks[next(iter(self._clocks))]


class SaveSchedule:
    def __init__(self) -> None:
        self.by_interval: defaultdict[float, Clocks] = defaultdict(Clocks)

    def note_write(self, path: str, interval: float | None) -> None:
        if interval is not None:
            self.by_interval[interval].restart(path)
            return
        for clocks in self.by_interval.values():
            clocks.restart_if_known(path)
