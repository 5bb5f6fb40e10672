"""The thread behind `save(wait=False)`. It only writes a file, and never communicates with other ranks."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

from .._runtime import RankContext
from .._runtime.exiting import exit_at_once
from .._runtime.hooks import BackgroundWork
from .._utils import compat
from .._utils.errors import CheckpointError
from .._utils.log import log_and_ignore
from . import storage


class BackgroundWriter:
    """One rank's write in progress. There is at most one."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: CheckpointError | None = None
        self._process_id: int | None = None

    def start(self, context: RankContext, contents: Any, path: str) -> None:
        """Start writing `contents`, which nothing else may change. The last write must have been waited for."""
        if self._process_id is None:
            context.state(BackgroundWork).waits.append(self.wait)
            compat.call_before_threads_shut_down(self._wait_at_exit)
        self._process_id = os.getpid()
        if not storage.is_url(path):
            path = os.path.join(os.getcwd(), path)  # The program may change its folder in the meantime.
        if marker := context.state(BackgroundWork).marker:
            with log_and_ignore("tell the supervisor of the write", OSError):
                marker.touch()
        arguments = (contents, path, marker)
        self._thread = threading.Thread(target=self._write, args=arguments, name="devshim-save", daemon=True)
        self._thread.start()

    def _write(self, contents: Any, path: str, marker: Path | None) -> None:
        try:
            storage.write(contents, path)
        except Exception as error:
            self._error = CheckpointError(f"An earlier save(wait=False) failed. {error}")
            self._error.__cause__ = error.__cause__
        if marker:
            marker.unlink(missing_ok=True)

    def has_failed(self) -> bool:
        return self._error is not None

    def finish(self) -> CheckpointError | None:
        """Wait for the write, and return its error if it failed. Each error is given once."""
        if self._thread is None or self._process_id != os.getpid():  # A forked child has no part in the write.
            return None
        self._thread.join()
        error, self._thread, self._error = self._error, None, None
        return error

    def wait(self) -> None:
        if error := self.finish():
            raise error

    def _wait_at_exit(self) -> None:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
            return  # Ctrl-C ends a script at once.
        if error := self.finish():
            print(f"devshim.CheckpointError: {error}", file=sys.stderr)
            exit_at_once(1)  # Nothing else can still change the exit code.
