"""torch_xla: a TPU, or XLA's CPU platform as processes or as replica threads.

torch_xla takes seconds to import and patches torch, so it is imported only where a device is needed.
"""

import importlib
import importlib.metadata
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import BackendError
from . import hardware
from .eager import cpu_processes, with_hint
from .groups import LOOPBACK_ONLY, GroupTransport
from .protocol import Counts, Peers, Plan, Seat, Transport
from .xla_transport import XlaTransport, replica_thread_settings

# Kaggle presets these for one process that holds every chip, which defeats a process for each.
_ONE_PROCESS_PRESETS = ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")


def platform() -> str:
    """The PJRT platform that torch_xla will choose."""
    chosen = os.environ.get("PJRT_DEVICE")
    return chosen or ("TPU" if hardware.tpu_chips() and hardware.is_installed("libtpu") else "CPU")


def has_tpu() -> bool:
    return platform() == "TPU" and hardware.is_installed("torch_xla")


def is_started() -> bool:
    native = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
    return native is not None and bool(native._xla_runtime_is_initialized())


def replica_seat() -> Seat | None:
    """This thread's place among the replicas of a started runtime, if there are several."""
    torch_xla = sys.modules["torch_xla"]
    # world_size() remembers its first answer, so it must not be asked before replication is set up.
    if torch_xla._XLAC._xla_get_replication_devices_count() == 0 or torch_xla.runtime.world_size() == 1:
        return None
    runtime = torch_xla.runtime
    local_size = runtime.local_process_count() * runtime.addressable_device_count()
    return Seat(runtime.global_ordinal(), runtime.world_size(), runtime.local_ordinal(), local_size)


