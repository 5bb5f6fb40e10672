"""Keeps each of the program's checkpoints in the run's own folder, while the program finds it under its usual name.

A program may ask whether its checkpoint exists, look for the newest in a folder, open it with `torch.load`, or copy,
rename or remove it. None of that may reach the files from the user's real runs.
"""

import builtins
import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ...._utils.rng import derive_seed
from .patching import Patch, install_patches

_ONE_PATH_FUNCTIONS = ((os, "stat"), (os, "lstat"), (os, "remove"), (os, "unlink"), (io, "open"))
_TWO_PATH_FUNCTIONS = (
    *((os, name) for name in ("rename", "replace", "link", "symlink")),
    *((shutil, name) for name in ("copyfile", "copy", "copy2")),
)


def path_key(path: Any) -> str:
    """Return a name for the file that is the same in every run, even if the program makes a new temporary folder."""
    name = os.fsdecode(path)
    return name if "://" in name else _temporary_folder_pattern().sub(r"\1*", os.path.abspath(name))


@functools.cache
def _temporary_folder_pattern() -> re.Pattern[str]:
    return re.compile(rf"^({re.escape(tempfile.gettempdir())}/tmp)[a-z0-9_]{{8}}(?=/|$)")


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


class StandIns:
    """`on_new_name` is called with the old key and the new one when the program copies, links or renames a file."""

    def __init__(self, folder: Path, on_new_name: Callable[[str, str], None]) -> None:
        self.folder = folder
        self._on_new_name = on_new_name
        self._keys: set[str] = set()
        self._checkpoint_names: dict[str, set[str]] = {}  # By their folder's key.
        self._is_off = False

    def install(self) -> None:
        _temporary_folder_pattern()  # Finding the folder opens files, so this must come first.
        install_patches(
            [
                *(Patch(module, name, self._call_with_one_path) for module, name in _ONE_PATH_FUNCTIONS),
                *(Patch(module, name, self._call_with_two_paths) for module, name in _TWO_PATH_FUNCTIONS),
                Patch(os, "listdir", self._list_names),
                Patch(os, "scandir", self._list_entries),
            ]
        )
        builtins.open = io.open

    def redirect(self, key: str) -> str:
        """Return the file that stands in for this one from now on."""
        self._keys.add(key)
        return str(self.folder / f"{derive_seed(key):x}-{os.path.basename(key)[-100:]}")

    def add_checkpoint(self, key: str) -> None:
        """Also keep the user's files out of listings if their names differ from this one only in numbers."""
        self._keys.add(key)
        self._checkpoint_names.setdefault(os.path.dirname(key), set()).add(os.path.basename(key))

    @contextlib.contextmanager
    def turned_off(self) -> Iterator[None]:
        self._is_off = True
        try:
            yield
        finally:
            self._is_off = False

    def _key_of(self, path: object) -> str | None:
        is_path = isinstance(path, str | os.PathLike)
        return path_key(path) if is_path and self._keys and not self._is_off else None

    def _call_with_one_path(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        key = self._key_of(args[0]) if args and kwargs.get("dir_fd") is None else None
        if key is None or key not in self._keys:
            return func(*args, **kwargs)
        return func(self.redirect(key), *args[1:], **kwargs)

    def _call_with_two_paths(self, func: Callable[..., Any], /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        is_relative_to_link = func.__name__ == "symlink"
        key = self._key_of(Path(os.fsdecode(dst)).parent / os.fsdecode(src) if is_relative_to_link else src)
        if key is None or key not in self._keys:
            return func(src, dst, *args, **kwargs)
        new_path = os.path.join(dst, os.path.basename(src)) if os.path.isdir(dst) else dst
        new_key = path_key(new_path)
        self.add_checkpoint(new_key)
        result = func(self.redirect(key), self.redirect(new_key), *args, **kwargs)
        self._on_new_name(key, new_key)
        return result and new_path

    def _list_names(self, listdir: Callable[..., Any], /, path: Any = ".") -> Any:
        if self._key_of(path) not in self._checkpoint_names:
            return listdir(path)
        return [entry.name for entry in os.scandir(path)]

    def _list_entries(self, scandir: Callable[..., Any], /, path: Any = ".") -> Any:
        folder_key = self._key_of(path)
        if folder_key is None or folder_key not in self._checkpoint_names:
            return scandir(path)
        names = self._checkpoint_names[folder_key]
        hidden = {_without_numbers(name) for name in names}
        own = [_Entry(path, name) for name in sorted(names) if os.path.exists(os.path.join(path, name))]
        with scandir(path) as entries:
            return _Listing([*(entry for entry in entries if _without_numbers(entry.name) not in hidden), *own])


class _Entry:
    """An `os.DirEntry` for a stand-in."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return True

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return False

    is_symlink = is_junction = is_dir


class _Listing(contextlib.AbstractContextManager["_Listing"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
