"""A rank's end of the control channel."""

import abc
import functools
import pickle
import select
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..._backends import LOOPBACK_ADDRESS
from ..._utils.errors import DevshimError
from ..._utils.frames import user_line
from ..._utils.log import log_and_ignore
from ..._utils.platforms import register_at_fork
from . import reports, sockets
from .callers import CallLock
from .messages import ALL_RANKS, FINISHED, Call, Request, Response

T = TypeVar("T")
Result = TypeVar("Result")

DEFAULT_TIMEOUT = 1800.0
# Up to this many ranks, sending every value to every rank is faster than a second exchange through rank 0.
_MAX_RANKS_FOR_ONE_EXCHANGE = 4
# The coordinator's timeout error says more than a rank's own can, so it gets this much longer to arrive.
_GRACE_SECONDS = 10.0
_POLL_MILLISECONDS = 200


class ControlChannel(abc.ABC):
    """Collectives on small Python values. Each also checks that all ranks passed the same `Call`.

    They raise `MismatchError` if the ranks didn't, and `RankTimeout` after `timeout` seconds.
    """

    timeout = DEFAULT_TIMEOUT
    route: sockets.Route | None = None

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.lock = CallLock()
        # These send what other ranks may be waiting for outside this channel.
        self.before_next_call: list[Callable[[], object]] = []
        # Added to the next call's details, so that it matches only if all ranks have the same to tell.
        self.details_for_next_call: tuple[str, ...] = ()

    @abc.abstractmethod
    def _send_and_receive(self, call: Call, payloads: dict[int, Any]) -> dict[int, Any]:
        """Send a request, and wait for its response."""

    def exchange(self, call: Call, payloads: dict[int, Any]) -> dict[int, Any]:
        """Agree on `call`. `payloads` is keyed by recipient, and the result holds what this rank got, by sender."""
        with self.lock:
            while self.before_next_call:
                self.before_next_call.pop(0)()
            if self.lock.caller or self.details_for_next_call:
                caller = (self.lock.caller,) if self.lock.caller and call.name != FINISHED else ()
                history = self.details_for_next_call
                self.details_for_next_call = ()
                call = Call(call.name, (*caller, *history, *call.details))
            return self._send_and_receive(call, payloads)

    def barrier(self, call: Call) -> None:
        self.exchange(call, {})

    def all_gather(self, call: Call, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        received = self.exchange(call, {ALL_RANKS: value})
        return [received[rank] for rank in range(self.world_size)]

    def broadcast(self, call: Call, value: Any, src: int = 0) -> Any:
        """Return rank `src`'s value."""
        payloads = {ALL_RANKS: value} if self.rank == src else {}
        return self.exchange(call, payloads)[src]

    def scatter(self, call: Call, values: Sequence[T]) -> T:
        """Return this rank's entry of rank 0's `values`. The other ranks pass an empty sequence."""
        value: T = self.exchange(call, dict(enumerate(values)))[0]
        return value

    def all_reduce(self, call: Call, value: T, combine: Callable[[list[T]], Result]) -> Result:
        """Return `combine` of the list of every rank's value. The traffic grows no faster than the world."""
        if self.world_size <= _MAX_RANKS_FOR_ONE_EXCHANGE:
            return combine(self.all_gather(call, value))
        with self.lock:
            received = self.exchange(call, {0: value})
            combined = combine([received[rank] for rank in range(self.world_size)]) if self.rank == 0 else None
            result: Result = self.broadcast(Call(call.name), combined)
            return result

    def node_address(self) -> str:
        """Return this node's IP address on the network over which the ranks have connected. All must call this."""
        routes = [route for route in self.all_gather(Call("connecting"), self.route) if route is not None]
        if self.route is not None:
            return self.route.own_ip
        return routes[0].coordinator_ip if routes else LOOPBACK_ADDRESS


class SingleRankChannel(ControlChannel):
    """The channel of a world of one, which sends nothing."""

    def __init__(self) -> None:
        super().__init__(rank=0, world_size=1)

    def _send_and_receive(self, call: Call, payloads: dict[int, Any]) -> dict[int, Any]:
        return dict(enumerate(payloads.values()))  # There is at most one, and it is from rank 0.

    exchange = _send_and_receive

    def all_reduce(self, call: Call, value: T, combine: Callable[[list[T]], Result]) -> Result:
        return combine([value])


class CoordinatorChannel(ControlChannel):
    """A connection to the coordinator.

    Args:
        address: Where the coordinator listens.
        rank: This rank's number.
        world_size: The number of ranks.
        poll_rendezvous: Called now and then while this rank waits, until all ranks have connected. It returns the
            ranks that have exited without ever connecting, of which the coordinator can't know.
        is_supervised: Whether the coordinator runs in `spawn`'s caller. It then keeps the time alone.
    """

    def __init__(
        self,
        address: sockets.Address,
        rank: int,
        world_size: int,
        poll_rendezvous: Callable[[], list[int]] | None = None,
        is_supervised: bool = False,
    ) -> None:
        super().__init__(rank, world_size)
        self._is_supervised = is_supervised
        self._poll_rendezvous = poll_rendezvous
        self._sequence_number = 0
        self._connection = sockets.connect(address, rank)
        self.route = sockets.route_of(self._connection)
        self._poller = select.poll()  # `Connection.poll` would build a new one on every call.
        self._poller.register(self._connection, select.POLLIN)
        _prepare_for_fork()
        _open_channels.add(self)

    def _send_and_receive(self, call: Call, payloads: dict[int, Any]) -> dict[int, Any]:
        if self._connection.closed:
            raise DevshimError(
                f"{call.name} needs every rank, but was called in a rank's child process or after its end. "
                "Call it from the loop, not from a dataset or a collate_fn."
            )
        self._sequence_number += 1
        pickled = {recipient: pickle.dumps(payload, protocol=5) for recipient, payload in payloads.items()}
        request = Request(self._sequence_number, call.name, call.details, user_line(), self.timeout, pickled)
        with log_and_ignore("send a request, as the wait for its response will report", ConnectionError):
            self._connection.send_bytes(pickle.dumps(tuple(request), protocol=5))
        try:
            response = self._wait_for_response(request)
        except (EOFError, ConnectionError):  # The coordinator has ended with rank 0's process.
            raise reports.mismatch_error({self.rank: request}, [0], may_have_failed=True) from None
        if isinstance(response, DevshimError):
            try:
                raise response
            finally:  # Otherwise the error and this frame form a cycle, which keeps the callers' tensors alive.
                del response
        self._poll_rendezvous = None
        if ALL_RANKS in request.payloads:  # The coordinator doesn't send a rank's own payload back.
            response[self.rank] = request.payloads[ALL_RANKS]
        return {sender: pickle.loads(payload) for sender, payload in response.items()}

    def _wait_for_response(self, request: Request) -> Response:
        deadline = time.monotonic() + request.timeout + _GRACE_SECONDS
        while True:
            if self._poller.poll(_POLL_MILLISECONDS):
                message: tuple[int, Response] = pickle.loads(self._connection.recv_bytes())
                sequence_number, response = message
                if sequence_number == request.sequence_number:  # Any other answers a call that was interrupted.
                    return response
            elif self._poll_rendezvous and (exited_ranks := self._poll_rendezvous()):
                return reports.mismatch_error({self.rank: request}, exited_ranks)
            elif time.monotonic() > deadline and request.name != FINISHED and not self._is_supervised:
                return reports.no_coordinator_error(self.rank, request.timeout)

    def finish(self) -> None:
        """Tell the coordinator that this rank will make no more calls, and close the connection."""
        self._connection.send_bytes(pickle.dumps(None))
        self.close()

    def close(self) -> None:
        self._connection.close()


def _close_channels_in_child() -> None:
    # A DataLoader worker that kept its rank's socket open would hide that rank's end from the coordinator.
    for channel in _open_channels:
        channel.close()
        channel.lock = CallLock()  # Another thread of the parent may have held it.


_open_channels: weakref.WeakSet[CoordinatorChannel] = weakref.WeakSet()


@functools.cache
def _prepare_for_fork() -> None:
    register_at_fork(after_in_child=_close_channels_in_child)
