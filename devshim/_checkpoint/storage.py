"""Where a checkpoint lives: in a local file, or at an fsspec URL."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._utils.errors import CheckpointError
from . import archive, remote
from .atomic_write import atomic_write

# How a file system says that it can't rename a file, or go back in one that is being written.
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ESPIPE, errno.EINVAL, errno.EBADF)


def normalize_path(path: Any) -> str:
    """Return the user's `path=` as a local path or a URL."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. Pass a file's path or URL, as in save(obj, 'run.pt').")
    text = os.fsdecode(path).removeprefix("file://")
    if not os.path.basename(text).strip():
        raise ValueError(f"path is {text!r}, which names no file. Pass one such as 'runs/last.pt'.")
    if is_url(text):
        return text
    if remote.is_collapsed_url(text):
        raise ValueError(
            f"path is {text!r}, which looks like a URL that has lost a slash, as it does in a pathlib.Path. "
            f"Pass the string {text.replace(':/', '://', 1)!r}, or an absolute path if you mean a local folder."
        )
    return str(Path(text).expanduser())


def write(contents: Any, path: str) -> None:
    try:
        if is_url(path):
            with _temporary_path() as local_path:
                with open(local_path, "w+b") as local_file:
                    archive.dump(contents, local_file)
                remote.upload(local_path, path)
        else:
            with atomic_write(Path(path).resolve()) as file:
                archive.dump(contents, file)
    except CheckpointError:
        raise
    except Exception as error:
        hint = _cure_for_failed_write(getattr(error, "errno", None), path)
        reason = getattr(error, "strerror", None) or repr(error)
        raise CheckpointError(f"Can't write {path}: {reason}. Any earlier file there is whole. {hint}.") from error


def _cure_for_failed_write(number: int | None, path: str) -> str:
    if number in remote.OUT_OF_SPACE:
        return remote.full_disk_cure() if is_url(path) else "Free some space, or save to another disk"
    if number in _UNSUPPORTED:
        return (
            "A safe write needs to seek and to rename, which this file system seems unable to do. If it is a mounted "
            "bucket, as with Mountpoint for S3, pass the bucket's URL, such as 's3://bucket/run.pt'"
        )
    return "Save to a file that you may write to"


def read(path: str, local_path: str) -> Any:
    """Read the file at `local_path`, which is `path` or its download."""
    try:
        with open(local_path, "rb") as file, open(local_path, "rb") as same_file:
            return archive.load(file, same_file)
    except FileNotFoundError:
        message = "No such checkpoint (to start afresh without one, pass missing_ok=True)"
        raise FileNotFoundError(errno.ENOENT, message, path) from None
    except archive.UnreadableArchive as error:
        raise CheckpointError(f"{path} {error}") from None
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror or error}. Pass a file that you may read.") from None


def is_url(path: str) -> bool:
    return "://" in path


@contextlib.contextmanager
def download(url: str) -> Iterator[str]:
    """Give the path of a local copy. If there is no file at the URL, there is none at that path either."""
    with _temporary_path() as local_path:
        with contextlib.suppress(FileNotFoundError):
            remote.download(url, local_path + ".part")  # Some drivers make the local file before they look.
            os.rename(local_path + ".part", local_path)
        yield local_path


@contextlib.contextmanager
def _temporary_path() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield os.path.join(folder, "checkpoint")
