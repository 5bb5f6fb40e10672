"""Gives this process a copy-on-write view of the whole file system, through Linux's overlayfs.

The view is a new root, in a mount namespace that ends with the run. overlayfs doesn't reach across mount points, so a
folder that has one inside is made anew, and each of its entries is covered by itself. What can't be overlaid, such as a
single file, is mounted read-only.
"""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

from . import libc
from .mirror import copy_if_small, inside
from .read_only import SHARED_MEMORY

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_RDONLY = 0x1
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_LOCKED_FLAGS = 0xE  # nosuid, nodev and noexec, which a user namespace may not take away.

_ALL_USERS = ["0", "0", "4294967295"]  # The map of ids outside any user namespace.

_ROOT = Path("/")
_KERNEL_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))


def enter(changes: Path, scratch: Path, working_folder: Path, hidden: Collection[Path], in_memory: bool) -> None:
    """Raise an `OSError` if this system doesn't allow it.

    Args:
        changes: Gets what the process writes, under each file's whole path. Its siblings are used too.
        scratch: A folder that the process goes on sharing with all others. It holds `changes`.
        working_folder: It must be possible to overlay this one, and the one that holds `scratch`.
        hidden: Files that must not become mount points, so that they can be removed.
        in_memory: Keep the changes in a tmpfs. overlayfs can't keep them on NFS, or on another overlayfs.
    """
    is_privileged = _unshare()
    libc.call("mount", None, _ROOT, None, _MS_REC | _MS_PRIVATE, None)
    view = _View(changes, working_folder, {scratch, *hidden}, "redirect_dir=on" if is_privileged else "userxattr")
    if in_memory:
        libc.call("mount", "tmpfs", changes.parent, "tmpfs", 0, None)
    view.build()
    for folder in (scratch, changes):
        inside(view.root, folder).mkdir(parents=True, exist_ok=True)
        _bind(folder, inside(view.root, folder))
    os.chroot(view.root)


def _unshare() -> bool:
    """Enter a new mount namespace. Return whether this is the machine's own root, and not a container's."""
    with contextlib.suppress(PermissionError):
        libc.call("unshare", _CLONE_NEWNS)
        return Path("/proc/self/uid_map").read_text().split() == _ALL_USERS
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


class _View:
    def __init__(self, changes: Path, working_folder: Path, left_out: set[Path], option: str) -> None:
        self.root = changes.with_name("root")
        self._changes = changes
        self._work_folders = (changes.with_name(f"work-{number}") for number in itertools.count())
        self._working_folder = working_folder
        self._left_out = left_out
        self._option = option
        mount_points = _mount_points()
        self._around_mounts = {parent for point in mount_points for parent in point.parents} | {_ROOT}
        self._known_paths = {*mount_points, *self._around_mounts, working_folder, *working_folder.parents}

    def build(self) -> None:
        # In a user namespace, overlayfs can't copy up another user's folder on the way to one's own.
        for folder in (self._working_folder, Path.home(), Path(tempfile.gettempdir())):
            inside(self._changes, folder.resolve()).mkdir(parents=True, exist_ok=True)
        self.root.mkdir()
        _bind(self._changes, self.root)
        self._cover_entries(_ROOT)
        if SHARED_MEMORY.is_dir():  # Drivers need new files there to be in memory.
            libc.call("mount", "tmpfs", inside(self.root, SHARED_MEMORY), "tmpfs", 0, None)
            self._cover_entries(SHARED_MEMORY)

    def _is_needed(self, real: Path) -> bool:
        return self._working_folder.is_relative_to(real) or self._changes.is_relative_to(real)

    def _cover_entries(self, folder: Path) -> None:
        entries = {path for path in self._known_paths if path.parent == folder and path != _ROOT}
        with contextlib.suppress(PermissionError):
            entries.update(folder.iterdir())
        for entry in entries - self._left_out:
            try:
                self._cover(entry)
            except OSError:  # It is gone, or not this user's to read. The program doesn't get it.
                if self._is_needed(entry):
                    raise

    def _cover(self, real: Path) -> None:
        target = inside(self.root, real)
        if real.is_symlink():
            target.symlink_to(real.readlink())
        elif not real.is_dir():
            if not (real.parent == self._working_folder and copy_if_small(real, target)):
                target.touch()
                _bind_read_only(real, target)
        else:
            target.mkdir(exist_ok=True)
            if real in _KERNEL_FOLDERS:
                _bind(real, target, _MS_REC)
            elif real in self._around_mounts:
                self._cover_entries(real)
            else:
                self._overlay(real, target)

    def _overlay(self, real: Path, target: Path) -> None:
        layers = {"lowerdir": real, "upperdir": inside(self._changes, real), "workdir": next(self._work_folders)}
        layers["upperdir"].mkdir(parents=True, exist_ok=True)
        layers["workdir"].mkdir()
        options = [f"{name}={_escape(folder)}" for name, folder in layers.items()]
        try:
            libc.call("mount", "overlay", target, "overlay", 0, ",".join([*options, self._option]))
        except OSError:
            if self._is_needed(real):
                raise
            _bind_read_only(real, target)


def _mount_points() -> list[Path]:
    fields = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    unescaped = (re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field) for field in fields)
    return [Path(os.fsdecode(field)) for field in unescaped]


def _escape(folder: Path) -> str:
    return re.sub(r"([\\,:])", r"\\\1", str(folder))


def _bind(real: Path, target: Path, flags: int = 0) -> None:
    libc.call("mount", real, target, None, _MS_BIND | flags, None)


def _bind_read_only(real: Path, target: Path) -> None:
    flags = _MS_REMOUNT | _MS_RDONLY | os.statvfs(real).f_flag & _LOCKED_FLAGS
    _bind(real, target)
    try:
        _bind(real, target, flags)
    except OSError:
        try:
            libc.call("umount", target)
        except OSError as error:  # It must not stay writable, so this is no error that a caller may ignore.
            raise RuntimeError(f"{real} can't be made read-only") from error
        raise
