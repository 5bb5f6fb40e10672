"""Records what the program prints and logs, and devshim's warnings. None of it reaches the terminal."""

import inspect
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, TextIO

from ...._utils.errors import DevshimWarning
from ...._utils.frames import is_devshim_file, is_user_file, user_line
from ...._utils.log import log_and_ignore
from ..events import Printed, Warned, output_file
from .journal import Journal

_MAX_LINES = 10_000
_CLOCK_SPEED = 20


class OutputWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._num_lines = 0

    def install(self) -> None:
        journal = self._journal
        log = os.open(output_file(journal.plan.folder, journal.context.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ["PYTHONBREAKPOINT"] = "0"
        logging.root.handlers.clear()  # They lead to the caller, and would make `basicConfig` do nothing.
        self._watch_warnings()
        if journal.context.rank == 0:
            sys.stdout = _WatchedStream(sys.stdout, self._record)
            sys.stderr = _WatchedStream(sys.stderr, self._record)
            self._watch_logging()

    def _record(self, text: str) -> None:
        # What comes before training describes the setup, which is meant to differ.
        if self._journal.has_begun_training or self._journal.batch_sizes:
            self._num_lines += 1
            if self._num_lines <= _MAX_LINES:
                self._journal.write(Printed(self._journal.step, user_line(), text))

    def _watch_logging(self) -> None:
        make_record = logging.getLogRecordFactory()

        def make_watched_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make_record(*args, **kwargs)
            if is_user_file(record.pathname):
                with log_and_ignore("format a log record, which its handler will report", Exception):
                    self._record(record.getMessage())
            return record

        logging.setLogRecordFactory(make_watched_record)

    def _watch_warnings(self) -> None:
        """Many programs turn all warnings off, so devshim's are taken before any filter sees them."""
        warn = warnings.warn

        def watched_warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
            if category is DevshimWarning:
                self._journal.write(Warned(user_line(), str(message)))
            else:
                warn(message, category, stacklevel + 1, *args, **kwargs)

        warnings.warn = watched_warn


class _WatchedStream:
    """Passes each whole line that the program's own code writes to `on_line`."""

    def __init__(self, stream: TextIO, on_line: Callable[[str], None]) -> None:
        self._stream = stream
        self._on_line = on_line
        self._unfinished = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if _is_written_by_program():
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in lines:
                if line.strip() and "\r" not in line:  # A line that is written over is a progress bar.
                    self._on_line(line)
        return self._stream.write(text)


def _is_written_by_program() -> bool:
    """Progress bars, warnings and devshim's notices are not. Log records are recorded before they are formatted."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        name = frame.f_code.co_name
        if package == "tqdm":
            return name == "write" and frame.f_code.co_varnames[0] == "cls"  # This is `tqdm.write`.
        if package in ("logging", "warnings", "_py_warnings", "traceback", "rich"):
            return False
        if is_user_file(frame.f_code.co_filename):
            return True
        if is_devshim_file(frame.f_code.co_filename) and frame.f_code.co_filename != __file__:
            return name == "print"
    return False


def speed_up_clocks() -> None:
    """Make the user's clocks run fast, so that every number that comes from one differs from the reference's."""
    for name in ("time", "perf_counter", "monotonic", "process_time"):
        for clock_name in (name, f"{name}_ns"):
            setattr(time, clock_name, staticmethod(_fast_clock(getattr(time, clock_name))))


def _fast_clock(clock: Callable[[], float]) -> Callable[[], float]:
    start = clock()

    def read() -> float:
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        filename = caller.f_code.co_filename if caller else ""
        # Installed packages keep the true time, since they may have timeouts.
        is_program = is_user_file(filename) and "-packages" not in filename
        return start + (clock() - start) * _CLOCK_SPEED if is_program else clock()

    return read
