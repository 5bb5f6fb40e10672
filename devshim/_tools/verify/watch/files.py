"""Records which files the program writes, and what they hold in the end. Only rank 0 does this."""

import numbers
import zlib
from pathlib import Path
from typing import Any

import torch

from ...._utils import compat, pytree
from ...._utils.arrays import get_numpy
from ...._utils.log import log_and_ignore
from ..events import Fact, FinalFile, Wrote
from ..sandbox import Sandbox
from ..sandbox.mirror import inside
from ..summaries import sketch
from .journal import Journal

_MAX_FILES = 100
_MAX_TEXT_BYTES = 1 << 20
_MAX_NUMBERS = 10_000


class FileWatcher:
    def __init__(self, journal: Journal, sandbox: Sandbox) -> None:
        self._journal = journal
        self._sandbox = sandbox
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._texts_before_training: dict[Path, str] = {}

    def note_writes(self) -> None:
        """Call this before each update."""
        if self._journal.context.rank != 0:
            return
        files = self._sandbox.changed_files().items()
        # Libraries keep their downloads and compiled code in `.cache`.
        stamps = {path: (s.st_mtime_ns, s.st_size, s.st_ino) for path, s in files if ".cache" not in path.parts}
        changed = frozenset(self._name(path) for path, stamp in stamps.items() if self._stamps.get(path) != stamp)
        self._stamps = stamps
        self._journal.write(Wrote(self._journal.num_updates, changed))
        if self._journal.num_updates == 0:
            self._texts_before_training = {path: _read_text(path) or "" for path in self._newest()}

    def record_contents(self) -> None:
        self.note_writes()
        if len(self._stamps) > _MAX_FILES:
            self._journal.observe(Fact.TOO_MANY_FILES)
        for path in self._newest():
            with compat.disable_torch_function(), log_and_ignore("read a link that leads nowhere", OSError):
                self._journal.write(self._read(path))

    def _newest(self) -> list[Path]:
        return sorted(self._stamps, key=self._stamps.__getitem__)[-_MAX_FILES:]

    def _name(self, path: Path) -> str:
        return self._sandbox.with_users_paths(str(path))

    def _read(self, path: Path) -> FinalFile:
        name = self._name(path)
        if (text := _read_text(path)) is not None:
            restart_from = self._journal.plan.restart_from
            restored = _read_text(inside(restart_from, Path(name))) if restart_from else None
            lines = text.removeprefix(self._texts_before_training.get(path, "")).splitlines()
            return FinalFile(name, lines, {}, None, None if restored is None else text.startswith(restored))
        with log_and_ignore("load a file, which may be of any format", Exception):
            is_array = path.suffix == ".npy"
            return _describe_values(name, get_numpy().load(path) if is_array else _load_checkpoint(path))
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                checksum = zlib.crc32(block, checksum)
        return FinalFile(name, [], {}, checksum)


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8") if path.stat().st_size <= _MAX_TEXT_BYTES else None
    except (OSError, UnicodeDecodeError):
        return None


def _load_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:  # Given a name, torch would insist on its own idea of the suffix.
        return torch.load(file, map_location="cpu", weights_only=True)


def _is_devshims_own_state(value: Any) -> bool:
    """That of a loader or of the generators is meant to depend on the ranks, and on a run's history."""
    return type(value) is dict and "kind" in value and "version" in value


def _describe_values(name: str, contents: Any) -> FinalFile:
    lines, tensors = [], {}
    for path, value in pytree.flatten(contents, "contents", _is_devshims_own_state):
        if isinstance(value, numbers.Real):
            lines.append(f"{path} = {value!r}")
        elif hasattr(value, "shape"):
            tensors[path] = tuple(value.shape), sketch(torch.as_tensor(value).detach())
    return FinalFile(name, lines[:_MAX_NUMBERS], tensors, None)
