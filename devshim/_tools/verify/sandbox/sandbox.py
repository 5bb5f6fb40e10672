"""`Sandbox`: what the caller and the ranks know of one run's files."""

import contextlib
import dataclasses
import enum
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...._utils.errors import DevshimError
from ...._utils.rng import derive_seed
from . import mirror, overlay, read_only

# How the kernel refuses a write, in the words of Python, of torch.save and of safetensors.
_REFUSALS = re.compile(
    "Read-only file system|Permission ?denied|Operation not permitted|cross-device link|resource busy"
    "|too large for defined data type|cannot be opened",
    re.IGNORECASE,
)


class Method(enum.Enum):
    """From the best to the worst."""

    OVERLAY = enum.auto()
    OVERLAY_IN_MEMORY = enum.auto()
    MIRROR = enum.auto()


@dataclasses.dataclass(frozen=True)
class Sandbox:
    """Implements the launcher's `Sandbox`. All runs use the same folders, so that their lines have the same names."""

    method: Method
    scratch: Path
    real_folder: Path  # The caller's working folder.
    hidden: frozenset[Path] = frozenset()  # The user's files and folders that the program doesn't get.
    restored: Path | None = None  # What `copy_changes` made in an earlier run.

    @staticmethod
    def choose(scratch: Path) -> "Sandbox":
        """Return the best that works here. Each is tried in a child, since a failed attempt can't be undone."""
        for method in Method if sys.platform == "linux" else [Method.MIRROR]:
            sandbox = Sandbox(method, scratch.resolve(), Path.cwd())
            with contextlib.suppress(subprocess.SubprocessError), sandbox.fresh_files():
                subprocess.run(["true"], preexec_fn=sandbox.enter, check=True)
                return sandbox
        raise DevshimError(
            "verify runs your program only where the system can keep it from changing your files, and this one can't. "
            "It needs macOS, or Linux with Landlock (6.2 or later) or with user namespaces (5.12 or later). Run it on "
            "such a machine, which needs no accelerator, or in a container that was started with --privileged."
        )

    @property
    def _changes(self) -> Path:
        """Holds each file that the program writes, under its whole path."""
        return self.scratch / "sandbox" / "files"

    @property
    def _start_marker(self) -> Path:
        return self.scratch / "started"

    @property
    def _root(self) -> Path:
        """Where the program finds the root of the user's files."""
        return self._changes if self.method is Method.MIRROR else Path("/")

    @property
    def working_folder(self) -> str:
        return str(mirror.inside(self._root, self.real_folder))

    @property
    def shared_folder(self) -> str:
        return str(self.scratch)

    @property
    def variables(self) -> dict[str, str]:
        if self.method is not Method.MIRROR:
            return {}
        # Libraries take locks in their caches even if they only read them.
        return {"TMPDIR": str(self.scratch), "XDG_CACHE_HOME": str(mirror.inside(self._root, _cache_folder()))}

    @contextlib.contextmanager
    def fresh_files(self) -> Iterator[None]:
        """In the caller, around a run: discard afterwards what it wrote."""
        self._changes.parent.mkdir()
        try:
            yield
        finally:
            with tempfile.TemporaryDirectory(dir=self.scratch) as trash:  # It also removes folders that are read-only.
                self._changes.parent.rename(Path(trash, "sandbox"))

    def enter(self) -> None:
        if self.method is not Method.MIRROR:
            in_memory = self.method is Method.OVERLAY_IN_MEMORY
            overlay.enter(self._changes, self.scratch, self.real_folder, self.hidden, in_memory)
        elif self.real_folder.is_relative_to(read_only.SHARED_MEMORY):
            raise OSError(f"{read_only.SHARED_MEMORY} can't be protected")
        else:
            read_only.confine_writes(self.scratch)
            mirror.build(self._changes, [self.real_folder, _cache_folder()], self.scratch)
            tempfile.tempdir = None
        os.chdir(self.working_folder)
        # Only now is it safe to remove the user's files.
        for path in self.hidden:
            _remove(mirror.inside(self._root, path))
        self._start_marker.write_text("The files that have changed since this one are the program's.")
        if self.restored is not None:
            _copy_files(_find_files(self.restored, changed_after=0), self.restored, self._root)

    def changed_files(self) -> dict[Path, os.stat_result]:
        """In a rank, return the files and links that the program has written so far."""
        return _find_files(self._changes, changed_after=self._start_marker.stat().st_ctime_ns)

    def copy_changes(self, target: Path) -> None:
        target.mkdir()
        _copy_files(self.changed_files(), self._changes, target)

    def stand_in_for(self, checkpoint: str) -> str | None:
        """In a rank, return where to keep a checkpoint whose own place is out of the sandbox's reach, such as a URL."""
        is_local = "://" not in checkpoint
        if is_local and (self.method is not Method.MIRROR or Path(checkpoint).resolve().is_relative_to(self.scratch)):
            return None
        name = f"{derive_seed(self.users_path(checkpoint)):x}"
        return str(mirror.inside(self._root, self.scratch.with_name(f"{self.scratch.name}-checkpoints") / name))

    def users_path(self, path: str) -> str:
        """In a rank, return the URL or the absolute path by which the user knows a file."""
        return path if "://" in path else self.with_users_paths(os.path.abspath(path))

    def with_users_paths(self, text: str) -> str:
        return text.replace(str(self._changes), "")

    def explain_refusal(self, error: BaseException) -> str | None:
        """If the sandbox may have caused this error, say so, with the cure."""
        if not _REFUSALS.search(str(error)):
            return None
        cure = "Have the program write to a new name, by a relative path, or leave that write out while you verify."
        if self.method is Method.MIRROR:
            return (
                "verify refuses a write that could change your files. On this system it can redirect only writes to "
                f"the working folder, by a relative path, and not to large files or folders. {cure}"
            )
        return f"verify refuses a write that could change your files, and it may be unable to redirect this one. {cure}"


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # It may be out of the sandbox's reach.
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _find_files(folder: Path, changed_after: int) -> dict[Path, os.stat_result]:
    """overlayfs records a removal as a device, which is left out."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files) if not name.endswith(".pyc")):
            with contextlib.suppress(FileNotFoundError):  # Another rank may be at work.
                status = path.lstat()
                if status.st_ctime_ns > changed_after and (
                    stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
                ):
                    found[path] = status
    return found


def _copy_files(paths: Iterable[Path], source: Path, target: Path) -> None:
    for path in paths:
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(path, copy, follow_symlinks=False)
