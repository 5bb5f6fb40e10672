"""A rank's side of the agreement."""

import os
import pickle
import select
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from .._errors import DevshimError, RankTimeout
from .._frames import user_line
from .messages import EVERYONE, FINISHED, Address, Arrival, Call, mismatch

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_TIMEOUT = 1800.0
# Up to this many ranks, sending everything to everyone beats a second trip through rank 0.
_FEW_RANKS = 4
# The hub's verdict says more than a rank's own clock can, so it gets this long to come first.
_GRACE_SECONDS = 10.0


class Link:
    """The ways to pass plain Python values between ranks. This base class is the world of one."""

    rank = 0
    size = 1
    timeout = DEFAULT_TIMEOUT

    def exchange(self, call: Call, mail: dict[int, Any]) -> dict[int, Any]:
        """Agrees on `call`, sends `mail` by recipient, and returns this rank's mail by sender."""
        return dict(enumerate(mail.values()))

    def meet(self, call: Call) -> None:
        self.exchange(call, {})

    def share(self, call: Call, value: T) -> list[T]:
        """Every rank's value."""
        received = self.exchange(call, {EVERYONE: value})
        return [received[rank] for rank in range(self.size)]

    def tell(self, call: Call, value: Any, source: int = 0) -> Any:
        """The source's value."""
        return self.exchange(call, {EVERYONE: value} if self.rank == source else {})[source]

    def deal(self, call: Call, hands: Sequence[T]) -> T:
        """This rank's entry in rank 0's `hands`. The others pass an empty sequence."""
        hand: T = self.exchange(call, dict(enumerate(hands)))[0]
        return hand

    def fold(self, call: Call, value: T, combine: Callable[[list[T]], R]) -> R:
        """`combine` of every rank's value, with traffic that grows no faster than the world."""
        if self.size <= _FEW_RANKS:
            return combine(self.share(call, value))
        received = self.exchange(call, {0: value})
        result = combine([received[rank] for rank in range(self.size)]) if self.rank == 0 else None
        folded: R = self.tell(Call(call.name), result)
        return folded


class SocketLink(Link):
    """A connection to the hub. `absent` names ranks that are known to have ended without ever connecting."""

    def __init__(self, address: Address, rank: int, size: int, absent: Callable[[], list[int]] = list) -> None:
        self.rank, self.size = rank, size
        self._absent = absent
        self._round = 0
        self._connection = _connect(address, rank)
        self._poller = select.poll()  # `Connection.poll` would build a new one on every call
        self._poller.register(self._connection, select.POLLIN)
        _OPEN.add(self)

    def exchange(self, call: Call, mail: dict[int, Any]) -> dict[int, Any]:
        if self._connection.closed:
            raise DevshimError(
                f"{call.name} needs every rank, but was called in a rank's child process or after its end. "
                "Call it from the loop, not from a dataset or a collate_fn."
            )
        self._round += 1
        letters = {recipient: pickle.dumps(letter, 5) for recipient, letter in mail.items()}
        arrival = Arrival(call.name, call.details, user_line(), self.timeout, letters)
        try:
            self._connection.send_bytes(pickle.dumps((self._round, *arrival), 5))
            answer = self._await_answer(arrival)
        except (EOFError, ConnectionError):
            raise mismatch({self.rank: arrival}, ended=[0], cleanly=False) from None
        if isinstance(answer, DevshimError):
            raise answer
        self._absent = list  # every rank has connected
        if EVERYONE in letters:  # the hub does not send a rank's own letter back
            answer[self.rank] = letters[EVERYONE]
        return {sender: pickle.loads(letter) for sender, letter in answer.items()}

    def _await_answer(self, arrival: Arrival) -> dict[int, bytes] | DevshimError:
        deadline = time.monotonic() + self.timeout + _GRACE_SECONDS
        while True:
            if self._poller.poll(500):
                number, answer = pickle.loads(self._connection.recv_bytes())
                if number == self._round:  # an interrupted call may have left its answer behind
                    return answer  # type: ignore[no-any-return]
            elif absent := self._absent():
                return mismatch({self.rank: arrival}, ended=absent)
            elif time.monotonic() > deadline and arrival.name != FINISHED:
                return silence(self.rank, self.timeout)

    def finish(self) -> None:
        """Tells the hub that this rank will make no more calls."""
        self._connection.send_bytes(pickle.dumps(None))
        self.close()

    def close(self) -> None:
        self._connection.close()


def silence(rank: int, timeout: float) -> RankTimeout:
    return RankTimeout(
        f"Rank 0 did not answer within {timeout:g} s. Waiting: rank {rank} at {user_line()}. "
        "Check that rank 0 is running, makes the same call, and can be reached from this host."
    )


def _connect(address: Address, rank: int) -> Connection:
    if address.port:
        peer = socket.create_connection((address.host, address.port), timeout=_GRACE_SECONDS)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    else:
        peer = socket.socket(socket.AF_UNIX)
    with peer:
        peer.setblocking(True)
        if not address.port:
            peer.connect(address.host)
        peer.sendall(bytes.fromhex(address.token) + rank.to_bytes(4, "big"))
        if not peer.recv(1):
            raise ConnectionRefusedError("the hub belongs to another run")
        return Connection(peer.detach())


def _close_in_child() -> None:
    # A loader worker that held a rank's socket open would hide that rank's end from the hub.
    for link in _OPEN:
        link.close()


_OPEN: weakref.WeakSet[SocketLink] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
