"""What a backend must provide, and the records that it exchanges with the rest of devshim."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from .._utils.errors import BackendError

# `spawn` hands every process's socket to the fork server in one message, which holds 253 file descriptors.
MAX_PROCESSES = 128
# The elementwise function behind each reduce op.
REDUCE_FUNCTIONS: dict[str, Any] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "prod": torch.mul}
LOOPBACK_ADDRESS = "127.0.0.1"
TPU_IS_HELD = (
    "This process already holds the TPU, so spawn()'s ranks can't have it. Restart Python "
    "(in a notebook, the kernel), and use the device only inside the function that you spawn."
)


class RankInfo(NamedTuple):
    """One rank's numbers. The defaults describe a world of one."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int | None = 1  # The number of ranks on this node, or None if the launcher didn't say.
    is_local_rank_known: bool = True  # If the launcher didn't say, `local_rank` is just the rank.
    shares_process: bool = False  # It is one of several replica threads in its process.

    @property
    def is_single_node(self) -> bool:
        """Whether all ranks are known to be on this node."""
        return self.local_world_size == self.world_size

    def as_variables(self) -> dict[str, str]:
        """Return torchrun's variables for this rank, which other libraries read."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
        }


@dataclasses.dataclass(frozen=True)
class LaunchPlan:
    """How `spawn` starts a backend's ranks on this node."""

    num_processes: int
    # Variables to set in each process. None unsets one.
    environment: dict[str, str | None] = dataclasses.field(default_factory=dict)
    # Slow imports that the fork server may do once for all processes.
    preload: tuple[str, ...] = ()
    # The device's runtime numbers the ranks, and a process may run several, each in a replica thread.
    uses_replicas: bool = False
    # The device's library reads torchrun's variables when torch is imported, so each rank needs a new interpreter.
    needs_new_interpreters: bool = False
    # What the start-up line says is used, if that is more than the backend's own label.
    label: str | None = None


class RendezvousInfo(NamedTuple):
    """What a backend may use to connect to the other ranks. All ranks call each function together."""

    rank_info: RankInfo
    timeout: float
    new_store: Callable[[], "dist.Store"]  # Returns an empty store that all ranks share.
    all_gather: Callable[[Any], list[Any]]  # Gathers a small Python value through the control channel.
    node_address: Callable[[], str]  # Returns an IP address of this node that the other ranks can reach.


class GraphCounts(NamedTuple):
    """How many graphs a lazy device has compiled and run."""

    compiles: int = 0
    executions: int = 0


class Communicator(Protocol):
    """Collectives on flat tensors, which have one length on all ranks and are on the backend's `comm_device`.

    Each may overwrite its argument. None can detect a mismatch, so the ranks agree on the call first.
    """

    def all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        """Reduce with "sum", "min", "max" or "prod". The min and max may lose a NaN."""

    def start_sum(self, flat: torch.Tensor) -> Callable[[], object]:
        """Start an all-reduce that sums in place. Return a function that waits for it."""

    def sum_all(self, flats: Sequence[torch.Tensor], in_graph: bool = False) -> list[torch.Tensor]:
        """Sum several tensors. With `in_graph`, all ranks record the same operators, so a lazy device may go on."""

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        """Return a matrix with one row for each rank."""

    def broadcast(self, flat: torch.Tensor, src: int) -> torch.Tensor:
        """Return rank `src`'s tensor."""


class Backend(Protocol):
    """One kind of device. There is one instance for each name in a process."""

    name: str
    is_lazy: bool  # Operators are only recorded, and run when the step ends.
    widest_float: torch.dtype
    has_sync_batch_norm_kernels: bool  # Those that torch's `SyncBatchNorm` is built from.

    def label(self) -> str:
        """Describe what is really used, for the line that `spawn` prints."""

    def plan_launch(self, nprocs: int | None) -> LaunchPlan:
        """Decide how to start `nprocs` ranks. This runs in `spawn`'s caller, and must start no runtime there."""

    def plan_sharded_launch(self, nprocs: int | None) -> LaunchPlan:
        """Like `plan_launch`, for a run that shards its model over `nprocs` devices."""

    def run_ranks(self, plan: LaunchPlan, process_index: int, rank_main: Callable[[RankInfo], None]) -> None:
        """In a process that `spawn` started, call `rank_main` for each rank that the process holds."""

    def device(self, rank_info: RankInfo) -> torch.device:
        """Return this rank's device, which may start the runtime. A calling program's current device is left alone."""

    def init_process_group(self, device: torch.device, rendezvous: RendezvousInfo) -> Callable[[], None]:
        """Make `device` current and create the default process group. Return a function that destroys the group."""

    def comm_device(self, rank_info: RankInfo) -> torch.device:
        """Return where tensors must be for the communicator: this rank's device, or the CPU."""

    def make_communicator(self, comm_device: torch.device, rendezvous: RendezvousInfo) -> Communicator:
        """Connect to the other ranks. All ranks call this together."""

    def share_coordinator_address(self, rank_info: RankInfo, start_coordinator: Callable[[str | None], str]) -> str:
        """Call `start_coordinator` once, and return its result on ranks that share only this device runtime.

        Its argument is rank 0's address as other nodes know it, or None if there are no other nodes.
        """

    def end_step(self, device: torch.device, wait: bool = False) -> None:
        """Run what was recorded, and with `wait` block until the device is idle. Later random draws don't change."""

    def upload(
        self, tensors: Sequence[torch.Tensor], device: torch.device, *, never_overwritten: bool = False
    ) -> Callable[[], list[torch.Tensor]]:
        """Start copying CPU tensors to the device. Return a function that gives the copies, ready for use.

        The tensors may be overwritten once this returns. A promise that they won't be can save a copy.
        """

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the tensors on the CPU, detached."""

    def seed(self, seed: int) -> None:
        """Seed the device's generator, without starting its runtime."""

    def get_rng_state(self, device: torch.device) -> Any:
        """Return the state of the device's generator, in a form that a checkpoint can hold."""

    def set_rng_state(self, rank_info: RankInfo, state: Any) -> None:
        """Restore the generator of this rank's device."""

    def has_bfloat16(self, device: torch.device) -> bool:
        """Whether the device computes in bfloat16 natively."""

    def graph_counts(self) -> GraphCounts:
        """Count the graphs so far, in this process."""

    def num_traced_operators(self) -> int:
        """Count the operators that a lazy device has recorded for a graph so far, in this process."""

    def fallback_counts(self) -> dict[str, int]:
        """Count, by operator, the calls that ran on the CPU because the device has no kernel, in this process."""


class BackendUnavailable(Exception):
    """A backend can't run here. Users get it as a `BackendError`, and `python -m devshim` lists the reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # The cause and the cure. It starts in lower case, to follow a "but".

    def as_backend_error(self, name: str) -> BackendError:
        return BackendError(f"The backend {name!r} was asked for, but {self.reason}")


def check_num_cpu_processes(nprocs: int | None) -> int:
    """Return the number of processes for a backend that has no devices to count."""
    if nprocs is not None and nprocs > MAX_PROCESSES:
        raise ValueError(f"nprocs is {nprocs}, but spawn() starts at most {MAX_PROCESSES} ranks. Pass fewer.")
    return nprocs or 1
