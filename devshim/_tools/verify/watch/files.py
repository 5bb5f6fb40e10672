"""Sends checkpoints to the run's own folder, and copies them at the points that a later run restarts from."""

import builtins
import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec

from ...._runtime.hooks import TOOL_HOOKS
from ...._utils.frames import user_line
from ...._utils.rng import derive_seed
from ..events import CheckpointsCopied, Load, Save
from .journal import Journal


def path_key(path: str) -> str:
    """Return a name for the file that is the same in every run, even if the program makes a new temporary folder."""
    if "://" in path:
        return path
    return _temporary_folder_pattern().sub(r"\1*", os.path.abspath(path))


@functools.cache
def _temporary_folder_pattern() -> re.Pattern[str]:
    return re.compile(rf"^({re.escape(tempfile.gettempdir())}/tmp)[a-z0-9_]{{8}}(?=/)")


class CheckpointWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._plan = journal.plan
        self._folder = journal.plan.folder / "checkpoints"
        self._known_keys = set(journal.plan.checkpoint_paths)
        self._updates_at_save: dict[str, int] = {}
        self._points_ahead = dict(enumerate(journal.plan.save_points))
        self._points_to_copy: list[int] = []
        self._is_looking_at_user_file = False
        self.has_loaded = False

    def install(self) -> None:
        TOOL_HOOKS.redirect_path = self._redirect
        TOOL_HOOKS.is_save_due = self._is_save_due
        TOOL_HOOKS.after_save = self._after_save
        TOOL_HOOKS.before_load = self._before_load
        _temporary_folder_pattern()  # Finding the folder opens files, so this must come first.
        # A program may ask whether its checkpoint exists, open it with torch.load, or rename or remove it.
        for owner, name in ((os, "stat"), (os, "lstat"), (os, "remove"), (os, "unlink"), (io, "open")):
            setattr(owner, name, self._with_redirected_path(getattr(owner, name)))
        builtins.open = io.open
        for name in ("rename", "replace"):
            setattr(os, name, self._with_redirected_rename(getattr(os, name)))

    def _stand_in(self, key: str) -> str:
        return str(self._folder / f"{derive_seed(key):x}-{os.path.basename(key)[-100:]}")

    def _known_key(self, path: object) -> str | None:
        if not self._known_keys or self._is_looking_at_user_file or not isinstance(path, str | os.PathLike):
            return None
        key = path_key(os.fsdecode(path))
        return key if key in self._known_keys else None

    def _with_redirected_path(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            key = self._known_key(args[0]) if args and kwargs.get("dir_fd") is None else None
            return func(*args, **kwargs) if key is None else func(self._stand_in(key), *args[1:], **kwargs)

        return staticmethod(redirected)  # As with a built-in, a class that holds it doesn't make it a method.

    def _with_redirected_rename(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def redirected(src: Any, dst: Any, **kwargs: Any) -> Any:
            if (old_key := self._known_key(src)) is None:
                return func(src, dst, **kwargs)
            new_key = path_key(os.fsdecode(dst))
            self._known_keys.add(new_key)
            self._updates_at_save[new_key] = self._updates_at_save.get(old_key, 0)
            return func(self._stand_in(old_key), self._stand_in(new_key))

        return staticmethod(redirected)

    def _redirect(self, path: str) -> str:
        key = path_key(path)
        self._known_keys.add(key)
        return self._stand_in(key)

    def _before_load(self, path: str) -> None:
        key = path_key(path)
        stand_in = self._stand_in(key)
        if key in self._plan.input_paths and not os.path.exists(stand_in):
            self._copy_user_file(path, stand_in)
        was_found = os.path.exists(stand_in)
        self.has_loaded |= was_found and key not in self._plan.input_paths
        self._journal.write(Load(self._journal.step, user_line(), key, was_found, self._user_has_file(path)))

    def _user_has_file(self, path: str) -> bool:
        self._is_looking_at_user_file = True
        try:
            return "://" in path or os.path.exists(path)  # A store is only asked if the program can't do without.
        finally:
            self._is_looking_at_user_file = False

    def _copy_user_file(self, path: str, stand_in: str) -> None:
        self._is_looking_at_user_file = True
        partial = f"{stand_in}.{os.getpid()}"  # Every rank does this at once.
        try:
            file_system, name = fsspec.core.url_to_fs(path)
            file_system.get_file(name, partial)
        finally:
            self._is_looking_at_user_file = False
        os.replace(partial, stand_in)

    def _points_reached(self) -> list[int]:
        line = user_line()
        points = self._points_ahead.items()
        return [index for index, point in points if point.line == line and point.step <= self._journal.step]

    def _is_save_due(self, path: str) -> bool:
        self._journal.write(Save(self._journal.step, user_line(), path_key(path), is_timed=True))
        return bool(self._points_reached())

    def _after_save(self, path: str) -> None:
        key = path_key(path)
        self._known_keys.add(key)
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
            shutil.copytree(self._folder, copy)
            self._journal.write(CheckpointsCopied(index, Path(copy), dict(self._updates_at_save)))
        return bool(points)
