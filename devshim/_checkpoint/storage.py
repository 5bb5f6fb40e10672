"""Where a checkpoint lives: in a local file, or at an fsspec URL."""

import contextlib
import errno
import os
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._utils.errors import CheckpointError
from . import archive
from .atomic_write import PARTIAL_SUFFIX, atomic_write

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def normalize_path(path: Any) -> str:
    """Return the user's `path=` as a local path or a URL."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. Pass a file's path or URL, as in save(obj, 'run.pt').")
    text = os.fsdecode(path).removeprefix("file://")
    if not os.path.basename(text).strip():
        raise ValueError(f"path is {text!r}, which names no file. Pass one such as 'runs/last.pt'.")
    return text if _is_url(text) else str(Path(text).expanduser())


def write(contents: Any, path: str) -> None:
    try:
        if _is_url(path):
            _write_to_url(contents, path)
        else:
            with atomic_write(Path(path).resolve()) as file:
                archive.dump(contents, file)
    except CheckpointError:
        raise
    except Exception as error:  # A remote file system's driver has errors of its own.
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


def _is_url(path: str) -> bool:
    return "://" in path


def _open_file_system(url: str) -> tuple[Any, str]:
    """Return the URL's fsspec file system, and its path in that."""
    import fsspec  # It is slow to import, and few runs need it.

    try:
        file_system, remote_path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise CheckpointError(f"Can't reach {url}: {error}. Check the URL, and install its fsspec driver.") from None
    return file_system, remote_path


def _write_to_url(contents: Any, url: str) -> None:
    file_system, remote_path = _open_file_system(url)
    with tempfile.NamedTemporaryFile() as local_file:
        archive.dump(contents, local_file.file)
        file_system.makedirs(posixpath.dirname(remote_path), exist_ok=True)
        file_system.put_file(local_file.name, remote_path + PARTIAL_SUFFIX)
        file_system.mv(remote_path + PARTIAL_SUFFIX, remote_path)


@contextlib.contextmanager
def _local_copy(path: str) -> Iterator[str]:
    if not _is_url(path):
        yield path
        return
    file_system, remote_path = _open_file_system(path)
    with tempfile.TemporaryDirectory() as folder:
        local_path = os.path.join(folder, "checkpoint")
        file_system.get_file(remote_path, local_path)
        yield local_path
