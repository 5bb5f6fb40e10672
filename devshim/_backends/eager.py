"""The CPU, CUDA and whatever else `torch.accelerator` reports, in one code path."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._errors import BackendError
from . import hardware
from .groups import LOOPBACK_ONLY, GroupTransport, default_group_devices, has_default_group, open_default_group
from .protocol import MAX_PROCESSES, Counts, Peers, Plan, Seat, Transport

_CPU = torch.device("cpu")


def accelerator() -> str | None:
    """The type of the accelerator that torch can use. Counting devices does not start a runtime."""
    found = torch.accelerator.current_accelerator()
    return found.type if found is not None and found.type != "xla" and torch.accelerator.device_count() else None


def idle_accelerator() -> str | None:
    """A sentence for a run on the CPU, if the machine has anything better."""
    if name := accelerator():
        return f"This machine has {name}, which is unused. To use it, ask for the backend {name!r}."
    return hardware.accelerator_hint()


def with_hint(label: str) -> str:
    return ". ".join(filter(None, [label, idle_accelerator()]))


def cpu_processes(nprocs: int | None) -> int:
    if nprocs is not None and nprocs > MAX_PROCESSES:
        raise ValueError(f"nprocs is {nprocs}, but spawn() starts at most {MAX_PROCESSES} ranks. Pass fewer.")
    return nprocs or 1


class EagerBackend:
    lazy = False

    def __init__(self, name: str) -> None:
        if name != "cpu" and name != accelerator():
            raise BackendError(f"The backend {name!r} was asked for, but {_why_missing(name)}, or use 'cpu'.")
        self.name = name
        self.widest_float = torch.float32 if name in ("mps", "tpu") else torch.float64
        self._accelerated = name != "cpu"
        self._is_assigned = name == "tpu"  # TorchTPU gives each process its device, which it can't change
        self._copy_streams: dict[torch.device, torch.Stream] = {}

    def label(self) -> str:
        return self.name if self._accelerated else with_hint("cpu")

    def plan(self, nprocs: int | None) -> Plan:
        if not self._accelerated:
            return Plan(cpu_processes(nprocs), dict(LOOPBACK_ONLY))
        count = torch.accelerator.device_count()
        if nprocs is not None and nprocs > count:
            raise ValueError(
                f"nprocs is {nprocs}, but {self.name} has {count} device{'s' * (count > 1)} here. "
                f"Pass at most {count}, or None for all."
            )
        if self._is_assigned and (nprocs or count) > 1:
            torch.get_device_module(self.name).distributed.set_tpu_launch_env(nproc_per_node=nprocs or count)
        return Plan(nprocs or count, dict(LOOPBACK_ONLY), like_torchrun=self._is_assigned)

    def run(self, plan: Plan, process: int, rank_main: Callable[[Seat], None]) -> None:
        seat = Seat(process, plan.processes, process, plan.processes)
        self._make_current(self.device(seat, process))
        rank_main(seat)

    def device(self, seat: Seat, index: int | None = None) -> torch.device:
        if not self._accelerated:
            return _CPU
        if self._is_assigned:
            return torch.device(self.name, torch.accelerator.current_device_index())
        index = self._chosen_index(seat) if index is None else index
        count = torch.accelerator.device_count()
        if index >= count:
            raise BackendError(
                f"Local rank {index} needs {self.name}:{index}, but this host has {count}. "
                f"Start at most {count} ranks on each host."
            )
        return torch.device(self.name, index)

    def _chosen_index(self, seat: Seat) -> int:
        """The device that a host program chose, else the local rank's."""
        bound = getattr(dist.group.WORLD, "bound_device_id", None) if has_default_group() else None
        if bound is not None:
            return int(bound.index)
        started = getattr(torch.get_device_module(self.name), "is_initialized", bool)()
        current = torch.accelerator.current_device_index() if started else 0
        # Device 0 is current until a host says otherwise. A launcher may also show each rank one GPU only.
        return current if current or torch.accelerator.device_count() == 1 else seat.local_rank

    def _make_current(self, device: torch.device) -> None:
        if self._accelerated and not self._is_assigned and torch.accelerator.device_count() > 1:
            torch.accelerator.set_device_index(device)

    def take_over(self, device: torch.device, peers: Peers) -> Callable[[], None]:
        if peers.seat.size == 1 or has_default_group():
            return lambda: None
        self._make_current(device)
        return open_default_group(device, peers)

    def carrier(self, seat: Seat) -> torch.device:
        return self.device(seat)

    def connect(self, carrier: torch.device, peers: Peers) -> Transport:
        return GroupTransport(carrier, peers)

    def announce(self, seat: Seat, compose: Callable[[str | None], str]) -> str:
        raise BackendError(
            f"The backend {self.name!r} was asked for, but these ranks were started by torch_xla's launcher. "
            "Unset DEVSHIM_BACKEND."
        )

    def end_step(self, device: torch.device, wait: bool = False) -> None:
        if wait and self._accelerated:
            torch.accelerator.synchronize(device)

    def upload(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Callable[[], list[torch.Tensor]]:
        if self.name != "cuda":
            moved = [tensor.to(device) for tensor in tensors]
            return lambda: moved
        stream = self._copy_streams.get(device) or self._copy_streams.setdefault(device, torch.Stream(device))
        with torch.accelerator.device_index(device.index):
            # pin_memory() would refuse an expanded tensor. The pinned allocator waits for the transfer.
            pinned = [t if t.is_pinned() else torch.empty_like(t, pin_memory=True).copy_(t) for t in tensors]
            with stream:
                moved = [tensor.to(device, non_blocking=True) for tensor in pinned]
            copied = stream.record_event()

        def hand_over() -> list[torch.Tensor]:
            user = torch.accelerator.current_stream(device)
            user.wait_event(copied)
            for tensor in moved:
                tensor.record_stream(user)  # or its memory could be reused while the step still reads it
            return moved

        return hand_over

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.detach().cpu() for tensor in tensors]

    def seed(self, seed: int) -> None:
        if self._accelerated:
            torch.manual_seed(seed)  # reaches every accelerator, and waits for those that have not started

    def random_state(self, device: torch.device) -> Any:
        return torch.get_device_module(device).get_rng_state(device) if self._accelerated else None

    def set_random_state(self, seat: Seat, state: Any) -> None:
        if self._accelerated:
            self.random_state(self.device(seat))  # starts the runtime, which would apply a waiting seed last
            torch.get_device_module(self.name).set_rng_state(state, self.device(seat))

    def has_bfloat16(self, device: torch.device) -> bool:
        if self.name == "cuda":
            with torch.cuda.device(device):
                return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        if self.name == "mps":
            return bool(torch.backends.mps.is_macos_or_newer(14, 0))
        return torch.amp.autocast_mode.is_autocast_available(self.name)

    def counts(self) -> Counts:
        return Counts()

    def fallbacks(self) -> dict[str, int]:
        return {}


def host_group_backend() -> str | None:
    """The backend that a host program's default group was made for."""
    if not has_default_group():
        return None
    libraries = default_group_devices()
    if "xla" in libraries.values():
        return "xla"
    name = accelerator()
    return name if name and libraries.get(name, "gloo") != "gloo" else "cpu"


def _why_missing(name: str) -> str:
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type != name:
        cure = "Install torch-tpu (for torch_xla, the backend is 'xla')" if name == "tpu" else "Install one that is"
        return f"torch {torch.__version__} is not built for {name}. {cure}"
    return (
        f"torch sees no {name} device. Check the driver and the variables that hide devices, "
        "such as CUDA_VISIBLE_DEVICES. In a notebook, choose a runtime with an accelerator"
    )
