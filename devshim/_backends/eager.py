"""The eager backend: the CPU, CUDA and whatever else `torch.accelerator` reports, in one code path."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._utils.errors import BackendError
from .._utils.text import counted
from . import ddp, hardware, process_groups
from .protocol import (
    BackendUnavailable,
    Communicator,
    GraphCounts,
    LaunchPlan,
    RankInfo,
    RendezvousInfo,
    check_num_cpu_processes,
)

_CPU = torch.device("cpu")
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
DEVICES_WITHOUT_FLOAT64 = frozenset({"mps"})


class EagerBackend:
    """Implements `Backend`, which documents the methods."""

    is_lazy = False

    def __init__(self, name: str) -> None:
        if name != "cpu" and name != hardware.accelerator_type():
            raise BackendUnavailable(f"{_explain_missing(name)}, or use 'cpu'.")
        self.name = name
        self.widest_float = torch.float32 if name in ("mps", "tpu") else torch.float64
        self.has_sync_batch_norm_kernels = name == "cuda"
        self._is_accelerator = name != "cpu"
        self._copy_streams: dict[torch.device, torch.Stream] = {}

    def label(self) -> str:
        return self.name if self._is_accelerator else hardware.with_unused_accelerator_hint("cpu")

    def plan_launch(self, nprocs: int | None) -> LaunchPlan:
        environment: dict[str, str | None] = dict(process_groups.LOOPBACK_VARIABLES)
        if not self._is_accelerator:
            return LaunchPlan(check_num_cpu_processes(nprocs), environment)
        num_devices = torch.accelerator.device_count()
        num_processes = nprocs or num_devices
        if num_processes > num_devices:
            raise ValueError(
                f"nprocs is {nprocs}, but {self.name} has {counted(num_devices, 'device')} here. "
                f"Pass at most {num_devices}, or None for all. To try {nprocs} ranks anyway, use the backend 'cpu'."
            )
        return LaunchPlan(num_processes, environment)

    def plan_sharded_launch(self, nprocs: int | None) -> LaunchPlan:
        return self.plan_launch(nprocs)

    def run_ranks(self, plan: LaunchPlan, process_index: int, rank_main: Callable[[RankInfo], None]) -> None:
        if self._is_accelerator:
            self._make_current(torch.device(self.name, process_index))
        rank_main(RankInfo(process_index, plan.num_processes, process_index, plan.num_processes))

    def device(self, rank_info: RankInfo) -> torch.device:
        if rank_info.world_size > 1:
            ddp.watch_for_wrappers()
        if not self._is_accelerator:
            return _CPU
        index = self._device_index(rank_info)
        num_devices = torch.accelerator.device_count()
        if index >= num_devices:
            raise BackendError(
                f"Local rank {index} needs {self.name}:{index}, but this host has {num_devices}. "
                f"Start at most {num_devices} ranks on each host, or set DEVSHIM_BACKEND=cpu."
            )
        device = torch.device(self.name, index)
        if rank_info.world_size > 1 and not process_groups.has_default_group():
            # As under torchrun, no program is in charge of the ranks. Without this, a leftover `.cuda()` and pinned
            # memory would use device 0 on every rank.
            self._make_current(device)
        return device

    def _device_index(self, rank_info: RankInfo) -> int:
        """Return the index that the calling program chose, else the local rank."""
        if process_groups.has_default_group():
            bound_device = getattr(dist.group.WORLD, "bound_device_id", None)
            if bound_device is not None:
                return int(bound_device.index)
        num_devices = torch.accelerator.device_count()
        if num_devices == 1:  # A launcher may show each rank only its own GPU.
            return 0
        if self._is_runtime_started():
            current_index = torch.accelerator.current_device_index()
            if current_index != 0:
                return current_index
            # Device 0 is also current in a program that chose none, so a launcher's local rank counts for more.
            if not rank_info.is_local_rank_known:
                return self._index_in_use(likeliest=rank_info.rank % num_devices)
        return rank_info.local_rank if rank_info.is_local_rank_known else rank_info.rank % num_devices

    def _index_in_use(self, likeliest: int) -> int:
        """Return the device that holds this process's tensors, else 0. A program may use `.to(rank)` alone."""
        memory_reserved = getattr(torch.get_device_module(self.name), "memory_reserved", lambda index: 0)
        in_use = [index for index in range(torch.accelerator.device_count()) if memory_reserved(index)]
        if likeliest in in_use:
            return likeliest
        return max(in_use, key=memory_reserved, default=0)

    def _is_runtime_started(self) -> bool:
        device_module = torch.get_device_module(self.name)
        return hasattr(device_module, "is_initialized") and device_module.is_initialized()

    def _make_current(self, device: torch.device) -> None:
        if self._is_accelerator and torch.accelerator.device_count() > 1:
            torch.accelerator.set_device_index(device)

    def init_process_group(self, device: torch.device, rendezvous: RendezvousInfo) -> Callable[[], None]:
        if not process_groups.has_default_group():
            self._make_current(device)
        return process_groups.init_default_group(device, rendezvous)

    def comm_device(self, rank_info: RankInfo) -> torch.device:
        return _CPU if self.name == "mps" else self.device(rank_info)  # No library has collectives for MPS.

    def make_communicator(self, comm_device: torch.device, rendezvous: RendezvousInfo) -> Communicator:
        return process_groups.ProcessGroupCommunicator(comm_device, rendezvous)

    def share_coordinator_address(self, rank_info: RankInfo, start_coordinator: Callable[[str | None], str]) -> str:
        raise BackendError(
            f"The backend {self.name!r} was asked for, but these ranks were started by torch_xla's launcher. "
            "Unset DEVSHIM_BACKEND."
        )

    def end_step(self, device: torch.device, wait: bool = False) -> None:
        if wait and self._is_accelerator:
            torch.accelerator.synchronize(device)

    def upload(
        self, tensors: Sequence[torch.Tensor], device: torch.device, *, never_overwritten: bool = False
    ) -> Callable[[], list[torch.Tensor]]:
        if self.name == "cuda":
            return self._upload_on_copy_stream(tensors, device, never_overwritten)
        copies = [narrow_for_device(tensor, device).to(device) for tensor in tensors]
        return lambda: copies

    def _upload_on_copy_stream(
        self, tensors: Sequence[torch.Tensor], device: torch.device, never_overwritten: bool
    ) -> Callable[[], list[torch.Tensor]]:
        """Copy from pinned memory on a stream of its own, so that the copy overlaps the running step."""
        if device not in self._copy_streams:
            self._copy_streams[device] = torch.Stream(device)
        copy_stream = self._copy_streams[device]
        with torch.accelerator.device_index(device.index):
            # The transfer reads pinned memory some time after the call, when a stream may have filled it again.
            pinned = [
                tensor if never_overwritten and tensor.is_pinned() else _pinned_copy(tensor) for tensor in tensors
            ]
            with copy_stream:
                copies = [tensor.to(device, non_blocking=True) for tensor in pinned]
            copied = copy_stream.record_event()

        def wait_for_copies() -> list[torch.Tensor]:
            compute_stream = torch.accelerator.current_stream(device)
            compute_stream.wait_event(copied)
            for tensor in copies:
                # Without this, the copy stream could reuse the memory while the step still reads it.
                tensor.record_stream(compute_stream)
            return copies

        return wait_for_copies

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.detach().cpu() for tensor in tensors]

    def seed(self, seed: int) -> None:
        if self._is_accelerator:
            torch.manual_seed(seed)  # A runtime that has not started applies it when it does.

    def get_rng_state(self, device: torch.device) -> Any:
        if not self._is_accelerator:
            return None
        return torch.get_device_module(device).get_rng_state(device)

    def set_rng_state(self, rank_info: RankInfo, state: Any) -> None:
        if not self._is_accelerator:
            return
        device = self.device(rank_info)
        # Reading starts the runtime. If it started later, it would apply an earlier seed on top of this state.
        self.get_rng_state(device)
        torch.get_device_module(self.name).set_rng_state(state, device)

    def has_bfloat16(self, device: torch.device) -> bool:
        if self.name == "cuda":
            with torch.cuda.device(device):
                return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        if self.name == "mps":
            return bool(torch.backends.mps.is_macos_or_newer(14, 0))
        return torch.amp.autocast_mode.is_autocast_available(self.name)

    def graph_counts(self) -> GraphCounts:
        return GraphCounts()

    def num_traced_operators(self) -> int:
        return 0

    def fallback_counts(self) -> dict[str, int]:
        return {}


