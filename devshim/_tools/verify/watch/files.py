"""Sends checkpoints to the run's own folder, and copies them at the points that a later run restarts from."""

import os
import shutil
from pathlib import Path

import fsspec

from ...._runtime.hooks import TOOL_HOOKS
from ...._utils.frames import user_line
from ..events import CheckpointsCopied, Load, NewName, Save
from .journal import Journal
from .stand_ins import StandIns, path_key


class CheckpointWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._plan = journal.plan
        self._stand_ins = StandIns(journal.plan.folder / "checkpoints", self._note_new_name)
        self._updates_at_save: dict[str, int] = {}
        self._points_ahead = dict(enumerate(journal.plan.save_points))
        self._points_to_copy: list[int] = []
        self.has_loaded = False

    def install(self) -> None:
        TOOL_HOOKS.redirect_path = lambda path: self._stand_ins.redirect(path_key(path))
        TOOL_HOOKS.is_save_due = self._is_save_due
        TOOL_HOOKS.after_save = self._after_save
        TOOL_HOOKS.before_load = self._before_load
        for key in self._plan.checkpoint_paths - self._plan.input_paths:
            self._stand_ins.add_checkpoint(key)
        self._stand_ins.install()

    def _note_new_name(self, old_key: str, new_key: str) -> None:
        self._updates_at_save[new_key] = self._updates_at_save.get(old_key, 0)
        self._journal.write(NewName(new_key))

    def _before_load(self, path: str) -> None:
        key = path_key(path)
        stand_in = self._stand_ins.redirect(key)
        with self._stand_ins.turned_off():
            if key in self._plan.input_paths and not os.path.exists(stand_in):
                _copy_user_file(path, stand_in)
            # An object store is only asked if the program can't do without the file.
            user_has_file = "://" in path or os.path.exists(path)
        was_found = os.path.exists(stand_in)
        self.has_loaded |= was_found and key not in self._plan.input_paths
        self._journal.write(Load(self._journal.step, user_line(), key, was_found, user_has_file))

    def _points_reached(self) -> list[int]:
        line = user_line()
        points = self._points_ahead.items()
        return [index for index, point in points if point.line == line and point.step <= self._journal.step]

    def _is_save_due(self, path: str) -> bool:
        self._journal.write(Save(self._journal.step, user_line(), path_key(path), is_timed=True))
        return bool(self._points_reached())

    def _after_save(self, path: str) -> None:
        key = path_key(path)
        self._stand_ins.add_checkpoint(key)
        if "://" not in path:  # `save` would have made this folder, and the program may count on that.
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        self._updates_at_save[key] = self._journal.num_updates
        self._journal.write(Save(self._journal.step, user_line(), key, is_timed=False))
        for index in self._points_reached():
            del self._points_ahead[index]
            self._points_to_copy.append(index)

    def copy_if_due(self) -> bool:
        """Copy the checkpoints once the loop goes on, since a state may be in several files. Say whether it did."""
        points, self._points_to_copy = self._points_to_copy, []
        for index in points if self._journal.context.rank == 0 else ():
            copy = self._plan.folder / f"checkpoints-{index}"
            shutil.copytree(self._stand_ins.folder, copy, ignore_dangling_symlinks=True)
            self._journal.write(CheckpointsCopied(index, Path(copy), dict(self._updates_at_save)))
        return bool(points)


def _copy_user_file(path: str, stand_in: str) -> None:
    partial = f"{stand_in}.{os.getpid()}"  # Every rank does this at once.
    file_system, name = fsspec.core.url_to_fs(path)
    file_system.get_file(name, partial)
    os.replace(partial, stand_in)
