"""What Windows lacks. devshim runs there as one rank, so that a library can depend on it."""

import os
import signal
import sys
from collections.abc import Callable

from .errors import BackendError


def refuse_windows(what: str) -> None:
    if sys.platform == "win32":
        raise BackendError(
            f"{what} needs Linux or macOS. On Windows, devshim runs as one rank: start the script with `python`, and "
            "call your function directly. For more, use WSL."
        )


def signals_named(*names: str) -> tuple[signal.Signals, ...]:
    """Return those of these signals that this system has."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


def register_at_fork(**callbacks: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**callbacks)
