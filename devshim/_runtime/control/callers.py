"""Tells the loop's calls from those of other threads and of signal handlers.

Those run at different moments on each rank, so one rank's could otherwise pair up with another rank's loop.
"""

import threading
from types import CodeType, FrameType

from ..._utils import compat
from ..._utils.errors import DevshimError
from ..._utils.frames import is_user_file
from ..._utils.platforms import signals_named
from .messages import FROM_SIGNAL_HANDLER, FROM_THREAD

_USUAL_SIGNALS = signals_named("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGHUP")


def describe_caller() -> str | None:
    """Return a line for `Call.details` that says who makes this call, or None for the main thread's ordinary code."""
    if threading.get_ident() != threading.main_thread().ident:
        return f"{FROM_THREAD} that runs {_outermost_user_function()}()"
    handlers = [code for number in _USUAL_SIGNALS if (code := _code_of(compat.signal_handler(number)))]
    frame: FrameType | None = compat.caller_frame() if handlers else None
    while frame is not None:
        if frame.f_code in handlers:
            return FROM_SIGNAL_HANDLER
        frame = frame.f_back
    return None


def _code_of(handler: object) -> CodeType | None:
    return getattr(getattr(handler, "func", handler), "__code__", None)  # `func` unwraps `functools.partial`.


def _outermost_user_function() -> str:
    name = "a library's function"
    frame: FrameType | None = compat.caller_frame()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            name = frame.f_code.co_name
        frame = frame.f_back
    return name


class CallLock:
    """Lets one caller at a time make a rank's collective calls. A caller may enter it again."""

    def __init__(self) -> None:
        self.caller: str | None = None  # What `describe_caller` says of the one who holds the lock.
        self.is_held_for_backward = False  # Autograd's threads then work for the holder, and may pass.
        self._lock = threading.RLock()
        self._depth = 0

    def __enter__(self) -> None:
        if self.is_held_for_backward and compat.is_in_backward_pass():
            return
        caller = describe_caller()
        self._lock.acquire()
        if self._depth > 0 and caller != self.caller:
            self._lock.release()
            raise DevshimError(
                "A signal handler made a collective call while this rank was in the middle of another. Only set a "
                "flag in the handler, and act on it in the loop. To save on a signal, use save(..., on_signal=True)."
            )
        self.caller = caller
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if not (self.is_held_for_backward and compat.is_in_backward_pass()):
            self._depth -= 1
            self._lock.release()
