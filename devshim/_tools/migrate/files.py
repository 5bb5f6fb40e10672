"""Finds the files under the given paths, and ports each of them on its own."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._checkpoint.atomic_write import atomic_write
from .documents import MAX_CODE_BYTES, FileProblem, Ported, check_size
from .notebook import port_notebook
from .script import port_script

MAX_NOTEBOOK_BYTES = 100_000_000  # With its outputs.
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


@dataclasses.dataclass
class Outcome:
    path: Path
    diff: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    error: str | None = None


def migrate(paths: Sequence[Path], *, write: bool) -> Iterator[Outcome]:
    """Port every script and notebook under `paths`, and yield the outcomes in order."""
    files = {os.path.realpath(file): file for path in paths for file in _find_files(path)}
    for file in files.values():
        yield _migrate_file(file, write=write)


def _find_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    unreadable: list[OSError] = []
    for folder, subfolders, names in os.walk(path, onerror=unreadable.append):
        subfolders[:] = sorted(name for name in subfolders if _holds_users_code(Path(folder, name)))
        for file in sorted(Path(folder, name) for name in names):
            # A link may lead out of the folder that the user named.
            if file.suffix.lower() in (".py", ".ipynb") and not file.is_symlink():
                yield file
    yield from (Path(error.filename) for error in unreadable)


def _holds_users_code(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / name) for name in _MARKS_OF_AN_ENVIRONMENT)
    return not (folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS or is_environment)


def _migrate_file(path: Path, *, write: bool) -> Outcome:
    try:
        ported = _port_file(path, write)
        if write and ported.content is not None:
            with atomic_write(path.resolve()) as file:
                file.write(ported.content)
                file.flush()
        return Outcome(path, ported.diff, ported.notes)
    except FileProblem as problem:
        return Outcome(path, error=f"{path}:{problem.line}: left alone: {problem}")
    except RecursionError:
        return Outcome(path, error=f"{path}:1: left alone: it is nested too deeply. Port it by hand.")
    except OSError as error:
        return Outcome(path, error=f"{path}:1: left alone: {error.strerror}.")
    except Exception as error:  # One odd file must not stop the others.
        return Outcome(path, error=f"{path}:1: left alone: devshim failed on it, which is a bug: {error!r}")


def _port_file(path: Path, write: bool) -> Ported:
    size = path.stat().st_size
    if not path.is_file():
        raise FileProblem("it is neither a plain file nor a folder that can be read.")
    if path.suffix.lower() == ".ipynb":
        check_size(size, MAX_NOTEBOOK_BYTES, "it")
        return port_notebook(path.read_bytes(), str(path), new_line_numbers=write)
    check_size(size, MAX_CODE_BYTES, "it")
    return port_script(path.read_bytes(), str(path), new_line_numbers=write)
