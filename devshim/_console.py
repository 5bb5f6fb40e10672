"""`print` and `progress`: output from rank 0 alone, and little of it where every redraw is kept."""

import builtins
import dataclasses
import sys
import threading
from collections.abc import Iterable
from time import monotonic
from typing import Any

import torch
from tqdm import tqdm

from ._frames import user_line
from ._world import current

_BARS_ALWAYS_SHOWN = 50


@dataclasses.dataclass
class _Throttle:
    """Shared by the bars that one line makes, so that a bar for each epoch stays small too."""

    began: float
    next_draw: float = 0.0
    bars: int = 0

    def allows_draw(self) -> bool:
        """Each pause is a tenth of the time so far, so the output grows with the logarithm of the run's length."""
        now = monotonic()
        if now < self.next_draw:
            return False
        self.next_draw = now + max(1.0, (now - self.began) / 10)
        return True


def _notebook_cell() -> int | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.execution_count if shell else None


class Bar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar that reads its postfix only when it draws."""

    monitor_interval = 0  # no thread
    _lock = threading.RLock()  # tqdm's own holds a semaphore, which a stopped rank would leak

    def __init__(self, iterable: Iterable[Any] | None, *args: Any, **options: Any) -> None:
        self._session, self._cell = current(), _notebook_cell()
        self._in_terminal = getattr(options.get("file") or sys.stderr, "isatty", bool)()
        throttles = self._session.notes.setdefault("progress", {})
        self._throttle = throttles.setdefault((user_line(), self._cell), _Throttle(monotonic()))
        self._throttle.bars += 1
        self._unread: dict[str, Any] = {}
        self._next_read = 0.0
        self._on_screen = self._closing = False
        defaults = {"dynamic_ncols": True} if self._in_terminal else {"position": 0, "ascii": True}
        options = {"miniters": 1, **defaults, **options}
        if self._session.rank != 0:
            options["disable"] = True
        super().__init__(iterable, *args, **options)

    def set_postfix(self, ordered_dict: Any = None, refresh: bool | None = True, **values: Any) -> None:
        """Takes device tensors as they are. They are read at most once a second, when the bar is drawn."""
        if not self.disable:
            named = dict(ordered_dict or {}, **values).items()
            self._unread = {name: value.detach() if torch.is_tensor(value) else value for name, value in named}

    def _read_postfix(self) -> None:
        values, self._unread, self._next_read = self._unread, {}, monotonic() + 1
        if tensors := {name: value for name, value in values.items() if torch.is_tensor(value)}:
            for name, tensor in zip(tensors, self._session.backend.download(list(tensors.values()))):
                values[name] = tensor.squeeze().tolist()
        super().set_postfix(values, refresh=False)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        erasing = msg == ""
        wanted = self._on_screen if erasing else self._in_terminal or self._closing or self._throttle.allows_draw()
        if not wanted or self._cell != _notebook_cell():  # a bar that an interrupted cell left behind stays quiet
            return False
        if self._unread and (self._closing or monotonic() >= self._next_read):
            self._read_postfix()
        self._on_screen = not erasing
        return super().display(msg, pos)

    def clear(self, nolock: bool = False) -> None:
        if self._on_screen:
            self._on_screen = False
            super().clear(nolock)

    def close(self) -> None:
        self._closing = True
        if not (self._in_terminal or self._on_screen or self._throttle.bars <= _BARS_ALWAYS_SHOWN):
            self.leave = False
        super().close()


def progress(iterable: Iterable[Any] | None = None, *args: Any, **options: Any) -> Bar:
    """One tqdm bar, from rank 0, with tqdm's arguments. In a notebook or a log it is redrawn less and less often.

    Its `set_postfix(loss=loss)` takes device tensors, and does not wait for the device on every step.
    """
    return Bar(iterable, *args, **options)


def print(*values: object, **options: Any) -> None:
    """The built-in `print`, on rank 0 alone. It does not break a progress bar's line."""
    if current().rank == 0:
        with Bar.external_write_mode(options.get("file")):
            builtins.print(*values, **options)
