"""Ends a process without Python's own teardown, and without losing what that would have written."""

import gc
import io
import os
import sys
from typing import NoReturn

from .._utils import compat
from .._utils.log import log_and_ignore

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def exit_at_once(code: int) -> NoReturn:
    """Join the threads, run the `atexit` functions, flush the files, and exit. Tearing down torch's modules is slow."""
    with log_and_ignore("run the exit handlers", Exception):
        compat.run_exit_handlers()
        flush_open_files()
    os._exit(code)


def flush_open_files() -> None:
    """Flush the files that the program never closed. Python keeps no list of them, other than the collector's."""
    sys.stdout.flush()
    sys.stderr.flush()
    for candidate in gc.get_objects():  # In a rank these are few, since the fork server has frozen its own.
        if issubclass(type(candidate), _BUFFERED_FILES):
            with log_and_ignore("flush a file, which may be closed", OSError, ValueError):
                candidate.flush()
