"""Builds a mirror of some folders: their small files are copies, and all else is a link to the real thing."""

import collections
import contextlib
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

_MAX_FILE_BYTES = 16 << 20
# Past these limits, a folder is taken for a dataset, and linked whole.
_MAX_ENTRIES_IN_A_FOLDER = 1000
_MAX_ENTRIES = 5000
_MAX_BYTES = 128 << 20


def inside(root: Path, real: Path) -> Path:
    """Return the place of an absolute path in a tree that stands for the whole file system."""
    return root / real.relative_to(real.anchor)


def copy_if_small(real: Path, target: Path, max_bytes: int = _MAX_FILE_BYTES) -> bool:
    with contextlib.suppress(OSError):
        if real.is_file() and real.stat().st_size <= max_bytes:
            shutil.copy2(real, target)
            return True
    return False


def build(root: Path, folders: Sequence[Path], scratch: Path) -> None:
    """Mirror `folders` under `root`. Their ancestors hold links, so that a path such as `../data` works."""
    ancestors = {parent for folder in folders for parent in folder.parents}
    made = {*folders, *ancestors}
    for folder in made:
        inside(root, folder).mkdir(parents=True, exist_ok=True)
    for folder in folders:
        _copy_small_files(root, folder, left_out={*made, scratch})
    for folder in made:
        with contextlib.suppress(OSError):
            for entry in folder.iterdir():
                with contextlib.suppress(FileExistsError):
                    inside(root, entry).symlink_to(entry)


def _copy_small_files(root: Path, top: Path, left_out: set[Path]) -> None:
    """The limits go to the files nearest the top, where a program's results usually are."""
    num_entries = num_bytes = 0
    queue = collections.deque(_list(top) or ())
    while queue:
        real = queue.popleft()
        target = inside(root, real)
        if real in left_out:
            continue
        if real.is_symlink():
            target.symlink_to(real.readlink())
        elif real.is_dir() and num_entries < _MAX_ENTRIES and (entries := _list(real)) is not None:
            target.mkdir()
            num_entries += len(entries)
            queue.extend(entries)
        elif copy_if_small(real, target, min(_MAX_FILE_BYTES, _MAX_BYTES - num_bytes)):
            num_bytes += target.stat().st_size
        else:
            target.unlink(missing_ok=True)  # A copy may have failed halfway.
            target.symlink_to(real)


def _list(folder: Path) -> list[Path] | None:
    """Return None if the folder is too large, or can't be read."""
    try:
        entries = list(itertools.islice(folder.iterdir(), _MAX_ENTRIES_IN_A_FOLDER + 1))
    except OSError:
        return None
    return sorted(entries) if len(entries) <= _MAX_ENTRIES_IN_A_FOLDER else None
