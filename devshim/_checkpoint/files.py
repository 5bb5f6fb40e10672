"""Where a checkpoint lives: a local path, replaced in one step, or an fsspec URL."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .._errors import CheckpointError
from . import archive

_PARTIAL = ".devshim-partial"


def checked_name(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. Pass a file's path or URL, as in save(obj, 'run.pt').")
    name = os.fsdecode(path).removeprefix("file://")
    if not os.path.basename(name).strip():
        raise ValueError(f"path is {name!r}, which names no file. Pass one such as 'runs/last.pt'.")
    return name if "://" in name else str(Path(name).expanduser())


def _remote(url: str) -> tuple[Any, str]:
    import fsspec  # slow to import, and few runs need it

    try:
        return fsspec.core.url_to_fs(url)  # type: ignore[no-any-return]
    except (ImportError, ValueError) as error:
        raise CheckpointError(f"Can't reach {url}: {error}. Check the URL, and install its fsspec driver.") from None


def write(contents: Any, name: str) -> None:
    try:
        if "://" not in name:
            with _replacing(Path(name).resolve()) as file:
                archive.dump(contents, file)
            return
        store, path = _remote(name)
        with tempfile.NamedTemporaryFile() as local:
            archive.dump(contents, local.file)
            store.makedirs(store._parent(path), exist_ok=True)
            store.put_file(local.name, path + _PARTIAL)
            store.mv(path + _PARTIAL, path)
    except CheckpointError:
        raise
    except Exception as error:  # a store's driver has errors of its own
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space, or save to another disk" if is_full else "Save to a file that you may write to"
        reason = getattr(error, "strerror", None) or repr(error)
        raise CheckpointError(f"Can't write {name}: {reason}. Any earlier file there is whole. {cure}.") from error


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "it is read-only" if target.is_file() else "it is a folder or a device")
    target.parent.mkdir(parents=True, exist_ok=True)
    tags = [f"{zlib.crc32(os.fsencode(text)):08x}" for text in (target.name, socket.gethostname())]
    for leftover in target.parent.glob(f".*{_PARTIAL}"):
        # Another host's lock may not be visible here, so its other files are left alone.
        if any(tag in leftover.name for tag in tags):
            with contextlib.suppress(OSError), open(leftover, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a writer that is alive holds this
                leftover.unlink()
    while True:
        partial = target.with_name(f".{'-'.join(tags)}-{secrets.token_hex(4)}{_PARTIAL}")
        try:
            with open(partial, "x+b") as file:
                with contextlib.suppress(OSError):  # not every file system has locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not partial.exists():  # another job cleared it before it was locked
                    continue
                with contextlib.suppress(OSError):
                    shutil.copymode(target, partial)
                yield file
                os.fsync(file.fileno())
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        break
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # not every file system syncs folders
        folder = os.open(target.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        os.fsync(folder)


def read(name: str) -> tuple[Any, int]:
    """The contents, and a number that tells one file from another."""
    try:
        with contextlib.ExitStack() as stack:
            local = name
            if "://" in name:
                store, path = _remote(name)
                local = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
                store.get_file(path, local)
            with open(local, "rb") as file, open(local, "rb") as twin:
                return archive.parse(file, twin)
    except FileNotFoundError:
        cure = "No such checkpoint (to start afresh without one, pass missing_ok=True)"
        raise FileNotFoundError(errno.ENOENT, cure, name) from None
    except archive.Unreadable as error:
        raise CheckpointError(f"{name} {error}") from None
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Can't read {name}: {error.strerror or error}. Pass a file that you may read.") from None
