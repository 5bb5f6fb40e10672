"""Replaces a local file in one step: a partial file is written beside it, synced, and renamed over it.

A killed writer leaves its partial file behind. A live one holds a lock on it, so the next writer can tell the two
apart, and removes the abandoned ones.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import socket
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
    while True:
        partial = target.with_name(f".{target_tag}-{node_tag}-{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
        try:
            with open(partial, "x+b") as file:
                with log_and_ignore("lock a file, which not every file system can", OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not partial.exists():  # Another job took it for abandoned, just before it was locked.
                    continue
                with log_and_ignore("copy the permissions of an earlier file", OSError):
                    shutil.copymode(target, partial)
                yield file
                os.fsync(file.fileno())
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(target.parent)
        return


def _tag(text: str) -> str:
    """Return a short stand-in for `text`, so that a partial file's name is never too long."""
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _remove_abandoned_files(folder: Path, target_tag: str, node_tag: str) -> None:
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        # Another node's lock may not be visible here, so its files for other targets are left alone.
        if target_tag in partial.name or node_tag in partial.name:
            with log_and_ignore("remove a partial file, which may be in use", OSError), open(partial, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut."""
    with log_and_ignore("sync a folder, which not every file system can", OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
