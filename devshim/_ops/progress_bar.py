"""The bar that `progress` returns.

A notebook or a log file keeps every redraw of a progress bar, and enough of them freeze the page. So outside a
terminal, a bar is redrawn less and less often.
"""

import dataclasses
import sys
import threading
from collections.abc import Iterable
from time import monotonic
from typing import Any

import torch
from tqdm import tqdm

from .._runtime import current_context
from .._utils.frames import user_line

# Outside a terminal, only this many of one line's bars are sure to leave their final state behind.
_MAX_BARS_ALWAYS_SHOWN = 50


@dataclasses.dataclass
class _Throttle:
    """Limits the redraws of all the bars that one line of code makes, such as one bar for each epoch."""

    started_at: float
    next_draw_at: float = 0.0
    num_bars: int = 0

    def allows_draw(self) -> bool:
        """Each pause is a tenth of the time so far, so the output grows with the logarithm of the run's length."""
        now = monotonic()
        if now < self.next_draw_at:
            return False
        self.next_draw_at = now + max(1.0, (now - self.started_at) / 10)
        return True


@dataclasses.dataclass
class Throttles:
    """One rank's throttles, by the user's line and the notebook cell's run."""

    by_origin: dict[tuple[str, int | None], _Throttle] = dataclasses.field(default_factory=dict)


def _notebook_cell() -> int | None:
    """Return the number of the cell run in progress, or None outside a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.execution_count if shell else None


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A throttled tqdm bar, which reads the tensors in its postfix only when it draws."""

    monitor_interval = 0  # Without this, tqdm starts a thread.
    _lock = threading.RLock()  # tqdm's own lock holds a semaphore, which a killed rank would leak.

    def __init__(self, iterable: Iterable[Any] | None, *args: Any, **options: Any) -> None:
        self._context = current_context()
        self._cell = _notebook_cell()
        stream = options.get("file") or sys.stderr
        self._is_terminal = hasattr(stream, "isatty") and stream.isatty()
        throttles = self._context.state(Throttles).by_origin
        self._throttle = throttles.setdefault((user_line(), self._cell), _Throttle(monotonic()))
        self._throttle.num_bars += 1
        self._unread_postfix: dict[str, Any] = {}
        self._next_read_at = 0.0
        self._is_on_screen = False
        self._is_closing = False
        defaults = {"dynamic_ncols": True} if self._is_terminal else {"position": 0, "ascii": True}
        options = {"miniters": 1, **defaults, **options}
        if self._context.rank != 0:
            options["disable"] = True
        super().__init__(iterable, *args, **options)

    def set_postfix(self, ordered_dict: Any = None, refresh: bool | None = True, **values: Any) -> None:
        """Keep the values for the next redraw. Reading a device tensor now would make every step wait for it."""
        if not self.disable:
            postfix = dict(ordered_dict or {}, **values)
            self._unread_postfix = {
                name: value.detach() if torch.is_tensor(value) else value for name, value in postfix.items()
            }

    def _read_postfix(self) -> None:
        postfix = self._unread_postfix
        self._unread_postfix = {}
        self._next_read_at = monotonic() + 1
        if tensors := {name: value for name, value in postfix.items() if torch.is_tensor(value)}:
            for name, cpu_tensor in zip(tensors, self._context.backend.download(list(tensors.values()))):
                postfix[name] = cpu_tensor.squeeze().tolist()
        super().set_postfix(postfix, refresh=False)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        is_erasing = msg == ""
        if is_erasing:
            should_draw = self._is_on_screen
        else:
            should_draw = self._is_terminal or self._is_closing or self._throttle.allows_draw()
        # A bar that an interrupted cell left behind must not draw in the next cell.
        if not should_draw or self._cell != _notebook_cell():
            return False
        if self._unread_postfix and (self._is_closing or monotonic() >= self._next_read_at):
            self._read_postfix()
        self._is_on_screen = not is_erasing
        return super().display(msg, pos)

    def clear(self, nolock: bool = False) -> None:
        if self._is_on_screen:
            self._is_on_screen = False
            super().clear(nolock)

    def close(self) -> None:
        self._is_closing = True
        if not (self._is_terminal or self._is_on_screen or self._throttle.num_bars <= _MAX_BARS_ALWAYS_SHOWN):
            self.leave = False
        super().close()
