"""Copies one file to or from an fsspec URL.

Only fsspec's calls for a single file are used. The others, such as `put`, `copy` and `rm`, read `[` and `*` in a path
as a pattern. fsspec is imported late, since that is slow and few runs need it.
"""

import errno
import posixpath
import tempfile
from typing import Any

from .._utils.errors import CheckpointError
from .atomic_write import PARTIAL_SUFFIX

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# In these an upload appears whole or not at all, and there are no folders: `makedirs` would create a bucket.
_OBJECT_STORES = frozenset({"abfs", "az", "hf", "lakefs", "oci", "oss", "s3", "s3a", "tos"})
# In a zonal bucket, an upload replaces the object as soon as it begins. A move is atomic in every kind of bucket.
_GOOGLE_CLOUD_STORAGE = frozenset({"gcs", "gs"})


def is_collapsed_url(path: str) -> bool:
    """Whether `path` is what pathlib makes of a URL, such as "s3:/bucket/run.pt"."""
    first_part, separator, _ = path.partition("/")
    if not (separator and first_part.endswith(":")):
        return False
    import fsspec

    protocol = first_part.removesuffix(":").rpartition("::")[2].lower()
    return protocol in fsspec.registry or protocol in fsspec.available_protocols()


def upload(local_path: str, url: str) -> None:
    """Replace the file at `url`, as atomically as its store allows."""
    file_system, remote_path = _open_file_system(url)
    store = _without_wrappers(file_system)
    protocols = {store.protocol} if isinstance(store.protocol, str) else set(store.protocol)
    try:
        if protocols & _OBJECT_STORES:
            file_system.put_file(local_path, remote_path)
        elif protocols & _GOOGLE_CLOUD_STORAGE:
            file_system.put_file(local_path, remote_path + PARTIAL_SUFFIX)
            _move_file(file_system, remote_path + PARTIAL_SUFFIX, remote_path)
        else:
            _upload_then_replace(file_system, local_path, remote_path)
    except Exception as error:  # Each driver has errors of its own.
        raise CheckpointError(
            f"Can't write {url}: {_describe(error)}. Any earlier file there is whole. "
            "Check the connection, that its bucket or host exists, and that your credentials may write there."
        ) from error


def download(url: str, local_path: str) -> None:
    """Copy the file at `url`, or raise `FileNotFoundError` if there is none."""
    file_system, remote_path = _open_file_system(url)
    try:
        file_system.get_file(remote_path, local_path)
    except FileNotFoundError:
        raise
    except Exception as error:
        cure = "Check the connection, and that your credentials may read it"
        if getattr(error, "errno", None) in OUT_OF_SPACE:
            cure = full_disk_cure()
        raise CheckpointError(f"Can't read {url}: {_describe(error)}. {cure}.") from error


def full_disk_cure() -> str:
    return (
        f"It passes through {tempfile.gettempdir()}. Free some space there, or set TMPDIR to a folder on another disk"
    )


def _upload_then_replace(file_system: Any, local_path: str, remote_path: str) -> None:
    partial_path = remote_path + PARTIAL_SUFFIX
    file_system.makedirs(posixpath.dirname(remote_path), exist_ok=True)
    file_system.put_file(local_path, partial_path)
    if _can_rename(file_system):
        file_system.mv(partial_path, remote_path)
    else:
        _move_file(file_system, partial_path, remote_path)


def _move_file(file_system: Any, source: str, target: str) -> None:
    if hasattr(file_system, "mv_file"):
        file_system.mv_file(source, target)
    else:
        file_system.cp_file(source, target)
        file_system.rm_file(source)


def _open_file_system(url: str) -> tuple[Any, str]:
    """Return the URL's fsspec file system, and its path in that."""
    import fsspec

    try:
        file_system, remote_path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise CheckpointError(f"Can't reach {url}: {error}. Check the URL, and install its fsspec driver.") from None
    except Exception as error:  # Some drivers connect at once.
        raise CheckpointError(f"Can't reach {url}: {_describe(error)}. Check the URL and the credentials.") from error
    return file_system, remote_path


def _can_rename(file_system: Any) -> bool:
    """Whether the driver has its own `mv`. The one that it would inherit copies and deletes by pattern."""
    import fsspec

    return type(_without_wrappers(file_system)).mv is not fsspec.AbstractFileSystem.mv


def _without_wrappers(file_system: Any) -> Any:
    """Return the store behind a cache or a prefix, as in "simplecache::s3://"."""
    import fsspec

    while isinstance(getattr(file_system, "fs", None), fsspec.AbstractFileSystem):
        file_system = file_system.fs
    return file_system


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).rstrip('.')}"
