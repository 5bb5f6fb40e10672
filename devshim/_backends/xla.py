"""The XLA backend, on torch_xla: a TPU, or XLA's CPU platform.

Ranks come in two forms. With one process for each rank and no replication, they reduce through gloo on the CPU. As
replicas of one runtime, they use XLA's own collectives: on a TPU, or as threads when `CPU_NUM_DEVICES` is set.

Importing torch_xla takes seconds and patches torch, so that waits until a device is needed.
"""

import dataclasses
import importlib
import importlib.metadata
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._utils.errors import BackendError
from .._utils.log import keep_root_handlers
from .._utils.text import counted
from . import hardware, xla_compat, xla_patches
from .process_groups import LOOPBACK_VARIABLES, ProcessGroupCommunicator, init_default_group
from .protocol import (
    TPU_IS_HELD,
    BackendUnavailable,
    Communicator,
    GraphCounts,
    LaunchPlan,
    RankInfo,
    RendezvousInfo,
    check_num_cpu_processes,
)
from .xla_communicator import XlaCommunicator, replica_thread_variables

# Kaggle presets these for one process that holds every chip, which defeats a process for each chip.
_KAGGLE_PRESETS = ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")
_PRELOAD = ("torch_xla",)
# How the counters' names start for the operators that only move or create a tensor, and compute nothing.
_TRANSFER_COUNTERS = ("xla::_copy_from", "xla::_to_c", "xla::_propagate", "xla::empty", "xla::detach", "xla::lift")


def platform() -> str:
    """Return the PJRT platform that torch_xla will choose, such as "TPU" or "CPU"."""
    if chosen := os.environ.get("PJRT_DEVICE"):
        return chosen
    return "TPU" if hardware.num_tpu_chips() and hardware.is_installed("libtpu") else "CPU"


def has_tpu() -> bool:
    return platform() == "TPU" and hardware.is_installed("torch_xla")


def replica_rank_info() -> RankInfo | None:
    """Return this thread's rank among the replicas of a started runtime, or None unless there are several."""
    runtime = sys.modules["torch_xla"].runtime
    if not xla_compat.is_replication_set_up() or runtime.world_size() == 1:
        return None
    num_threads = runtime.addressable_device_count()
    return RankInfo(
        runtime.global_ordinal(),
        runtime.world_size(),
        runtime.local_ordinal(),
        runtime.local_process_count() * num_threads,
        shares_process=num_threads > 1,
    )


