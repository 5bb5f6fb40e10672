"""Collectives over `torch.distributed`. A "library" here is what torch calls a group's backend: gloo or NCCL."""

import contextlib
import datetime
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._utils import compat
from .._utils.errors import BackendError
from . import through_cpu
from .protocol import LOOPBACK_ADDRESS, RendezvousInfo

# Up to this size, gloo gathers in a third of the time that its all-reduce takes.
_MAX_GATHERED_BYTES = 1 << 20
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


def init_default_group(device: torch.device, rendezvous: RendezvousInfo) -> Callable[[], None]:
    """Create the default group, for CPU tensors and for those on `device`. Return a function that destroys it.

    Other libraries learn the rank and the size from it, so one rank has a group too, if gloo alone can serve it.
    """
    rank_info = rendezvous.rank_info
    uses_gloo_alone = device.type in ("cpu", *through_cpu.DISPATCH_KEYS)
    if rank_info.world_size == 1 and device.type == "cuda":  # Starting NCCL would cost time and the GPU's memory.
        uses_gloo_alone = True
    if has_default_group() or rank_info.shares_process or (rank_info.world_size == 1 and not uses_gloo_alone):
        return lambda: None
    if device.type in through_cpu.DISPATCH_KEYS:
        through_cpu.install(device.type)
    library = "gloo" if uses_gloo_alone else dist.Backend.default_device_backend_map[device.type]
    if library == "nccl":
        _check_each_rank_has_its_own_gpu(device, rendezvous)
    _choose_interfaces(rendezvous)
    store = rendezvous.new_store()
    excepthook = sys.excepthook
    with _without_native_stdout():
        dist.init_process_group(
            library if uses_gloo_alone else f"cpu:gloo,{device.type}:{library}",
            store=store,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            timeout=_group_timeout(rendezvous),
            # From torch 2.16 on, NCCL would otherwise take the GPU that LOCAL_RANK or the rank suggests.
            device_id=device if library == "nccl" else None,
        )
    # torch installs a hook that puts the rank before every line of a traceback, even after the group is gone.
    sys.excepthook = excepthook
    return _destroy_default_group


def _destroy_default_group() -> None:
    if dist.is_initialized():  # The user's function may have destroyed it.
        dist.destroy_process_group()


@contextlib.contextmanager
def _without_native_stdout() -> Iterator[None]:
    """In torch 2.8 and 2.9, gloo prints a line on each rank as it connects."""
    if torch.__version__ >= "2.10":
        yield
        return
    with open(os.dup(1), "wb") as stdout, open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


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
        _choose_interfaces(rendezvous)
        arguments = (rendezvous.new_store(), rendezvous.rank_info.rank, self._world_size, _group_timeout(rendezvous))
        with self._on_device():
            if library == "gloo":
                self._private_group = dist.ProcessGroupGloo(*arguments)
            else:
                self._private_group = compat.new_nccl_group(*arguments, device)

    def all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, "PRODUCT" if op == "prod" else op.upper())
        wait = self._start("allreduce", [flat], options)
        wait()
        return flat

    def start_sum(self, flat: torch.Tensor) -> Callable[[], object]:
        if not flat.is_cpu or flat.nbytes * self._world_size > _MAX_GATHERED_BYTES:
            return self._start("allreduce", [flat], dist.AllreduceOptions())
        rows = flat.new_empty(self._world_size, len(flat))
        wait = self._start("allgather", [list(rows)], [flat])

        def wait_and_sum() -> None:
            wait()
            torch.sum(rows, 0, out=flat)

        return wait_and_sum

    def sum_all(self, flats: Sequence[torch.Tensor], in_graph: bool = False) -> list[torch.Tensor]:
        for wait in [self.start_sum(flat) for flat in flats]:
            wait()
        return list(flats)

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        data = _as_bytes(flat)
        rows = data.new_empty(self._world_size, len(data))
        wait = self._start("allgather", [list(rows)], [data])
        wait()
        return _from_bytes(rows, flat.dtype)

    def broadcast(self, flat: torch.Tensor, src: int) -> torch.Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = src
        data = _as_bytes(flat)
        wait = self._start("broadcast", [data], options)
        wait()
        return _from_bytes(data, flat.dtype)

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


def _as_bytes(flat: torch.Tensor) -> torch.Tensor:
    """No library knows every dtype. TorchTPU can't view bytes as booleans or as complex numbers."""
    if flat.dtype is torch.bool:
        return flat.to(torch.uint8)
    return (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).view(torch.uint8)


def _from_bytes(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype is torch.bool:
        return data.to(dtype)
    if dtype.is_complex:
        return torch.view_as_complex(data.view(dtype.to_real()).unflatten(-1, (-1, 2)))
    return data.view(dtype)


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


def _choose_interfaces(rendezvous: RendezvousInfo) -> None:
    """Left alone, gloo listens at whatever the host's name resolves to. On Debian, no other node can reach that."""
    address = rendezvous.node_address()
    if address == LOOPBACK_ADDRESS:
        for name, interface in LOOPBACK_VARIABLES.items():
            os.environ.setdefault(name, interface)
        return
    import psutil  # Only a run on several nodes needs it here.

    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
