"""Collectives over `torch.distributed`."""

import contextlib
import datetime
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .protocol import Peers

# Connecting takes a moment even when every rank is on time, and timedelta has a largest value.
_TIMEOUT_RANGE = (30.0, 1e8)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}


def has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_group_devices() -> dict[str, str]:
    """The library that the default group uses for each type of device."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(","))


def open_default_group(device: torch.device, peers: Peers) -> Callable[[], None]:
    """Starts the default group, and returns what ends it."""
    libraries = {"cpu": "gloo", device.type: dist.Backend.default_device_backend_map[device.type]}
    _prefer_loopback(peers)
    names = libraries["cpu"] if len(libraries) == 1 else ",".join(f"{kind}:{name}" for kind, name in libraries.items())
    store, seat, hook = peers.store(), peers.seat, sys.excepthook
    with _without_gloo_greeting():
        dist.init_process_group(names, store=store, rank=seat.rank, world_size=seat.size, timeout=_timeout(peers))
    sys.excepthook = hook  # torch's puts the rank before every line, even after the group is gone
    return lambda: dist.destroy_process_group() if dist.is_initialized() else None


class GroupTransport:
    """Uses the default group if it serves `device`, else a private one, which leaves the default to the host."""

    def __init__(self, device: torch.device, peers: Peers) -> None:
        self.device, self._size = device, peers.seat.size
        self._private: Any = None
        if has_default_group() and device.type in default_group_devices():
            return
        library = dist.Backend.default_device_backend_map[device.type]
        if library not in ("gloo", "nccl"):  # other libraries can't be built without registering them
            open_default_group(device, peers)
            return
        _prefer_loopback(peers)
        build: Any = dist.ProcessGroupGloo if library == "gloo" else dist.ProcessGroupNCCL
        store = peers.store()
        with self._on_device(), _without_gloo_greeting():
            self._private = build(store, peers.seat.rank, self._size, _timeout(peers))

    def all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper())
        self._start("allreduce", [flat], options)()
        return flat

    def start_sum(self, flat: torch.Tensor) -> Callable[[], object]:
        return self._start("allreduce", [flat], dist.AllreduceOptions())

    # These two send bytes, since neither gloo nor NCCL knows every dtype.

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        rows = flat.new_empty(self._size, len(flat))
        self._start("allgather", [list(rows.view(torch.uint8))], [flat.view(torch.uint8)])()
        return rows

    def broadcast(self, flat: torch.Tensor, source: int) -> torch.Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = source
        self._start("broadcast", [flat.view(torch.uint8)], options)()
        return flat

    def _start(self, collective: str, *arguments: object) -> Callable[[], None]:
        # Looked up each time, since a reference would keep a host's destroyed group alive.
        group = dist.group.WORLD if self._private is None else self._private
        with self._on_device():
            work = getattr(group, collective)(*arguments)

        def wait() -> None:
            with self._on_device():
                work.wait()

        return wait

    def _on_device(self) -> Any:
        return (
            contextlib.nullcontext() if self.device.index is None else torch.accelerator.device_index(self.device.index)
        )


@contextlib.contextmanager
def _without_gloo_greeting() -> Iterator[None]:
    """Some builds of gloo write a line to stdout on every rank, and no setting turns that off."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # replica threads would race for the descriptor
            stdout = os.dup(1)
            stack.callback(os.close, stdout)
            stack.callback(os.dup2, stdout, 1)
            os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 1)
        yield


def _timeout(peers: Peers) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(max(peers.timeout, _TIMEOUT_RANGE[0]), _TIMEOUT_RANGE[1]))


def _prefer_loopback(peers: Peers) -> None:
    if peers.seat.is_one_host:
        for name, interface in LOOPBACK_ONLY.items():
            os.environ.setdefault(name, interface)
