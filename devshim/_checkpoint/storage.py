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

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
            with tempfile.NamedTemporaryFile() as local_file:
                archive.dump(contents, local_file.file)
                remote.upload(local_file.name, path)
        else:
            with atomic_write(Path(path).resolve()) as file:
                archive.dump(contents, file)
    except CheckpointError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) in _OUT_OF_SPACE:
            hint = "Free some space, or save to another disk"
        else:
            hint = "Save to a file that you may write to"
        reason = getattr(error, "strerror", None) or repr(error)
        raise CheckpointError(f"Can't write {path}: {reason}. Any earlier file there is whole. {hint}.") from error


def read(path: str) -> archive.Loaded:
    try:
        with _local_copy(path) as local_path, open(local_path, "rb") as file, open(local_path, "rb") as same_file:
            return archive.load(file, same_file)
    except FileNotFoundError:
        message = "No such checkpoint (to start afresh without one, pass missing_ok=True)"
        raise FileNotFoundError(errno.ENOENT, message, path) from None
    except archive.UnreadableArchive as error:
        raise CheckpointError(f"{path} {error}") from None
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror or error}. Pass a file that you may read.") from None


def is_url(path: str) -> bool:
    return "://" in path


@contextlib.contextmanager
def _local_copy(path: str) -> Iterator[str]:
    if not is_url(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        local_path = os.path.join(folder, "checkpoint")
        remote.download(path, local_path)
        yield local_path
