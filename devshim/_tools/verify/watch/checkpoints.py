"""Records `save` and `load`, and copies the run's files at the points that a later run restarts from."""

import os

from ...._runtime.hooks import TOOL_HOOKS
from ...._utils.frames import user_line
from ..events import FilesCopied, Load, Save, SavedFile
from ..sandbox import Sandbox
from .journal import Journal

_CHECKSUM_BYTES = 8  # A checkpoint ends with its checksum.


class CheckpointWatcher:
    def __init__(self, journal: Journal, sandbox: Sandbox) -> None:
        self._journal = journal
        self._plan = journal.plan
        self._sandbox = sandbox
        self._saved: dict[str, SavedFile] = {}  # By the user's path.
        self._points_ahead = dict(enumerate(journal.plan.save_points))
        self._points_to_copy: list[int] = []
        self.has_loaded = False

    def install(self) -> None:
        TOOL_HOOKS.redirect_save = self._redirect
        TOOL_HOOKS.redirect_load = self._before_load
        TOOL_HOOKS.is_save_due = self._is_save_due
        TOOL_HOOKS.after_save = self._after_save

    def _redirect(self, path: str) -> str:
        return self._sandbox.stand_in_for(path) or path

    def _before_load(self, path: str) -> str:
        users_path = self._sandbox.users_path(path)
        file = self._redirect(path)
        checksum = _read_checksum(file)
        is_input = users_path in self._plan.input_paths
        self.has_loaded |= checksum is not None and not is_input
        self._journal.write(Load(self._journal.num_updates, users_path, checksum))
        return path if is_input and checksum is None else file

    def _points_reached(self) -> list[int]:
        line = user_line()
        points = self._points_ahead.items()
        return [
            index for index, point in points if point.line == line and point.num_updates <= self._journal.num_updates
        ]

    def _is_save_due(self, path: str) -> bool:
        self._journal.write(Save(self._journal.num_updates, user_line(), self._sandbox.users_path(path), is_timed=True))
        return bool(self._points_reached())

    def _after_save(self, path: str) -> None:
        users_path = self._sandbox.users_path(path)
        self._saved[users_path] = SavedFile(
            user_line(), _read_checksum(self._redirect(path)), self._journal.num_updates
        )
        self._journal.write(Save(self._journal.num_updates, user_line(), users_path, is_timed=False))
        for index in self._points_reached():
            del self._points_ahead[index]
            self._points_to_copy.append(index)

    def copy_if_due(self) -> bool:
        """Copy the files once the loop goes on, since a state may be in several. Say whether it did."""
        points, self._points_to_copy = self._points_to_copy, []
        for index in points if self._journal.context.rank == 0 else ():
            copy = self._plan.folder / f"files-{index}"
            self._sandbox.copy_changes(copy)
            self._journal.write(FilesCopied(index, copy, list(self._saved.values())))
        return bool(points)


def _read_checksum(path: str) -> bytes | None:
    """Return what tells a checkpoint from any other, even after the program has renamed it. None if there is none."""
    try:
        with open(path, "rb") as file:
            file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
            return file.read()
    except OSError:
        return None
