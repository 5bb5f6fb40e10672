"""Passes the caller's stop signals on to the ranks, once they watch for them. Until then the caller is left alone."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from .._runtime import signals
from .._utils.frames import warn


class WatchingSignals(NamedTuple):
    """From a worker to the supervisor, which answers once a stop signal no longer ends the caller."""

    pid: int


class _SignalRelay:
    """The caller's one relay, which serves the launches on its main thread."""

    def __init__(self) -> None:
        self._pids: list[int] = []
        # A signal that comes after one launch's last `save` stays here for the next launch's first.
        self._first_signal: int | None = None
        self._has_stopped = False

    @contextlib.contextmanager
    def serve_launch(self) -> Iterator[None]:
        if not _is_main_thread():
            yield
            return
        if self._has_stopped:  # The program has caught the `SystemExit`, and gone on.
            self._has_stopped = False
            self._first_signal = None
            signals.remove_handlers(self._relay)
        try:
            yield
        finally:
            self._pids.clear()
            if not self._has_stopped:
                signals.remove_handlers(self._relay)

    def add_worker(self, pid: int) -> None:
        if not _is_main_thread():
            warn(
                "spawn() was called from a thread that can't set signal handlers, so a SIGTERM to this process would "
                "end the run before save(on_signal=True) has written. Call spawn() from the main thread."
            )
            return
        signals.install_handlers(self._relay)
        self._pids.append(pid)
        if self._first_signal is not None:
            _send_signal(pid, self._first_signal)

    def keep_until_exit(self) -> None:
        """The ranks have saved and stopped. Further signals must not change the program's exit code."""
        if _is_main_thread():
            self._has_stopped = True

    def _relay(self, number: int) -> None:
        if self._first_signal is None:
            self._first_signal = number
            for pid in self._pids:
                _send_signal(pid, number)


SIGNAL_RELAY = _SignalRelay()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # The reaper reports a worker's exit.
        os.kill(pid, number)
