"""The backend for TorchTPU, an eager device named "tpu". It is `EagerBackend`, but for the rules of its version 0.2.

A process has one device, which it can't change. The library reads the world from variables when torch is imported, so
each rank is a new interpreter.
"""

import os
import socket
from typing import Any

import torch

from .._utils.errors import BackendError
from . import ddp
from .eager import EagerBackend
from .protocol import LOOPBACK_ADDRESS, TPU_IS_HELD, LaunchPlan, RankInfo

_ADDRESSES_VARIABLE = "TORCH_TPU_SLICEBUILDER_ADDRESSES"  # One address for each rank, on all hosts.
_TORCHRUN_CURE = (
    "Export the variables that `python -m torch.tpu.distributed` prints, and start the ranks with torchrun."
)


class TorchTpuBackend(EagerBackend):
    def __init__(self) -> None:
        super().__init__("tpu")
        self._tpu: Any = torch.get_device_module("tpu")

    def plan_launch(self, nprocs: int | None) -> LaunchPlan:
        if self._tpu.is_initialized():
            raise BackendError(TPU_IS_HELD)
        plan = super().plan_launch(nprocs)
        if plan.num_processes == 1:
            return LaunchPlan(1, plan.environment, needs_new_interpreters=True)
        if "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
            raise BackendError(f"This TPU has several hosts, and spawn() starts TorchTPU on one. {_TORCHRUN_CURE}")
        self._set_launch_variables(plan.num_processes)
        rendezvous = {"MASTER_ADDR": LOOPBACK_ADDRESS, "MASTER_PORT": str(_find_free_port())}
        return LaunchPlan(plan.num_processes, plan.environment | rendezvous, needs_new_interpreters=True)

    def _set_launch_variables(self, num_processes: int) -> None:
        try:
            self._tpu.distributed.set_tpu_launch_env(nproc_per_node=num_processes)
        except RuntimeError as error:
            raise ValueError(f"nprocs is {num_processes}, which this TPU can't serve: {error}. Leave it out.") from None
        # That call never changes a variable that is set, and the ranks would wait for good for one that isn't coming.
        num_addresses = len(os.environ[_ADDRESSES_VARIABLE].split(","))
        if num_addresses != num_processes:
            raise ValueError(
                f"nprocs is {num_processes}, but TorchTPU has been set up for {num_addresses} ranks, by an earlier "
                f"launch or by {_ADDRESSES_VARIABLE}. Pass {num_addresses}, or restart Python without that variable."
            )

    def device(self, rank_info: RankInfo) -> torch.device:
        if rank_info.world_size > 1 and _ADDRESSES_VARIABLE not in os.environ:
            raise BackendError(f"TorchTPU needs {_ADDRESSES_VARIABLE} on several ranks. {_TORCHRUN_CURE}")
        if rank_info.world_size > 1:
            ddp.watch_for_wrappers()
        return torch.device("tpu", torch.accelerator.current_device_index())

    def _make_current(self, device: torch.device) -> None:
        """The process's one device is always current."""

    def get_rng_state(self, device: torch.device) -> Any:
        # From torch 2.13 on, `torch.tpu.get_rng_state` raises unless torch itself calls it.
        return self._tpu.default_generators[device.index].get_state()


def _find_free_port() -> int:
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as listener:
        port: int = listener.getsockname()[1]
        return port
