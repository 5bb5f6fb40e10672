"""Keeps DataLoader workers alive through a stop signal, so that their rank can reach its next `save`.

A scheduler signals every process of a job. torch's own handler then ends the workers, and the rank fails. The workers
have usually started before the first `save(on_signal=True)`, so each forked one gets a thread that waits for it:

1. When the rank begins to watch for signals, the thread makes the worker ignore them. Until then nothing changes.
2. When the rank exits, the thread ends the worker. multiprocessing would use SIGTERM for that, and then wait for good.

That takes a fork hook. A `worker_init_fn` would reach only the DataLoaders that were passed to `loader`, and would
leave each worker unprotected while it starts.
"""

import ctypes
import dataclasses
import functools
import multiprocessing
import os
import signal
import threading

from .._utils import compat
from .._utils.platforms import register_at_fork, signals_named

STOP_SIGNALS = signals_named("SIGTERM", "SIGUSR1")
# How long a rank waits for its workers to ignore the signals. One may be in native code that holds the GIL.
_CONFIRM_SECONDS = 5.0


class _Pipe:
    """A flag that forked processes share. It is set once it has been written to, or all have closed the write end."""

    def __init__(self) -> None:
        self.reader, self.writer = multiprocessing.Pipe(duplex=False)

    def set(self) -> None:
        self.writer.send_bytes(b"")

    def is_set(self) -> bool:
        return self.reader.poll()

    def wait(self, seconds: float | None = None) -> None:
        self.reader.poll(seconds)

    def close(self) -> None:
        self.reader.close()
        self.writer.close()


@dataclasses.dataclass
class _Flags:
    """What one rank's process shares with its workers."""

    is_watching: _Pipe = dataclasses.field(default_factory=_Pipe)
    all_ignore_signals: _Pipe = dataclasses.field(default_factory=_Pipe)
    is_exiting: _Pipe = dataclasses.field(default_factory=_Pipe)


_flags: _Flags | None = None  # They are made when they are first needed.
_lock = threading.Lock()  # Replica threads may each start workers.


def protect_loader_workers() -> None:
    """Make this process's DataLoader workers ignore the stop signals, those to come too. Call it once."""
    follow_new_workers()
    flags = _get_flags()
    compat.call_before_daemon_children_are_ended(flags.is_exiting.set)
    flags.is_watching.set()
    flags.all_ignore_signals.writer.close()
    flags.all_ignore_signals.wait(_CONFIRM_SECONDS)


def _get_flags() -> _Flags:
    global _flags
    with _lock:
        _flags = _flags or _Flags()
        return _flags


def _before_fork() -> None:
    if compat.is_starting_loader_worker():
        _get_flags()


def _after_fork_in_child() -> None:
    global _flags, _lock
    flags = _flags
    _flags = None
    _lock = threading.Lock()
    if flags is None:
        return
    if compat.is_starting_loader_worker():
        _prepare_worker(flags)
    else:
        for pipe in (flags.is_watching, flags.all_ignore_signals, flags.is_exiting):
            pipe.close()


def _prepare_worker(flags: _Flags) -> None:
    flags.is_watching.writer.close()
    flags.is_exiting.writer.close()
    # Signals are held back until torch has set its handler, which would otherwise replace what is set here.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def start_following() -> None:
        if flags.is_watching.is_set():
            _ignore_stop_signals()
        threading.Thread(target=_follow_rank, args=(flags,), name="devshim-signals", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    compat.call_after_worker_sets_signal_handlers(start_following)


def _follow_rank(flags: _Flags) -> None:
    flags.is_watching.wait()
    _ignore_stop_signals()
    flags.all_ignore_signals.close()
    flags.is_exiting.wait()
    os._exit(0)


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:  # Python's own `signal.signal` works on the main thread only.
        ctypes.CDLL(None).signal(int(number), ctypes.c_void_p(signal.SIG_IGN))


@functools.cache
def follow_new_workers() -> None:
    """Call this before the workers start that a later `save(on_signal=True)` must protect."""
    register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
