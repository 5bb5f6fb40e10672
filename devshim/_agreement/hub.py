"""The thread that hears every rank's call and answers them all."""

import contextlib
import dataclasses
import hmac
import pickle
import secrets
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

from .._errors import DevshimError, RankTimeout
from .messages import EVERYONE, FINISHED, TOKEN_BYTES, Address, Arrival, mismatch, name_ranks

NOTICE_SECONDS = 60.0
_CLOCK_SECONDS = 0.1


@dataclasses.dataclass
class _Round:
    """One collective call. A failed round is kept, so that late ranks get the same verdict."""

    began: float
    arrivals: dict[int, Arrival] = dataclasses.field(default_factory=dict)
    verdict: DevshimError | None = None
    noticed: bool = False

    @property
    def first(self) -> Arrival:
        return next(iter(self.arrivals.values()))

    def waiting(self) -> str:
        return f"{name_ranks(self.arrivals)} in {self.first.name} at {self.first.line}"


class Hub:
    """Serves `size` ranks. It runs in `spawn`'s caller, or else in rank 0.

    `public_host` is this host's name for ranks on other hosts. Without it, only this host can connect.
    `locate` comes from a supervisor: it says where ranks are stuck, and deaths are then its to report.
    """

    def __init__(
        self, size: int, public_host: str | None = None, locate: Callable[[list[int]], list[str]] | None = None
    ) -> None:
        self.size, self._locate = size, locate
        self._listener, self.address = _listen(public_host, size)
        self._connections: dict[int, Connection] = {}
        self._rounds: dict[int, _Round] = {}
        self._ended: set[int] = set()
        self._stop, self._stopped = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._stopped, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="devshim-hub", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.send(b"x")
        self._thread.join()
        self._stop.close()

    def _serve(self) -> None:
        try:
            while True:
                for key, _ in self._selector.select(_CLOCK_SECONDS if self._rounds else None):
                    if key.data is None:
                        return
                    key.data()
                self._watch_the_clock()
        finally:
            for key in list(self._selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._selector.close()

    def _accept(self) -> None:
        newcomer, _ = self._listener.accept()
        if newcomer.family != getattr(socket, "AF_UNIX", None):
            newcomer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector.register(newcomer, selectors.EVENT_READ, lambda: self._greet(newcomer))

    def _greet(self, newcomer: socket.socket) -> None:
        """Admits a rank that knows the token. Nothing is unpickled from anyone else."""
        self._selector.unregister(newcomer)
        with newcomer, contextlib.suppress(OSError):
            greeting = newcomer.recv(TOKEN_BYTES + 4)
            token, rank = greeting[:TOKEN_BYTES], int.from_bytes(greeting[TOKEN_BYTES:], "big")
            if hmac.compare_digest(token, bytes.fromhex(self.address.token)) and rank not in self._connections:
                newcomer.setblocking(True)
                newcomer.sendall(b"k")
                self._connections[rank] = Connection(newcomer.detach())
                self._selector.register(self._connections[rank], selectors.EVENT_READ, lambda: self._hear(rank))

    def _hear(self, rank: int) -> None:
        connection = self._connections[rank]
        try:
            message = pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):
            self._selector.unregister(connection)
            connection.close()
            if self._locate is None:
                self._end(rank)
            return
        if message is None:
            self._end(rank)
        else:
            self._arrive(rank, message[0], Arrival._make(message[1:]))

    def _end(self, rank: int) -> None:
        self._ended.add(rank)
        for number, round_ in self._rounds.items():
            if round_.verdict is None and rank not in round_.arrivals:
                self._fail(number, self._mismatch(round_))

    def _arrive(self, rank: int, number: int, arrival: Arrival) -> None:
        round_ = self._rounds.get(number) or self._rounds.setdefault(number, _Round(time.monotonic()))
        round_.arrivals[rank] = arrival
        if round_.verdict is not None:
            self._send([rank], number, round_.verdict)
        elif self._ended or arrival[:2] != round_.first[:2]:
            self._fail(number, self._mismatch(round_))
        elif len(round_.arrivals) == self.size:
            self._deliver(number, round_)
        if len(round_.arrivals) == self.size:
            del self._rounds[number]

    def _mismatch(self, round_: _Round) -> DevshimError:
        return mismatch(round_.arrivals, self._ended, cleanly=self._locate is not None)

    def _deliver(self, number: int, round_: _Round) -> None:
        boxes: dict[int, dict[int, bytes]] = {}
        for sender, arrival in round_.arrivals.items():
            for recipient, letter in arrival.mail.items():
                boxes.setdefault(recipient, {})[sender] = letter
        common = boxes.pop(EVERYONE, {})
        # Rank 0 comes last: it may hold this thread, and exit as soon as it has its answer.
        special = boxes.keys() | common.keys() | {0}
        self._send([rank for rank in range(self.size) if rank not in special], number, common)
        for rank in sorted(special, reverse=True):
            others = {sender: letter for sender, letter in common.items() if sender != rank}
            self._send([rank], number, others | boxes.get(rank, {}))

    def _fail(self, number: int, verdict: DevshimError) -> None:
        self._rounds[number].verdict = verdict
        self._send(sorted(self._rounds[number].arrivals, reverse=True), number, verdict)

    def _send(self, ranks: Iterable[int], number: int, answer: object) -> None:
        message = b""
        for rank in ranks:
            message = message or pickle.dumps((number, answer))
            with contextlib.suppress(OSError):  # a dead rank is noticed when its connection is read
                self._connections[rank].send_bytes(message)

    def _watch_the_clock(self) -> None:
        for number, round_ in self._rounds.items():
            waited, timeout = time.monotonic() - round_.began, round_.first.timeout
            due = waited >= timeout or (waited >= NOTICE_SECONDS and not round_.noticed)
            if not due or round_.verdict or round_.first.name == FINISHED:
                continue
            missing = [rank for rank in range(self.size) if rank not in round_.arrivals]
            if waited >= timeout:
                lines = [
                    f"{name_ranks(missing).capitalize()} did not arrive within {timeout:g} s. "
                    f"Waiting: {round_.waiting()}.",
                    *(self._locate(missing) if self._locate else ()),
                    "If that work is meant to take this long, pass a larger timeout= to spawn().",
                ]
                self._fail(number, RankTimeout("\n".join(lines)))
            else:
                round_.noticed = True
                notice = f"devshim: {round_.waiting()}: waiting for {name_ranks(missing)} for {waited:.0f} s\n"
                print(notice, end="", file=sys.stderr, flush=True)


def _listen(public_host: str | None, backlog: int) -> tuple[socket.socket, Address]:
    token = secrets.token_hex(TOKEN_BYTES)
    if public_host is None and sys.platform == "linux":
        name = f"\0devshim-{secrets.token_hex(8)}"  # abstract, so it leaves no file
        return socket.create_server(name, family=socket.AF_UNIX, backlog=backlog), Address(name, 0, token)
    both = public_host is not None and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        ("" if public_host else "127.0.0.1", 0),
        family=socket.AF_INET6 if both else socket.AF_INET,
        backlog=backlog,
        dualstack_ipv6=both,
    )
    return listener, Address(public_host or "127.0.0.1", listener.getsockname()[1], token)
