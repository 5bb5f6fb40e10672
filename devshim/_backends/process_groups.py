"""Collectives over `torch.distributed`. A "library" here is what torch calls a group's backend: gloo or NCCL."""

import contextlib
import datetime
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._utils.errors import BackendError
from .protocol import RendezvousInfo

# Connecting takes a moment even when every rank is on time, and a timedelta has a largest value.
_MIN_TIMEOUT_SECONDS = 30.0
_MAX_TIMEOUT_SECONDS = 1e8
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE, "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE}


def has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_group_libraries() -> dict[str, str]:
    """Return the library that the default group uses for each device type, such as `{"cuda": "nccl"}`."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(","))


def init_default_group(device: torch.device, rendezvous: RendezvousInfo) -> None:
    """Create the default group, for CPU tensors and for those on `device`."""
    libraries = "gloo"
    if device.type != "cpu":
        libraries = f"cpu:gloo,{device.type}:{dist.Backend.default_device_backend_map[device.type]}"
    _use_loopback_on_a_single_node(rendezvous)
    excepthook = sys.excepthook
    dist.init_process_group(
        libraries,
        store=rendezvous.new_store(),
        rank=rendezvous.rank_info.rank,
        world_size=rendezvous.rank_info.world_size,
        timeout=_group_timeout(rendezvous),
    )
    # torch installs a hook that puts the rank before every line of a traceback, even after the group is gone.
    sys.excepthook = excepthook


def destroy_default_group() -> None:
    if dist.is_initialized():  # The user's function may have destroyed it.
        dist.destroy_process_group()


class ProcessGroupCommunicator:
    """Implements `Communicator` on the default group if that serves `device`, and otherwise on a private group.

    A private group is not registered with torch, so the calling program can still create the default one later.
    """

    def __init__(self, device: torch.device, rendezvous: RendezvousInfo) -> None:
        self._device = device
        self._world_size = rendezvous.rank_info.world_size
        self._private_group: Any = None
        default_libraries = default_group_libraries() if has_default_group() else {}
        library = default_libraries.get(device.type) or dist.Backend.default_device_backend_map[device.type]
        if library == "nccl":
            _check_each_rank_has_its_own_gpu(device, rendezvous)
        if device.type in default_libraries:
            return
        if library not in ("gloo", "nccl"):  # The others can't be built without registering them.
            init_default_group(device, rendezvous)
            return
        _use_loopback_on_a_single_node(rendezvous)
        group_class: Any = dist.ProcessGroupGloo if library == "gloo" else dist.ProcessGroupNCCL
        store = rendezvous.new_store()
        with self._on_device():
            self._private_group = group_class(
                store, rendezvous.rank_info.rank, self._world_size, _group_timeout(rendezvous)
            )

    def all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper())
        wait = self._start("allreduce", [flat], options)
        wait()
        return flat

    def start_sum(self, flat: torch.Tensor) -> Callable[[], object]:
        return self._start("allreduce", [flat], dist.AllreduceOptions())

    # The next two send raw bytes, because neither gloo nor NCCL knows every dtype.

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        rows = flat.new_empty(self._world_size, len(flat))
        wait = self._start("allgather", [list(rows.view(torch.uint8))], [flat.view(torch.uint8)])
        wait()
        return rows

    def broadcast(self, flat: torch.Tensor, src: int) -> torch.Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = src
        wait = self._start("broadcast", [flat.view(torch.uint8)], options)
        wait()
        return flat

    def _start(self, collective: str, *arguments: object) -> Callable[[], None]:
        """Start one of the group's collectives. Return a function that waits for it."""
        # The default group is looked up each time, since a reference would keep it alive after it is destroyed.
        group = dist.group.WORLD if self._private_group is None else self._private_group
        with self._on_device():
            work = getattr(group, collective)(*arguments)

        def wait() -> None:
            with self._on_device():
                work.wait()

        return wait

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        if self._device.index is None:
            return contextlib.nullcontext()
        return torch.accelerator.device_index(self._device.index)


def _check_each_rank_has_its_own_gpu(device: torch.device, rendezvous: RendezvousInfo) -> None:
    """NCCL would fail with "invalid usage". An index proves nothing, since each rank may see other GPUs."""
    properties = torch.cuda.get_device_properties(device)
    gpus = rendezvous.all_gather((socket.gethostname(), str(properties.uuid), getattr(properties, "pci_bus_id", None)))
    for rank, gpu in enumerate(gpus):
        if (first_rank := gpus.index(gpu)) != rank:
            raise BackendError(
                f"Ranks {first_rank} and {rank} use the same GPU on {gpu[0]}, but NCCL needs one for each rank. "
                "Start no more ranks on a host than it has GPUs, or set DEVSHIM_BACKEND=cpu. If there are enough, "
                "check CUDA_VISIBLE_DEVICES, and call torch.cuda.set_device(local_rank) before devshim."
            )


def _group_timeout(rendezvous: RendezvousInfo) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(max(rendezvous.timeout, _MIN_TIMEOUT_SECONDS), _MAX_TIMEOUT_SECONDS))


def _use_loopback_on_a_single_node(rendezvous: RendezvousInfo) -> None:
    if rendezvous.rank_info.is_single_node:
        for name, interface in LOOPBACK_VARIABLES.items():
            os.environ.setdefault(name, interface)
