"""Notices SIGTERM and SIGUSR1, for `save(on_signal=True)`. A handler only sets a flag.

Until a process begins to watch, these signals do to it what they always do.
"""

import atexit
import dataclasses
import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._utils.frames import warn
from .._utils.platforms import register_at_fork
from .loader_workers import STOP_SIGNALS, follow_new_workers, protect_loader_workers

EXIT_CODE = 143


class StoppedBySignal(SystemExit):
    """Ends a rank once its checkpoint is written. The launcher then ends the program with the same code."""

    def __init__(self) -> None:
        super().__init__(EXIT_CODE)


@dataclasses.dataclass
class _Watch:
    """This process's state. Replica threads share it, as they share the signals."""

    is_watching: bool = False
    first_signal: int | None = None
    tell_launcher: Callable[[], None] | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


_watch = _Watch()


def watch_stop_signals() -> None:
    """From now on, a stop signal only sets the flag. Calling this again is cheap."""
    # This is done on every call, since the program may have set a handler of its own in the meantime.
    has_handlers = install_handlers(_notice)
    if _watch.is_watching:
        return
    with _watch.lock:
        if _watch.is_watching:
            return
        _watch.is_watching = True
        if not has_handlers:
            warn(
                "save(on_signal=True) can't notice signals, since Python lets only the main thread set a handler. They "
                "end the program as usual. Call it from the main thread, or use devshim.spawn() or `devshim run`."
            )
            return
        protect_loader_workers()
        if _watch.tell_launcher is not None:
            _watch.tell_launcher()


def received_stop_signal() -> int | None:
    """Return the first stop signal that this process got since it began to watch."""
    return _watch.first_signal


def prepare_spawned_process(tell_launcher: Callable[[], None], ranks_are_threads: bool) -> None:
    """Call this on the main thread, before any rank runs. `tell_launcher` is called when watching begins."""
    _watch.tell_launcher = tell_launcher
    follow_new_workers()
    # Otherwise it waits, because a handler in Python can't end a process whose main thread is stuck in native code.
    if ranks_are_threads:
        install_handlers(_notice)


def _notice(number: int) -> None:
    if not _watch.is_watching:
        remove_handlers(_notice)
        signal.raise_signal(number)
    elif _watch.first_signal is None:
        _watch.first_signal = number


@dataclasses.dataclass
class _Handler:
    """Calls `notice`, and then the handler that it replaced, if that is a function."""

    notice: Callable[[int], None]
    previous: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.notice(number)
        if callable(self.previous):
            self.previous(number, frame)


def install_handlers(notice: Callable[[int], None]) -> bool:
    """Have each stop signal call `notice`, and end nothing. Return False if this thread may not arrange that."""
    _prepare_for_exit_and_fork()
    for number in STOP_SIGNALS:
        current = signal.getsignal(number)
        is_set = isinstance(current, _Handler) and current.notice == notice
        if threading.current_thread() is threading.main_thread():
            # It is set even if Python believes that it is. Native code, such as libtpu, replaces it unseen.
            signal.signal(number, current if is_set else _Handler(notice, current))
        elif not is_set:
            return False
    return True


def remove_handlers(notice: Callable[[int], None] | None = None) -> None:
    """Undo `install_handlers` for this function, or for all, unless the program has set its own handler since."""
    for number in STOP_SIGNALS:
        while isinstance(current := signal.getsignal(number), _Handler) and notice in (None, current.notice):
            # None stands for a handler that native code set, which can't be put back.
            signal.signal(number, signal.SIG_DFL if current.previous is None else current.previous)


def _ignore_signals_during_exit() -> None:
    """Python drops its handlers before its slow teardown, when a further signal would change the exit code."""
    for number in STOP_SIGNALS:
        if isinstance(signal.getsignal(number), _Handler):
            signal.signal(number, signal.SIG_IGN)


def _stop_watching_in_child() -> None:
    """A forked child, such as one of a `multiprocessing.Pool`, is no rank, and `terminate()` must still end it."""
    global _watch
    _watch = _Watch()
    remove_handlers()


@functools.cache
def _prepare_for_exit_and_fork() -> None:
    atexit.register(_ignore_signals_during_exit)
    register_at_fork(after_in_child=_stop_watching_in_child)
