"""`RankContext`: everything that devshim knows about one rank."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._backends import Backend, Communicator, RankInfo, RendezvousInfo, select_backend
from .._utils.frames import warn
from .control import DEFAULT_TIMEOUT, Call, ControlChannel, SingleRankChannel

State = TypeVar("State")

_warned_topics: set[str] = set()


class RankContext:
    """One rank's numbers, backend, device, control channel and communicator.

    Each part is set up on first use, so asking for the rank starts no device and opens no connection. The parts
    don't use `functools.cached_property`, whose lock before Python 3.12 would deadlock replica threads.

    Args:
        rank_info: This rank's numbers.
        backend: The backend, or None to choose one when it is first needed.
        open_channel: Connects the control channel. It is None only if no launcher started this process.
        get_store: Returns a store that all ranks share, through which process groups connect.
        parent: Inside `solo()`, the context around the block.
    """

    def __init__(
        self,
        rank_info: RankInfo,
        *,
        backend: Backend | None = None,
        open_channel: Callable[["RankContext"], ControlChannel] | None = None,
        get_store: Callable[[], "dist.Store"] | None = None,
        parent: "RankContext | None" = None,
    ) -> None:
        self.rank_info = rank_info
        self.rank = rank_info.rank
        self.world_size = rank_info.world_size
        self.was_launched = open_channel is not None
        self.parent = parent
        self.timeout = DEFAULT_TIMEOUT
        self._open_channel = open_channel
        self._get_store = get_store
        self._backend = backend
        self._fallback_warning: str | None = None
        self._device: torch.device | None = None
        self._channel: ControlChannel | None = SingleRankChannel() if self.world_size == 1 else None
        self._comm_device: torch.device | None = None
        self._communicators: dict[bool, Communicator] = {}  # By whether it is for the CPU.
        self.states: dict[type, Any] = parent.states if parent else {}  # See `state()`.

    @property
    def outside_solo(self) -> "RankContext":
        """The context of the real world, even inside `solo()`."""
        return self.parent or self

    @property
    def backend(self) -> Backend:
        if self.parent:
            return self.parent.backend
        if self._backend is None:
            selection = select_backend()
            self._backend = selection.backend
            self._fallback_warning = selection.fallback_warning()
        return self._backend

    @property
    def device(self) -> torch.device:
        if self._device is None:
            self._device = self.parent.device if self.parent else self.backend.device(self.rank_info)
            if self._fallback_warning:
                self.warn_once("fallback", self._fallback_warning)
        return self._device

    @property
    def has_device(self) -> bool:
        """Whether anything has asked for this rank's device, which may start its runtime."""
        return self.outside_solo._device is not None  # noqa: SLF001

    @property
    def channel(self) -> ControlChannel:
        """Carries Python values between the ranks, and checks that they are in the same call."""
        if self._channel is None:
            assert self._open_channel is not None
            self._channel = self._open_channel(self)
        self._channel.timeout = self.timeout  # Several contexts can share one channel.
        return self._channel

    @property
    def comm_device(self) -> torch.device:
        """Where tensors must be for the communicator: this rank's device, or the CPU."""
        if self._comm_device is None:
            self._comm_device = self.backend.comm_device(self.rank_info)
        return self._comm_device

    @property
    def communicator(self) -> Communicator:
        """Carries tensors between the ranks. Connecting needs all of them, so ask only once they agree on a call."""
        return self.communicator_for(self.comm_device)

    def communicator_for(self, device: torch.device) -> Communicator:
        """Like `communicator`, but the CPU's own if `device` is the CPU."""
        is_cpu = device.type == "cpu"
        if is_cpu not in self._communicators:
            comm_device = device if is_cpu else self.comm_device
            self._communicators[is_cpu] = self.backend.make_communicator(comm_device, self.rendezvous_info())
        return self._communicators[is_cpu]

    def rendezvous_info(self) -> RendezvousInfo:
        def new_store() -> "dist.Store":
            assert self._get_store is not None
            prefix = self.channel.broadcast(Call("connecting"), os.urandom(8).hex())
            return dist.PrefixStore(prefix, self._get_store())

        all_gather = functools.partial(self.channel.all_gather, Call("the device's collective"))
        return RendezvousInfo(self.rank_info, self.timeout, new_store, all_gather, self.channel.node_address)

    def with_backend(self, backend: Backend) -> "RankContext":
        """Return a new context for the same rank and control channel, on `backend`."""
        return RankContext(
            self.rank_info, backend=backend, open_channel=lambda _: self.channel, get_store=self._get_store
        )

    def state(self, cls: type[State]) -> State:
        """Return this rank's one instance of `cls`, which is created on first use.

        A module that remembers something between calls defines a class for it, and keeps it here. A global would be
        shared by replica threads. A `solo()` block sees the same instance as the code around it.
        """
        if cls not in self.states:
            self.states[cls] = cls()
        state: State = self.states[cls]
        return state

    def warn_once(self, topic: str, message: str) -> None:
        """Warn on rank 0 only, and only the first time that this process meets `topic`."""
        if self.outside_solo.rank == 0 and topic not in _warned_topics:
            _warned_topics.add(topic)
            warn(message)
