"""Carries values from the reference run to the same place in another run: random draws and batch statistics."""

import collections
import inspect
import os
import pickle
import traceback
from typing import Any, NamedTuple

from ...._utils import compat
from ...._utils.frames import is_user_file
from ..plan import Role
from .journal import Journal

_PROGRAM_FILE = os.path.join(os.path.dirname(__file__), "program.py")


class Place(NamedTuple):
    """Two names for one call. The first holds even if rank 0 alone makes more calls at the site, from elsewhere."""

    by_stack: tuple[Any, ...]
    by_site: tuple[Any, ...]


class Tape:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.is_recording = journal.plan.role is Role.REFERENCE
        self._counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._values: dict[tuple[Any, ...], Any] = {}
        self.sites_in_loop: set[str] = set()  # Those that the reference reached after training had begun.
        if not self.is_recording:
            self._values, self.sites_in_loop = pickle.loads((journal.plan.reference_folder / "tape").read_bytes())

    def next_place(self, site: str) -> Place:
        step = self._journal.step
        keys = [(site, step, _user_stack()), (site, step)]
        self._counts.update(keys)
        return Place(*((*key, self._counts[key]) for key in keys))

    def record(self, site: str, place: Place, value: Any) -> None:
        self._values.update(dict.fromkeys(place, value))
        if self._journal.has_begun_training:
            self.sites_in_loop.add(site)

    def play(self, place: Place) -> Any:
        """Return the reference's value, or None if it made no such call."""
        return self._values.get(place.by_stack, self._values.get(place.by_site))

    def close(self) -> None:
        if self.is_recording:
            with compat.disable_torch_function():
                (self._journal.plan.folder / "tape").write_bytes(pickle.dumps((self._values, self.sites_in_loop)))


def _user_stack() -> tuple[tuple[str, int], ...]:
    """Return the user's frames. Those around a `spawn` are left out, since only rank 0 has them."""
    frames = []
    for frame, line_number in traceback.walk_stack(inspect.currentframe()):
        filename = frame.f_code.co_filename
        if filename == _PROGRAM_FILE:
            break
        if is_user_file(filename):
            frames.append((filename, line_number))
    return tuple(frames)