def default_group_backend() -> str | None:
    """Return the name of the backend that the calling program's default group was made for, if there is one."""
    if not process_groups.has_default_group():
        return None
    libraries = process_groups.default_group_libraries()
    if "xla" in libraries.values():
        return "xla"
    accelerator = hardware.accelerator_type()
    if accelerator and libraries.get(accelerator, "gloo") != "gloo":
        return accelerator
    return "cpu"


def narrow_for_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor in single precision if `device` has no double, and otherwise as it is.

    torch would refuse the move, and the default collation makes float64 of every Python float.
    """
    if tensor.dtype in _NARROWER and device.type in DEVICES_WITHOUT_FLOAT64:
        return tensor.to(_NARROWER[tensor.dtype])
    return tensor


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    # `pin_memory()` would refuse an expanded tensor. torch reuses this memory only once the transfer is over.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _explain_missing(name: str) -> str:
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type != name:
        hint = "Install torch-tpu (for torch_xla, the backend is 'xla')" if name == "tpu" else "Install one that is"
        return f"torch {torch.__version__} is not built for {name}. {hint}"
    return (
        f"torch sees no {name} device. Check the driver and the variables that hide devices, "
        "such as CUDA_VISIBLE_DEVICES. In a notebook, choose a runtime with an accelerator"
    )
