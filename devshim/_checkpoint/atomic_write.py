"""Replaces a local file in one step: a partial file is written beside it, synced, and renamed over it.

A killed writer leaves its partial file behind, and the next writer removes it. A live one holds a lock on it, which
tells the two apart. For file systems without locks, the file's name also says which process writes it, and since when.
"""

import contextlib
import errno
import os
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .._utils.log import log_and_ignore

PARTIAL_SUFFIX = ".devshim-partial"


@contextlib.contextmanager
def atomic_write(target: Path) -> Iterator[IO[bytes]]:
    """Give a file to write. It becomes `target` only if the block succeeds."""
    if target.exists() and not target.is_file():
        raise OSError(errno.EACCES, "it is a folder or a device")
    if target.exists() and not os.access(target, os.W_OK):  # A rename would ignore that.
        raise OSError(errno.EACCES, "it is read-only")
    target.parent.mkdir(parents=True, exist_ok=True)
    target_tag = _tag(target.name)
    node_tag = _tag(socket.gethostname())
    _remove_abandoned_files(target.parent, target_tag, node_tag)
    writer = f"{os.getpid()}.{time.time():.0f}"
    while True:
        partial = target.with_name(f".{target_tag}-{node_tag}-{writer}-{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
        try:
            with open(partial, "x+b") as file:
                with log_and_ignore("lock a file, which not every file system can", OSError):
                    _lock(file, wait=True)
                if not partial.exists():  # Another job took it for abandoned, just before it was locked.
                    continue
                with log_and_ignore("copy the permissions of an earlier file", OSError):
                    shutil.copymode(target, partial)
                yield file
                os.fsync(file.fileno())
                if sys.platform == "win32":  # It can't rename an open file. Elsewhere, closing would end the lock.
                    file.close()
                partial.replace(target)
        finally:
            with log_and_ignore("remove a partial file, which is gone if all went well", OSError):
                partial.unlink()
        _sync_folder(target.parent)
        return


def _tag(text: str) -> str:
    """Return a short stand-in for `text`, so that a partial file's name is never too long."""
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _lock(file: IO[bytes], wait: bool) -> None:
    if sys.platform == "win32":
        raise OSError(errno.ENOSYS, "Windows has no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned_files(folder: Path, target_tag: str, node_tag: str) -> None:
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        # Another node's lock may not be visible here, so its files for other targets are left alone.
        if target_tag in partial.name or node_tag in partial.name:
            with log_and_ignore("remove a partial file, which may be in use", OSError):
                _remove_if_abandoned(partial, is_from_this_node=node_tag in partial.name)


def _remove_if_abandoned(partial: Path, is_from_this_node: bool) -> None:
    with open(partial, "r+b") as file:
        try:
            _lock(file, wait=False)
        except BlockingIOError:
            return
        except OSError:  # This file system has no locks.
            if is_from_this_node and _is_writer_alive(partial.name):
                return
            file.close()
        partial.unlink()


def _is_writer_alive(name: str) -> bool:
    import psutil  # It is slow to import, and few runs get here.

    try:
        pid, began_at = map(int, name.split("-")[2].split("."))
        # A restarted container uses the same ids again. The system knows a process's start only to about a second.
        return psutil.Process(pid).create_time() < began_at + 2
    except (ValueError, psutil.Error):
        return False


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut."""
    with log_and_ignore("sync a folder, which not every file system can", OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
