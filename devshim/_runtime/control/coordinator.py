"""The coordinator: one thread that receives every rank's request, compares them, and answers."""

import dataclasses
import functools
import pickle
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

from ..._utils.errors import DevshimError
from ..._utils.log import log_and_ignore, logger
from ..._utils.text import format_ranks
from . import reports, sockets
from .messages import ALL_RANKS, FINISHED, Request, Response

# After this long, one line says who waits for whom.
NOTICE_SECONDS = 60.0
_TICK_SECONDS = 0.1


@dataclasses.dataclass
class _PendingCall:
    """The requests with one sequence number, until every rank has sent its own."""

    started_at: float
    requests: dict[int, Request] = dataclasses.field(default_factory=dict)  # By rank.
    error: DevshimError | None = None  # Kept so that a rank that arrives later gets the same error.
    notice_was_printed: bool = False

    @property
    def first_request(self) -> Request:
        return next(iter(self.requests.values()))

    def describe_waiting_ranks(self) -> str:
        return f"{format_ranks(self.requests)} in {self.first_request.name} at {self.first_request.user_line}"


class Coordinator:
    """Serves the control channel, in `spawn`'s caller or else in rank 0. At first it listens on this node only.

    Args:
        world_size: The number of ranks.
        locate_ranks: Given by `spawn`'s supervisor, and returns a sentence on where each of these ranks is stuck.
            With a supervisor, a rank's death is left for it to report, since it knows the signal or the exit code.
    """

    def __init__(self, world_size: int, locate_ranks: Callable[[list[int]], list[str]] | None = None) -> None:
        self.world_size = world_size
        self.is_clock_stopped = False  # The supervisor sets this while a rank is in the debugger.
        self._locate_ranks = locate_ranks
        self._is_supervised = locate_ranks is not None
        self._connections: dict[int, Connection] = {}  # By rank.
        self._pending: dict[int, _PendingCall] = {}  # By sequence number.
        self._ended_ranks: set[int] = set()
        # Each registered socket has the function to call when it is readable. The one with none stops the thread.
        self._selector = selectors.DefaultSelector()
        self._stop_sender, stop_receiver = socket.socketpair()
        self._selector.register(stop_receiver, selectors.EVENT_READ)
        listener, self.address = sockets.listen_on_unix_socket(backlog=world_size)
        self._when_readable(listener, self._accept, listener)
        self._thread = threading.Thread(target=self._serve, name="devshim-coordinator", daemon=True)
        self._thread.start()

    def listen_for_other_nodes(self, host: str) -> None:
        """Open a TCP port too, and add it to `address`. `host` is this node's name."""
        listener = sockets.listen_on_tcp(backlog=self.world_size)
        self._when_readable(listener, self._accept, listener)
        self.address = self.address._replace(host=host, tcp_port=listener.getsockname()[1])

    def close(self) -> None:
        self._stop_sender.send(b"x")
        self._thread.join()
        self._stop_sender.close()
        sockets.remove_unix_socket(self.address)

    def _when_readable(self, source: socket.socket | Connection, handler: Callable[[Any], None], argument: Any) -> None:
        self._selector.register(source, selectors.EVENT_READ, functools.partial(handler, argument))

    def _serve(self) -> None:
        try:
            while True:
                for key, _ in self._selector.select(_TICK_SECONDS if self._pending else None):
                    if key.data is None:
                        return
                    key.data()
                self._check_deadlines()
        finally:
            for key in list(self._selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        peer, _ = listener.accept()
        self._when_readable(peer, self._admit, peer)

    def _admit(self, peer: socket.socket) -> None:
        self._selector.unregister(peer)
        with peer, log_and_ignore("admit a peer to the control channel", OSError):
            rank = sockets.read_greeting(peer, self.address)
            if rank < self.world_size and rank not in self._connections:
                self._connections[rank] = sockets.welcome(peer)
                self._when_readable(self._connections[rank], self._receive, rank)

    def _receive(self, rank: int) -> None:
        connection = self._connections[rank]
        try:
            message = pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):
            self._selector.unregister(connection)
            connection.close()
            if not self._is_supervised:
                self._handle_ended_rank(rank)
            return
        if message is None:
            self._handle_ended_rank(rank)
        else:
            self._handle_request(rank, Request._make(message))

    def _handle_ended_rank(self, rank: int) -> None:
        self._ended_ranks.add(rank)
        for pending in self._pending.values():
            if pending.error is None and rank not in pending.requests:
                self._fail_with_mismatch(pending)

    def _handle_request(self, rank: int, request: Request) -> None:
        number = request.sequence_number
        if number not in self._pending:
            self._pending[number] = _PendingCall(time.monotonic())
        pending = self._pending[number]
        pending.requests[rank] = request
        all_arrived = len(pending.requests) == self.world_size
        if pending.error is not None:
            self._respond([rank], number, pending.error)
        elif self._ended_ranks or request.call != pending.first_request.call:
            self._fail_with_mismatch(pending)
        elif all_arrived:
            self._deliver_payloads(number, pending)
        if all_arrived:
            del self._pending[number]

    def _deliver_payloads(self, number: int, pending: _PendingCall) -> None:
        by_recipient: dict[int, dict[int, bytes]] = {}
        for sender, request in pending.requests.items():
            for recipient, payload in request.payloads.items():
                by_recipient.setdefault(recipient, {})[sender] = payload
        for_all_ranks = by_recipient.pop(ALL_RANKS, {})
        # Most ranks get the same response, which is pickled once. A sender doesn't get its own payload back.
        special_ranks = by_recipient.keys() | for_all_ranks.keys() | {0}
        self._respond([rank for rank in range(self.world_size) if rank not in special_ranks], number, for_all_ranks)
        # Rank 0 comes last: this thread may run in its process, which may exit as soon as it has its response.
        for rank in sorted(special_ranks, reverse=True):
            from_others = {sender: payload for sender, payload in for_all_ranks.items() if sender != rank}
            self._respond([rank], number, from_others | by_recipient.get(rank, {}))

    def _fail_with_mismatch(self, pending: _PendingCall) -> None:
        error = reports.mismatch_error(pending.requests, self._ended_ranks, may_have_failed=not self._is_supervised)
        self._fail(pending, error)

    def _fail(self, pending: _PendingCall, error: DevshimError) -> None:
        pending.error = error
        self._respond(sorted(pending.requests, reverse=True), pending.first_request.sequence_number, error)

    def _respond(self, ranks: Iterable[int], number: int, response: Response) -> None:
        message = None
        for rank in ranks:
            message = message or pickle.dumps((number, response))
            try:
                self._connections[rank].send_bytes(message)
            except OSError as error:  # A dead rank is reported when its connection is next read.
                logger.debug("Could not respond to rank %d: %r", rank, error)

    def _check_deadlines(self) -> None:
        for pending in self._pending.values():
            if pending.error is not None or pending.first_request.name == FINISHED:
                continue
            if self.is_clock_stopped:
                pending.started_at = time.monotonic()
            waited = time.monotonic() - pending.started_at
            if waited >= pending.first_request.timeout:
                self._fail_with_timeout(pending)
            elif waited >= NOTICE_SECONDS and not pending.notice_was_printed:
                pending.notice_was_printed = True
                missing = format_ranks(self._missing_ranks(pending))
                notice = f"devshim: {pending.describe_waiting_ranks()}: waiting for {missing} for {waited:.0f} s\n"
                print(notice, end="", file=sys.stderr, flush=True)  # One write, so that no other output splits it.

    def _fail_with_timeout(self, pending: _PendingCall) -> None:
        missing = self._missing_ranks(pending)
        locations = self._locate_ranks(missing) if self._locate_ranks else []
        timeout = pending.first_request.timeout
        self._fail(pending, reports.late_ranks_error(missing, timeout, pending.describe_waiting_ranks(), locations))

    def _missing_ranks(self, pending: _PendingCall) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in pending.requests]
