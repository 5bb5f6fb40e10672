"""Counts the graphs that the user's code compiles and runs, without those that the checks themselves cause."""

import contextlib
import threading
from collections.abc import Iterator

from ..._backends import Backend, GraphCounts
from ..._utils import compat


class _UserGraphCounter:
    """The backend's counts cover the whole process, so replica threads share one instance of this."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_checks_running = 0
        self._last_seen = GraphCounts()
        self._of_user = GraphCounts()

    def counts(self, backend: Backend) -> GraphCounts:
        with self._lock:
            self._catch_up(backend)
            return self._of_user

    @contextlib.contextmanager
    def excluding(self, backend: Backend) -> Iterator[None]:
        """Run a check's own work, which is neither counted nor checked."""
        with self._lock:
            self._catch_up(backend)
            self._num_checks_running += 1
        try:
            with compat.disable_torch_function():
                yield
        finally:
            with self._lock:
                self._catch_up(backend)
                self._num_checks_running -= 1

    def _catch_up(self, backend: Backend) -> None:
        """Add the graphs since the last look to the user's, unless a check was running."""
        if not backend.is_lazy:
            return
        now = backend.graph_counts()
        if self._num_checks_running == 0:
            self._of_user = GraphCounts(
                compiles=self._of_user.compiles + now.compiles - self._last_seen.compiles,
                executions=self._of_user.executions + now.executions - self._last_seen.executions,
            )
        self._last_seen = now


USER_GRAPHS = _UserGraphCounter()
