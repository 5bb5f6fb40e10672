"""The connections between the workers and the supervisor. `messages.py` has most of what they carry.

Each thread and each DataLoader worker opens a connection of its own when it first needs one. So messages never
interleave, and an answer reaches whoever asked.
"""

import os
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from .._runtime.control import Address, sockets
from .._utils.log import log_and_ignore

_BACKLOG = 1024


class RequestClient(threading.local):
    """A worker's side."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._connection_by_pid: dict[int, Connection] = {}  # A forked child must not use its parent's.

    def send(self, request: object) -> None:
        """Send a request that has no answer."""
        self._connect().send(request)

    def ask(self, request: object) -> Any:
        """Send a request, and wait for its answer."""
        self.send(request)
        return self._connect().recv()

    def wait_for_answer(self, seconds: float | None) -> bool:
        """Return whether an answer has come, and leave it unread."""
        return self._connect().poll(seconds)

    def _connect(self) -> Connection:
        pid = os.getpid()
        if pid not in self._connection_by_pid:
            self._connection_by_pid[pid] = sockets.connect(self._address, rank=0)  # The server ignores the rank.
        return self._connection_by_pid[pid]


class RequestServer:
    """The supervisor's side. As for the control channel, only this user's processes of this launch can connect."""

    def __init__(self) -> None:
        self._listener, self.address = sockets.listen_on_unix_socket(_BACKLOG)
        self._connections: list[Connection] = []

    def sources(self) -> list[Any]:
        """Return what to wait on. Pass one that is readable to `receive`."""
        return [self._listener, *self._connections]

    def receive(self, source: Any) -> Any:
        """Return the next request, or None if the source only had a client's arrival or end to report."""
        if source is self._listener:
            peer, _ = self._listener.accept()
            with peer, log_and_ignore("admit a rank's connection for requests", OSError):
                sockets.read_greeting(peer, self.address)
                self._connections.append(sockets.welcome(peer))
            return None
        try:
            return source.recv()
        except (EOFError, OSError):
            self._connections.remove(source)
            source.close()
            return None

    def unread_requests(self) -> Iterator[Any]:
        """Yield what the workers sent before they ended."""
        for connection in list(self._connections):
            while not connection.closed and connection.poll():
                yield self.receive(connection)

    def close(self) -> None:
        for source in self.sources():
            source.close()
        sockets.remove_unix_socket(self.address)


def send_to_worker(connection: Connection, message: object) -> None:
    with log_and_ignore("reach a worker, whose exit the reaper will report", OSError):
        connection.send(message)