class XlaBackend:
    """Implements `Backend`, which documents the methods."""

    name = "xla"
    is_lazy = True
    has_sync_batch_norm_kernels = False
    # A runtime that devshim started is no sign that the calling program wants XLA.
    started_by_devshim = False

    def __init__(self) -> None:
        _check_installation()
        self.widest_float = torch.float64 if platform() == "CPU" else torch.float32
        self._module: Any = None
        self._pending_seed: int | None = None  # A seed that waits for the runtime to start.
        self._coordinator_address = ""
        self._lock = threading.Lock()  # Replica threads share this object.

    def _import_torch_xla(self) -> Any:
        if self._module is None:
            os.environ.setdefault("PJRT_DEVICE", platform())
            try:
                with self._lock, keep_root_handlers():
                    importlib.import_module("torch_xla.core.xla_model")
                    importlib.import_module("torch_xla.debug.metrics")
                    xla_patches.install()
            except ImportError as error:
                raise BackendError(
                    f"torch_xla is installed, but can't be imported: {error}. Reinstall it together with torch. "
                    "If libpython is missing, add this Python's lib folder to LD_LIBRARY_PATH."
                ) from None
            self._module = sys.modules["torch_xla"]
        return self._module

    @property
    def _xm(self) -> Any:
        return self._import_torch_xla().core.xla_model

    def label(self) -> str:
        if platform() == "CPU":
            return hardware.with_unused_accelerator_hint("xla (CPU platform, not a TPU)")
        return f"xla ({platform()})"

    def plan_launch(self, nprocs: int | None) -> LaunchPlan:
        environment: dict[str, str | None] = {
            "PJRT_DEVICE": platform(),
            # torch_xla sets these two in each process, but only if they are unset.
            "PJRT_LOCAL_PROCESS_RANK": None,
            "PJRT_LOCAL_PROCESS_COUNT": None,
            **LOOPBACK_VARIABLES,
        }
        if platform() == "TPU":
            return _plan_tpu_launch(nprocs, environment)
        if platform() == "CPU":
            return _plan_cpu_launch(nprocs, environment)
        raise BackendError(f"PJRT_DEVICE is {platform()!r}, but spawn() knows TPU and CPU. Set one, or unset it.")

    def plan_sharded_launch(self, nprocs: int | None) -> LaunchPlan:
        plan = self.plan_launch(1)  # With SPMD, one process drives all devices.
        if platform() == "CPU":
            num_devices = check_num_cpu_processes(nprocs or int(os.environ.get("CPU_NUM_DEVICES", "1")))
            plan.environment["CPU_NUM_DEVICES"] = str(num_devices)
        else:
            num_devices = hardware.num_tpu_chips() * hardware.tpu_cores_per_chip()
            if nprocs not in (None, num_devices):
                raise ValueError(
                    f"nprocs is {nprocs}, but a sharded run uses all {num_devices} devices of a TPU. Leave it out."
                )
        return dataclasses.replace(plan, label=f"{self.label()}, with SPMD over {counted(num_devices, 'device')}")

    def run_ranks(self, plan: LaunchPlan, process_index: int, rank_main: Callable[[RankInfo], None]) -> None:
        def replica_main() -> None:
            # Autograd's own threads would not know which replica they work for.
            with torch.autograd.set_multithreading_enabled(False):
                rank_main(replica_rank_info() or RankInfo())

        self._import_torch_xla()
        if plan.uses_replicas:
            xla_compat.init_multiprocess(process_index, plan.num_processes)
            # libtpu has just set a native handler of its own, which Python doesn't know of.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            xla_compat.run_replica_threads(process_index, plan.num_processes, replica_main)
        else:
            xla_compat.init_single_process()
            rank_main(RankInfo(process_index, plan.num_processes, process_index, plan.num_processes))

    def device(self, rank_info: RankInfo) -> torch.device:
        torch_xla = self._import_torch_xla()
        if not xla_compat.is_runtime_started():
            XlaBackend.started_by_devshim = True
            if rank_info.world_size > 1 and platform() == "TPU":  # Under torchrun, each process takes its own chip.
                xla_compat.init_multiprocess(rank_info.local_rank, rank_info.local_world_size or rank_info.world_size)
        device: torch.device = torch_xla.device()
        if self._pending_seed is not None:
            self.seed(self._pending_seed)
        return device

    def init_process_group(self, device: torch.device, rendezvous: RendezvousInfo) -> Callable[[], None]:
        return init_default_group(device, rendezvous)

    def comm_device(self, rank_info: RankInfo) -> torch.device:
        device = self.device(rank_info)
        if replica_rank_info() is None:
            return torch.device("cpu")
        # If the calling program started replica threads without these variables, XLA's collectives would deadlock.
        needed_variables = replica_thread_variables(rank_info.world_size)
        if platform() == "CPU" and not all(name in os.environ for name in needed_variables):
            return torch.device("cpu")
        return device

    def make_communicator(self, comm_device: torch.device, rendezvous: RendezvousInfo) -> Communicator:
        if comm_device.type == "cpu":
            return ProcessGroupCommunicator(comm_device, rendezvous)
        ordinals = rendezvous.all_gather(self._import_torch_xla().runtime.global_ordinal())
        return XlaCommunicator(self, comm_device, rendezvous, ordinals, on_cpu_platform=platform() == "CPU")

    def share_coordinator_address(self, rank_info: RankInfo, start_coordinator: Callable[[str | None], str]) -> str:
        runtime = self._import_torch_xla().runtime
        if runtime.process_count() == 1:
            # The first thread to get here starts it, so that the timeout also covers a rank 0 that is late.
            with self._lock:
                if not self._coordinator_address:
                    self._coordinator_address = start_coordinator(None)
            return self._coordinator_address
        host = None if rank_info.is_single_node else runtime.get_master_ip()  # On a pod this is a collective.
        address = start_coordinator(host) if rank_info.rank == 0 else ""
        return b"".join(self._xm.xla_rendezvous(address.encode())).decode()

    def end_step(self, device: torch.device, wait: bool = False) -> None:
        xm = self._xm
        # A sync advances the generator. Putting it back makes the draws independent of where steps end.
        rng_state = xm.get_rng_state()
        self._module.sync(wait=wait, reset_scope=False)  # Resetting raises inside the profiler's `Trace`.
        xm.set_rng_state(rng_state)
        if wait:
            xm.wait_device_ops(xm.xla_real_devices([str(device)]))

    def upload(
        self, tensors: Sequence[torch.Tensor], device: torch.device, *, never_overwritten: bool = False
    ) -> Callable[[], list[torch.Tensor]]:
        copies: list[torch.Tensor] = self._xm.send_cpu_data_to_device(list(tensors), device)
        return lambda: copies

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = [tensor.detach() for tensor in tensors]
        on_xla = [index for index, tensor in enumerate(results) if tensor.device.type == "xla"]
        if on_xla:
            # Reading in mid-step would run the graph once for this, and once more when the step ends.
            self.end_step(results[on_xla[0]].device)
            for index, cpu_copy in zip(on_xla, xla_compat.copy_to_cpu([results[index] for index in on_xla])):
                results[index] = cpu_copy
        return [tensor.cpu() for tensor in results]

    def seed(self, seed: int) -> None:
        if xla_compat.is_runtime_started():
            self._pending_seed = None
            self._xm.set_rng_state(seed)
        else:
            self._pending_seed = seed

    def get_rng_state(self, device: torch.device) -> Any:
        return self._xm.get_rng_state()

    def set_rng_state(self, rank_info: RankInfo, state: Any) -> None:
        self.seed(state)  # On XLA, the generator's whole state is a seed.

    def has_bfloat16(self, device: torch.device) -> bool:
        return True

    def graph_counts(self) -> GraphCounts:
        metrics = self._import_torch_xla().debug.metrics
        compiles = metrics.counter_value("UncachedCompile") or 0
        cache_hits = metrics.counter_value("CachedCompile") or 0
        return GraphCounts(compiles, executions=compiles + cache_hits)

    def num_traced_operators(self) -> int:
        metrics = self._import_torch_xla().debug.metrics
        operators = [name for name in metrics.counter_names() if name.startswith("xla::")]
        return sum(metrics.counter_value(name) for name in operators if not name.startswith(_TRANSFER_COUNTERS))

    def fallback_counts(self) -> dict[str, int]:
        metrics = self._import_torch_xla().debug.metrics
        return {operator: metrics.counter_value(operator) or 0 for operator in metrics.executed_fallback_ops()}


