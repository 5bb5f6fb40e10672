"""Records what the program prints and logs. None of it reaches the terminal."""

import inspect
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, TextIO

from ...._utils.frames import is_devshim_file, is_user_file, user_line
from ...._utils.log import log_and_ignore
from ..events import Fact, Printed, output_file
from .journal import Journal

_MAX_LINES = 10_000


class OutputWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._num_lines = 0
        self._unfinished_line = ""

    def install(self) -> None:
        journal = self._journal
        log = os.open(output_file(journal.plan.folder, journal.context.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ["PYTHONBREAKPOINT"] = "0"
        logging.root.handlers.clear()  # They lead to the caller, and would make `basicConfig` do nothing.
        if journal.context.rank == 0:
            sys.stdout = _WatchedStream(sys.stdout, self._note_text)
            sys.stderr = _WatchedStream(sys.stderr, self._note_text)
            self._watch_logging()

    def _note_text(self, text: str) -> None:
        writer = _find_writer()
        if writer == "progress bar" and self._journal.has_begun_training:
            self._journal.observe(Fact.PROGRESS_BAR)
        elif writer == "program":
            ending = "\n" if "\r" in text else ""  # A line that is written over gets no newline.
            *lines, self._unfinished_line = re.split(r"[\r\n]", self._unfinished_line + text + ending)
            for line in filter(str.strip, lines):
                self._record(line)

    def _record(self, text: str) -> None:
        # What comes before training describes the setup, which is meant to differ.
        if self._journal.has_begun_training or self._journal.batch_sizes:
            self._num_lines += 1
            if self._num_lines <= _MAX_LINES:
                self._journal.write(Printed(self._journal.num_updates, user_line(), text))

    def _watch_logging(self) -> None:
        make_record = logging.getLogRecordFactory()

        def make_watched_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make_record(*args, **kwargs)
            if is_user_file(record.pathname):
                with log_and_ignore("format a log record, which its handler will report", Exception):
                    self._record(record.getMessage())
            return record

        logging.setLogRecordFactory(make_watched_record)


class _WatchedStream:
    def __init__(self, stream: TextIO, on_text: Callable[[str], None]) -> None:
        self._stream = stream
        self._on_text = on_text

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._on_text(text)
        return self._stream.write(text)


def _find_writer() -> Literal["program", "progress bar", "other"]:
    """Warnings and devshim's notices are not the program's. Log records are recorded before they are formatted."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        code = frame.f_code
        if package in ("tqdm", "rich"):
            is_tqdm_write = code.co_name == "write" and code.co_varnames[0] == "cls"
            return "program" if is_tqdm_write else "progress bar"
        if package in ("logging", "warnings", "_py_warnings", "traceback"):
            return "other"
        if is_user_file(code.co_filename):
            return "program"
        if is_devshim_file(code.co_filename) and code.co_filename != __file__:
            return "program" if code.co_name == "print" else "other"
    return "other"
