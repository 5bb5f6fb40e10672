"""Who am I? The world is found, never configured."""

import atexit
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from . import _backends
from ._agreement import DEFAULT_TIMEOUT, Call, Link, meeting
from ._backends import Backend, Peers, Seat, Transport
from ._errors import DevshimError
from ._frames import warn


@dataclasses.dataclass(frozen=True)
class World:
    """This rank's place among all ranks, and its device."""

    __module__ = "devshim"

    rank: int
    size: int
    local_rank: int
    device: torch.device
    backend: str


class Session:
    """One rank's world. Each part is set up on first use, so asking for the rank starts nothing.

    The parts are not `cached_property`, whose lock before Python 3.12 would deadlock replica threads.
    """

    def __init__(
        self,
        seat: Seat,
        backend: Backend | None = None,
        join: Callable[["Session"], Link] | None = None,
        store: Callable[[], "dist.Store"] | None = None,
        parent: "Session | None" = None,
    ) -> None:
        self.seat, self.rank, self.size = seat, seat.rank, seat.size
        self.launched = join is not None  # whether something started these ranks, even if there is one
        self.parent = parent  # the world around a `solo()` block
        self.timeout = DEFAULT_TIMEOUT
        self.notes: dict[str, Any] = parent.notes if parent else {}  # what the verbs remember about this rank
        self._backend, self._reason, self._join, self._store = backend, "", join, store
        self._device: torch.device | None = None
        self._link = Link() if seat.size == 1 else None
        self._carrier: torch.device | None = None
        self._transport: Transport | None = None

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            self._backend, self._reason = (self.parent.backend, "") if self.parent else _backends.choose()
        return self._backend

    @property
    def device(self) -> torch.device:
        if self._device is None:
            self._device = self.parent.device if self.parent else self.backend.device(self.seat)
            if message := _backends.unasked_fallback(self._reason):
                self.warn_once("fallback", message)
        return self._device

    @property
    def link(self) -> Link:
        if self._link is None:
            assert self._join is not None
            self._link = self._join(self)
        self._link.timeout = self.timeout
        return self._link

    @property
    def carrier(self) -> torch.device:
        if self._carrier is None:
            self._carrier = self.backend.carrier(self.seat)
        return self._carrier

    @property
    def transport(self) -> Transport:
        """Connecting needs every rank, so ask only after an agreement."""
        if self._transport is None:
            self._transport = self.backend.connect(self.carrier, self.peers())
        return self._transport

    def peers(self) -> Peers:
        share = functools.partial(self.link.share, Call("the device's collective"))

        def namespace() -> "dist.Store":
            assert self._store is not None
            return dist.PrefixStore(self.link.tell(Call("connecting"), os.urandom(8).hex()), self._store())

        return Peers(self.seat, self.timeout, namespace, share)

    def with_backend(self, backend: Backend) -> "Session":
        """The same ranks, on another backend."""
        return Session(self.seat, backend, lambda _: self.link, self._store)

    def warn_once(self, topic: str, message: str) -> None:
        """Warns once in a world's life, from rank 0 alone."""
        if (self.parent or self).rank == 0 and topic not in _WARNED:
            _WARNED.add(topic)
            warn(message)


class _Thread(threading.local):
    session: Session | None = None


_variables: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_WARNED: set[str] = set()
_thread = _Thread()
_spawned: list[Session] = []  # the ranks in this process, for threads that they start
_found: dict[object, Session] = {}
_thread_stores: dict[int, "dist.Store"] = {}
_links: dict[tuple[int, int], Link] = {}  # by rank and size, so that a link outlives a change of group


def current() -> Session:
    if _thread.session is not None:
        return _thread.session
    if len(_spawned) == 1:
        return _spawned[0]
    if _spawned:
        raise DevshimError(
            "This thread belongs to none of the replica threads in its process, so it has no rank. "
            "Call devshim from the function that you spawned, and pass the results to this thread."
        )
    return _find()


def _find() -> Session:
    runtime = _backends.host_runtime()
    group = dist.group.WORLD if _backends.has_default_group() else None
    key = (
        runtime,
        None if group is None else (id(group), group.rank(), group.size()),
        # Every verb comes through here, and os.environ takes a microsecond to say that a name is missing.
        _variables.get(b"WORLD_SIZE"),
        _variables.get(b"DEVSHIM_BACKEND"),
    )
    if key in _found:
        return _found[key]
    if runtime is not None and runtime.size > 1:
        session = among_replicas(runtime)
    elif group is not None:
        session = _sharing_a_store(group.rank(), group.size(), dist.distributed_c10d._get_default_store)
    elif all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        session = _sharing_a_store(_number("RANK"), _number("WORLD_SIZE"), _launchers_store)
    else:
        session = Session(Seat())
    return _found.setdefault(key, session)


def among_replicas(seat: Seat, backend: Backend | None = None) -> Session:
    """Ranks that have only a device runtime in common."""
    store = _thread_stores.setdefault(seat.size, dist.HashStore())
    join = _joining(lambda own: meeting.meet_through_runtime(own.backend, own.seat))
    return Session(seat, backend, join, lambda: store)


def _number(variable: str) -> int:
    text = os.environ[variable]
    if not text.strip().isdecimal():
        raise ValueError(f"The variable {variable} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)


def _sharing_a_store(rank: int, size: int, store: Callable[[], "dist.Store"]) -> Session:
    if rank >= size:
        raise ValueError(f"RANK is {rank} and WORLD_SIZE is {size}. RANK must be less than WORLD_SIZE.")
    local_rank = next((_number(name) for name in ("LOCAL_RANK", "SLURM_LOCALID") if name in os.environ), rank)
    seat = Seat(rank, size, local_rank, _number("LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in os.environ else None)
    if size > 1:
        atexit.register(_leave, os.getpid(), seat)
    join = _joining(lambda own: meeting.meet_through_store(store(), seat, own.timeout))
    return Session(seat, join=join, store=store)


@functools.cache
def _launchers_store() -> "dist.Store":
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store


def _joining(meet: Callable[[Session], Link]) -> Callable[[Session], Link]:
    def join(session: Session) -> Link:
        place = (session.rank, session.size)
        return _links.get(place) or _links.setdefault(place, meet(session))

    return join


def _leave(owner: int, seat: Seat) -> None:
    # Only torchrun's store is sure to be there still.
    agent_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if os.getpid() == owner and agent_has_store and (seat.rank, seat.size) not in _links:
        meeting.report_absence(_launchers_store, seat.rank)


def settle(session: Session) -> None:
    """Makes this thread a spawned rank, for good."""
    _thread.session = session
    _spawned.append(session)


@contextlib.contextmanager
def entered(session: Session) -> Iterator[None]:
    previous, _thread.session = _thread.session, session
    try:
        yield
    finally:
        _thread.session = previous


@contextlib.contextmanager
def solo() -> Iterator[None]:
    """In this block, this rank is a world of one, on its own device. For work under `if is_main():`."""
    around = current()
    with entered(Session(Seat(), parent=around.parent or around)):
        yield


def world() -> World:
    """This rank's `rank`, `size`, `local_rank`, `device` and `backend`. It may start the device's runtime."""
    session = current()
    return World(session.rank, session.size, session.seat.local_rank, session.device, session.backend.name)


def device() -> torch.device:
    """This rank's device."""
    return current().device


def rank() -> int:
    """This rank's number, from 0."""
    return current().rank


def world_size() -> int:
    """The number of ranks."""
    return current().size


def is_main() -> bool:
    """Whether this is rank 0."""
    return current().rank == 0
