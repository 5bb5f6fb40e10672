"""`breakpoint()` in a rank: pdb runs there, and reads its commands through the caller's `input()`.

That works on a terminal and in a notebook alike. The ranks take turns. One that steps keeps its turn, unless the step
takes long: it may then be waiting for a rank that is itself waiting for its turn.
"""

import inspect
import io
import pdb
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .._runtime import current_context
from .requests import RequestClient, send_to_worker

_STEP_SECONDS = 2.0


class ReadCommand(NamedTuple):
    """From a rank's pdb to the supervisor, which answers with a line, or with an empty text at the end of input."""

    output: str  # What pdb has written since the last time. Its last line is the prompt.


class Resumed(NamedTuple):
    """From a rank's pdb to the supervisor, when the program runs on."""

    output: str
    is_stepping: bool


def install_debugger(client: RequestClient) -> None:
    """Replace `pdb.set_trace` in a worker. `breakpoint()` calls that, unless PYTHONBREAKPOINT says otherwise."""

    def set_trace(*, header: str | None = None, commands: Iterable[str] = ()) -> None:
        debugger = _RankDebugger(client)
        if header is not None:
            debugger.message(header)
        debugger.cmdqueue += commands
        frame = inspect.currentframe()
        assert frame is not None
        debugger.set_trace(frame.f_back)

    pdb.set_trace = set_trace


class _Console(io.StringIO):
    """pdb's input and output. It keeps the output until pdb asks for a line."""

    def __init__(self, client: RequestClient) -> None:
        super().__init__()
        self._client = client

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        line: str = self._client.ask(ReadCommand(self.take_output()))
        return line

    def take_output(self) -> str:
        output = self.getvalue()
        self.seek(0)
        self.truncate()
        return output


class _RankDebugger(pdb.Pdb):
    def __init__(self, client: RequestClient) -> None:
        self._client = client
        self._console = _Console(client)
        self._is_stepping = True
        super().__init__(stdin=self._console, stdout=self._console, nosigint=True)
        self.prompt = f"[rank {current_context().outside_solo.rank}] (Pdb) "

    def interaction(self, *arguments: Any) -> None:
        self._is_stepping = True
        try:
            super().interaction(*arguments)
        finally:
            self._client.send(Resumed(self._console.take_output(), self._is_stepping))

    def set_continue(self) -> None:
        self._is_stepping = False
        super().set_continue()


class DebuggerPrompts:
    """The supervisor's side, which decides whose turn it is."""

    def __init__(self) -> None:
        self._waiting: dict[Connection, ReadCommand] = {}  # In the order of arrival.
        self._owner: Connection | None = None
        self._owner_keeps_turn_until = 0.0

    @property
    def is_in_use(self) -> bool:
        """Whether a rank is stopped in pdb, or runs one of its commands."""
        return bool(self._waiting) or self._is_turn_taken()

    def receive(self, connection: Connection, request: ReadCommand | Resumed) -> None:
        if isinstance(request, ReadCommand):
            self._waiting[connection] = request
            return
        print(request.output, end="", flush=True)
        if connection is self._owner and not request.is_stepping:
            self._owner = None

    def prompt_if_due(self) -> None:
        """Read one command, if the rank whose turn it is waits for one."""
        if self._waiting and self._owner not in self._waiting and not self._is_turn_taken():
            self._owner = next(iter(self._waiting))
        if self._owner is None or self._owner not in self._waiting:
            return
        output, newline, prompt = self._waiting.pop(self._owner).output.rpartition("\n")
        print(output, end=newline, flush=True)
        try:
            line = input(prompt) + "\n"
        except EOFError:
            line = ""
        send_to_worker(self._owner, line)
        self._owner_keeps_turn_until = time.monotonic() + _STEP_SECONDS

    def _is_turn_taken(self) -> bool:
        return self._owner is not None and time.monotonic() < self._owner_keeps_turn_until
