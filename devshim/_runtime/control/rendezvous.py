"""How ranks that `spawn` did not start find their coordinator, which then runs in rank 0's process."""

import atexit
import json
import os
import socket
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from ..._backends import Backend, RankInfo
from ..._utils.frames import user_line
from ..._utils.log import log_and_ignore
from . import coordinator, reports
from .channel import ControlChannel, CoordinatorChannel
from .messages import Call, Request
from .sockets import Address

_ADDRESS_KEY = "devshim/coordinator"
# Set by a rank that can't reach the coordinator's Unix socket, and so must be on another node.
_NEEDS_TCP_KEY = "devshim/needs_tcp"
_RETRY_SECONDS = 0.02


def connect_through_store(store: "dist.Store", rank_info: RankInfo, timeout: float) -> CoordinatorChannel:
    """Connect ranks that share a store, in which rank 0 publishes the coordinator's address."""
    if rank_info.rank == 0:
        return _start_and_publish(store, rank_info)
    return _wait_and_connect(store, rank_info, timeout)


def connect_through_runtime(backend: Backend, rank_info: RankInfo) -> CoordinatorChannel:
    """Connect ranks that share only a device runtime, which carries the coordinator's address."""

    def start_coordinator(host: str | None) -> str:
        server = _start_coordinator(rank_info.world_size)
        if host is not None:
            server.listen_for_other_nodes(host)
        return json.dumps(server.address)

    address = Address(*json.loads(backend.share_coordinator_address(rank_info, start_coordinator)))
    return CoordinatorChannel(address, rank_info.rank, rank_info.world_size)


def open_store(channel: ControlChannel) -> "dist.Store":
    """Start a store on rank 0, for ranks whose launcher has none, and connect to it. All ranks must call this."""
    host = channel.node_address()
    store = serve_store(host, 0) if channel.rank == 0 else None
    host, port = channel.broadcast(Call("connecting"), None if store is None else (host, store.port))
    return dist.TCPStore(host, port) if store is None else store


def serve_store(ip: str, port: int) -> "dist.TCPStore":
    """Start a store that listens at this address only. Left alone, torch's listens on every interface."""
    listener = socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        ip, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def report_exit(get_store: Callable[[], "dist.Store"], rank: int) -> None:
    """Record that a rank is exiting without ever having connected, so that nobody waits for it."""
    if hasattr(sys, "last_value"):  # It is exiting with an exception, which the launcher reports.
        return
    with log_and_ignore("report this rank's exit", dist.DistError, ValueError):
        get_store().append(_exited_ranks_key(), f" {rank}")  # type: ignore[attr-defined]


def _start_and_publish(store: "dist.Store", rank_info: RankInfo) -> CoordinatorChannel:
    server = _start_coordinator(rank_info.world_size)
    store.set(_ADDRESS_KEY, json.dumps(server.address))

    def poll_rendezvous() -> list[int]:
        may_need_tcp = server.address.tcp_port is None and not rank_info.is_single_node
        if may_need_tcp and store.check([_NEEDS_TCP_KEY]):
            server.listen_for_other_nodes(socket.gethostname())
            store.set(_ADDRESS_KEY, json.dumps(server.address))
        return _exited_ranks(store)

    return CoordinatorChannel(server.address, 0, rank_info.world_size, poll_rendezvous)


def _wait_and_connect(store: "dist.Store", rank_info: RankInfo, timeout: float) -> CoordinatorChannel:
    rank = rank_info.rank
    started_at = time.monotonic()
    should_print_notice = rank == 1  # One line is enough for all the ranks that wait.
    last_failure = None
    while (waited := time.monotonic() - started_at) < timeout:
        if store.check([_ADDRESS_KEY]):
            address = _read_address(store, rank_info)
            try:
                return CoordinatorChannel(address, rank, rank_info.world_size, lambda: _exited_ranks(store))
            except OSError as error:
                # Rank 0 is on another node. Or the job was restarted, and it has yet to replace the old address.
                last_failure = error
                store.set(_NEEDS_TCP_KEY, "1")
        if exited_ranks := _exited_ranks(store):
            request = Request(1, "a collective call", (), user_line(), timeout, {})
            raise reports.mismatch_error({rank: request}, exited_ranks)
        if should_print_notice and waited >= coordinator.NOTICE_SECONDS:
            should_print_notice = False
            print(f"devshim: rank 1 at {user_line()}: waiting for rank 0 for {waited:.0f} s", file=sys.stderr)
        time.sleep(_RETRY_SECONDS)
    raise reports.no_coordinator_error(rank, timeout, last_failure)


def _read_address(store: "dist.Store", rank_info: RankInfo) -> Address:
    address = Address(*json.loads(store.get(_ADDRESS_KEY)))
    if rank_info.is_single_node:
        return address._replace(host=None)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        # The store is on rank 0's node, and this name has reached it from here. Rank 0 may know itself as localhost.
        return address._replace(host=store.host)
    return address


def _start_coordinator(world_size: int) -> coordinator.Coordinator:
    server = coordinator.Coordinator(world_size)
    owner_pid = os.getpid()

    @atexit.register
    def close_unless_forked() -> None:
        if os.getpid() == owner_pid:
            server.close()

    return server


def _exited_ranks(store: "dist.Store") -> list[int]:
    with log_and_ignore("read the store, which may have ended with its rank", dist.DistError):
        if store.check([_exited_ranks_key()]):
            return [int(rank) for rank in store.get(_exited_ranks_key()).split()]
    return []


def _exited_ranks_key() -> str:
    return f"devshim/exited/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