def _check_installation() -> None:
    if not hardware.is_installed("torch_xla"):
        raise BackendUnavailable(
            "torch_xla is not installed. "
            "Run: pip install torch==2.9.0 torch_xla==2.9.0 (on a TPU, 'torch_xla[tpu]==2.9.0')."
        )
    version = importlib.metadata.version("torch_xla")
    release = version.split(".")[:2]
    if release != torch.__version__.split(".")[:2]:
        raise BackendUnavailable(
            f"torch_xla {version} needs the torch of the same release, and this is torch {torch.__version__}. "
            f"Run: pip install 'torch=={'.'.join(release)}.*', then restart Python."
        )


def _plan_tpu_launch(nprocs: int | None, environment: dict[str, str | None]) -> LaunchPlan:
    if xla_compat.is_runtime_started():
        raise BackendError(TPU_IS_HELD)
    num_processes = hardware.num_tpu_chips()
    if num_processes == 0:
        raise BackendError("PJRT_DEVICE is TPU, but this machine has no TPU. Unset PJRT_DEVICE.")
    if bounds := os.environ.get("TPU_PROCESS_BOUNDS"):
        num_processes = min(num_processes, math.prod(map(int, bounds.split(","))))
    _check_one_or_all(nprocs, num_processes * hardware.tpu_cores_per_chip())
    if nprocs == 1:
        return LaunchPlan(1, environment, _PRELOAD)
    if os.environ.get("TPU_PROCESS_ADDRESSES") == "local":
        environment = environment | dict.fromkeys(_KAGGLE_PRESETS)
    return LaunchPlan(num_processes, environment, _PRELOAD, uses_replicas=True)


def _plan_cpu_launch(nprocs: int | None, environment: dict[str, str | None]) -> LaunchPlan:
    text = os.environ.get("CPU_NUM_DEVICES", "1")
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"CPU_NUM_DEVICES is {text!r}. Set it to a number of replicas, or unset it.")
    num_threads = int(text)
    if num_threads == 1 or nprocs == 1:
        return LaunchPlan(check_num_cpu_processes(nprocs), environment, _PRELOAD)
    _check_one_or_all(nprocs, num_threads)
    return LaunchPlan(1, environment | replica_thread_variables(num_threads), _PRELOAD, uses_replicas=True)


def _check_one_or_all(nprocs: int | None, num_devices: int) -> None:
    if nprocs not in (None, 1, num_devices):
        raise ValueError(
            f"nprocs is {nprocs}, but torch_xla's launcher allows only 1 or {num_devices} here. "
            "Pass one of those, or None for all."
        )