class XlaBackend:
    name = "xla"
    lazy = True
    # A runtime that devshim started is no sign that the host program wants XLA.
    started_here = False

    def __init__(self) -> None:
        if not hardware.is_installed("torch_xla"):
            raise BackendError(
                "The backend 'xla' was asked for, but torch_xla is not installed. "
                "Run: pip install torch==2.9.0 torch_xla==2.9.0 (on a TPU, 'torch_xla[tpu]==2.9.0')."
            )
        version = importlib.metadata.version("torch_xla")
        if version.split(".")[:2] != torch.__version__.split(".")[:2]:
            raise BackendError(
                f"torch_xla {version} needs the torch of the same release, but this is torch {torch.__version__}. "
                f"Run: pip install 'torch=={'.'.join(version.split('.')[:2])}.*', then restart Python."
            )
        self.widest_float = torch.float64 if platform() == "CPU" else torch.float32
        self._module: Any = None
        self._waiting_seed: int | None = None
        self._announcement = ""
        self._lock = threading.Lock()

    @property
    def _xla(self) -> Any:
        if self._module is None:
            os.environ.setdefault("PJRT_DEVICE", platform())
            try:
                with self._lock:
                    importlib.import_module("torch_xla.core.xla_model")
            except ImportError as error:
                raise BackendError(
                    f"torch_xla is installed, but can't be imported: {error}. Reinstall it together with torch. "
                    "If libpython is missing, add this Python's lib folder to LD_LIBRARY_PATH."
                ) from None
            self._module = sys.modules["torch_xla"]
        return self._module

    def label(self) -> str:
        return with_hint("xla (CPU platform, not a TPU)") if platform() == "CPU" else f"xla ({platform()})"

    def plan(self, nprocs: int | None) -> Plan:
        environment: dict[str, str | None] = {"PJRT_DEVICE": platform(), **LOOPBACK_ONLY}
        environment |= dict.fromkeys(["PJRT_LOCAL_PROCESS_RANK", "PJRT_LOCAL_PROCESS_COUNT"])  # the launcher's to set
        preload = ("torch_xla",)
        if platform() == "TPU":
            if is_started():
                raise BackendError(
                    "This process already holds the TPU, so spawn()'s ranks can't have it. Restart Python "
                    "(in a notebook, the kernel), and use the device only inside the function that you spawn."
                )
            chips = hardware.tpu_chips()
            if not chips:
                raise BackendError("PJRT_DEVICE is TPU, but this machine has no TPU. Unset PJRT_DEVICE.")
            bounds = os.environ.get("TPU_PROCESS_BOUNDS")
            processes = min(chips, math.prod(map(int, bounds.split(",")))) if bounds else chips
            replicated = _wants_all(nprocs, processes * hardware.tpu_cores_per_chip())
            if replicated and os.environ.get("TPU_PROCESS_ADDRESSES") == "local":
                environment.update(dict.fromkeys(_ONE_PROCESS_PRESETS))
            return Plan(processes if replicated else 1, environment, preload, replicated)
        if platform() != "CPU":
            raise BackendError(f"PJRT_DEVICE is {platform()!r}, but spawn() knows TPU and CPU. Set one, or unset it.")
        threads = _replica_threads()
        if threads > 1 and _wants_all(nprocs, threads):
            return Plan(1, environment | replica_thread_settings(threads), preload, replicated=True)
        return Plan(cpu_processes(nprocs), environment, preload)

    def run(self, plan: Plan, process: int, rank_main: Callable[[Seat], None]) -> None:
        launcher = self._xla._internal.pjrt

        def replica_main() -> None:
            # Autograd's own threads would not know which replica they work for.
            with torch.autograd.set_multithreading_enabled(False):
                rank_main(replica_seat() or Seat())

        if plan.replicated:
            _fork_in_turns()
            # What torch_xla's launcher runs in each of its processes. Its process pool would lose
            # results, signals and notebook functions, so devshim starts the processes itself.
            launcher._run_thread_per_device(process, plan.processes, replica_main, launcher.initialize_multiprocess)
        else:
            launcher.initialize_singleprocess()
            rank_main(Seat(process, plan.processes, process, plan.processes))

    def device(self, seat: Seat) -> torch.device:
        if not is_started():
            XlaBackend.started_here = True
            if seat.size > 1 and platform() == "TPU":  # under torchrun, each process must take its own chip
                self._xla._internal.pjrt.initialize_multiprocess(seat.local_rank, seat.local_size or seat.size)
        device: torch.device = self._xla.device()
        if self._waiting_seed is not None:
            self.seed(self._waiting_seed)
        return device

    def take_over(self, device: torch.device, peers: Peers) -> Callable[[], None]:
        return lambda: None

    def carrier(self, seat: Seat) -> torch.device:
        device = self.device(seat)
        # Without these settings, a host program's replica threads would deadlock in XLA's collectives.
        unsafe = platform() == "CPU" and any(name not in os.environ for name in replica_thread_settings(seat.size))
        return torch.device("cpu") if unsafe or replica_seat() is None else device

    def connect(self, carrier: torch.device, peers: Peers) -> Transport:
        if carrier.type == "cpu":
            return GroupTransport(carrier, peers)
        ordinals = peers.share(self._xla.runtime.global_ordinal())
        return XlaTransport(self, carrier, peers, ordinals, on_cpu=platform() == "CPU")

    def announce(self, seat: Seat, compose: Callable[[str | None], str]) -> str:
        runtime = self._xla.runtime
        if runtime.process_count() == 1:
            with self._lock:  # the first thread to come holds the hub, whose clock then covers a late rank 0
                self._announcement = self._announcement or compose(None)
            return self._announcement
        host = None if seat.is_one_host else runtime.get_master_ip()
        own = compose(host).encode() if seat.rank == 0 else b""
        return b"".join(self._xla.core.xla_model.xla_rendezvous(own)).decode()

    def end_step(self, device: torch.device, wait: bool = False) -> None:
        native = self._xla._XLAC
        # A sync moves the generator on. Putting it back makes the draws independent of where steps end.
        state = native._xla_get_rng_seed("")
        self._xla.sync(wait=wait)
        native._xla_set_rng_seed(state, "")
        if wait:
            native._xla_wait_device_ops(devices=native._xla_real_devices([str(device)]))

    def upload(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Callable[[], list[torch.Tensor]]:
        moved: list[torch.Tensor] = self._xla._XLAC._xla_tensors_from_aten(tensors, [str(device)] * len(tensors))
        return lambda: moved

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        detached = [tensor.detach() for tensor in tensors]
        own = [tensor for tensor in detached if tensor.device.type == self.name]
        if not own:
            return [tensor.cpu() for tensor in detached]
        # Reading in mid-step would run the graph once for this and once more when the step ends.
        self.end_step(own[0].device)
        fetched = iter(self._xla._XLAC._xla_get_cpu_tensors(own))
        return [next(fetched) if tensor.device.type == self.name else tensor.cpu() for tensor in detached]

    def seed(self, seed: int) -> None:
        self._waiting_seed = None if is_started() else seed
        if is_started():
            self._xla._XLAC._xla_set_rng_seed(seed, "")

    def random_state(self, device: torch.device) -> Any:
        return self._xla._XLAC._xla_get_rng_seed("")

    def set_random_state(self, seat: Seat, state: Any) -> None:
        self.seed(state)

    def has_bfloat16(self, device: torch.device) -> bool:
        return True

    def counts(self) -> Counts:
        value = self._xla._XLAC._xla_counter_value
        compiles = value("UncachedCompile") or 0
        return Counts(compiles, compiles + (value("CachedCompile") or 0))

    def fallbacks(self) -> dict[str, int]:
        native = self._xla._XLAC
        return {name: native._xla_counter_value(name) or 0 for name in native._get_executed_fallback_ops()}


def _fork_in_turns() -> None:
    """Replica threads start their loader workers at once, and filelock, which torch uses, refuses overlapping forks."""
    fork, lock = os.fork, threading.Lock()

    def fork_in_turn() -> int:
        with lock:
            return fork()

    os.fork = fork_in_turn


def _replica_threads() -> int:
    text = os.environ.get("CPU_NUM_DEVICES", "1")
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"CPU_NUM_DEVICES is {text!r}. Set it to a number of replicas, or unset it.")
    return int(text)


def _wants_all(nprocs: int | None, devices: int) -> bool:
    if nprocs not in (None, 1, devices):
        raise ValueError(
            f"nprocs is {nprocs}, but torch_xla's launcher allows only 1 or {devices} here. "
            "Pass one of those, or None for all."
        )
    return nprocs != 1
