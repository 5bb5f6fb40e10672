"""Notices SIGTERM and SIGUSR1, for `save(on_signal=True)`. A handler only sets a flag."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
EXIT_CODE = 143

_received: list[int] = []


class StoppedBySignal(SystemExit):
    """Ends a rank once its checkpoint is written. The launcher then ends the program with the same code."""

    def __init__(self) -> None:
        super().__init__(EXIT_CODE)


def watch_stop_signals() -> None:
    """From now on, a stop signal only sets the flag. Calling this again is cheap."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: _received.append(number))


def received_stop_signal() -> int | None:
    """Return the first stop signal that this process got since it began to watch."""
    return _received[0] if _received else None
