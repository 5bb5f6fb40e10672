"""How ranks that `spawn` did not start find their hub, which rank 0 then holds."""

import atexit
import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from .._backends import Backend, Seat
from .._frames import user_line
from . import hub
from .link import SocketLink, silence
from .messages import Address, Arrival, Call, mismatch

_HUB_KEY = "devshim/hub"


def meet_through_store(store: "dist.Store", seat: Seat, timeout: float) -> SocketLink:
    def absent() -> list[int]:
        with contextlib.suppress(dist.DistError):  # the store may go with its rank
            if store.check([_absent_key()]):
                return [int(rank) for rank in store.get(_absent_key()).split()]
        return []

    if seat.rank == 0:
        address = _hold_hub(seat, _public_host(store, seat))
        store.set(_HUB_KEY, json.dumps(address))
        return SocketLink(address, 0, seat.size, absent)
    began, is_noticed = time.monotonic(), False
    while (waited := time.monotonic() - began) < timeout:
        if waited >= hub.NOTICE_SECONDS and not is_noticed and seat.rank == 1:
            is_noticed = True
            print(f"devshim: rank 1 at {user_line()}: waiting for rank 0 for {waited:.0f} s", file=sys.stderr)
        # After a restart the store holds the last attempt's address, until rank 0 replaces it.
        with contextlib.suppress(OSError):
            if store.check([_HUB_KEY]):
                return SocketLink(Address(*json.loads(store.get(_HUB_KEY))), seat.rank, seat.size, absent)
        if ended := absent():
            call = Call("a collective call")
            raise mismatch({seat.rank: Arrival(*call, user_line(), timeout, {})}, ended)
        time.sleep(0.02)
    raise silence(seat.rank, timeout)


def meet_through_runtime(backend: Backend, seat: Seat) -> SocketLink:
    address = backend.announce(seat, lambda public_host: json.dumps(_hold_hub(seat, public_host)))
    return SocketLink(Address(*json.loads(address)), seat.rank, seat.size)


def report_absence(store: Callable[[], "dist.Store"], rank: int) -> None:
    """For a rank that exits without ever meeting the others, so that nobody waits for it."""
    if not hasattr(sys, "last_value"):  # a failure is the launcher's to report
        with contextlib.suppress(dist.DistError, ValueError):
            store().append(_absent_key(), f" {rank}")  # type: ignore[attr-defined]


def _absent_key() -> str:
    return f"devshim/absent/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def _hold_hub(seat: Seat, public_host: str | None) -> Address:
    held, owner = hub.Hub(seat.size, public_host), os.getpid()
    atexit.register(lambda: held.close() if os.getpid() == owner else None)
    return held.address


def _public_host(store: "dist.Store", seat: Seat) -> str | None:
    """The name under which other hosts reach rank 0, or None if there are no other hosts."""
    if seat.is_one_host:
        return None
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, dist.TCPStore) else socket.gethostname()
    return None if host in ("localhost", "::1") or host.startswith("127.") else host
