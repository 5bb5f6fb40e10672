"""All that differs between devices."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

# Every rank's descriptors travel in one message, which holds 253 of them.
MAX_PROCESSES = 128
FOLDS: dict[str, Any] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "prod": torch.mul}


class Seat(NamedTuple):
    """A rank's place. `local_size` is the number of ranks on its host, where that is known."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = 1

    @property
    def is_one_host(self) -> bool:
        return self.local_size == self.size


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to start a backend's ranks on this host."""

    processes: int
    environment: dict[str, str | None] = dataclasses.field(default_factory=dict)  # None unsets
    preload: tuple[str, ...] = ()  # slow imports that are safe to fork after
    replicated: bool = False  # the device's runtime, and not the process's index, decides the ranks
    # The device's library reads torchrun's variables when torch is imported, so ranks can't be forked.
    like_torchrun: bool = False


class Peers(NamedTuple):
    """What a backend may use to reach the other ranks."""

    seat: Seat
    timeout: float
    store: Callable[[], "dist.Store"]  # an empty namespace that all ranks share
    share: Callable[[Any], list[Any]]  # every rank's small value


class Counts(NamedTuple):
    compiles: int = 0
    executions: int = 0


class Transport(Protocol):
    """Collectives over flat tensors of one length on the carrier. Each may overwrite its argument."""

    def all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        """`op` is sum, min, max or prod. It need not propagate NaN through min and max."""

    def start_sum(self, flat: torch.Tensor) -> Callable[[], object]:
        """Starts a sum in place, and returns what waits for it."""

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        """One row a rank."""

    def broadcast(self, flat: torch.Tensor, source: int) -> torch.Tensor: ...


class Backend(Protocol):
    name: str
    lazy: bool  # operators are recorded, and run when the step ends
    widest_float: torch.dtype

    def label(self) -> str:
        """For the line that says what is really used."""

    def plan(self, nprocs: int | None) -> Plan:
        """Runs in `spawn`'s caller, and starts no runtime there."""

    def run(self, plan: Plan, process: int, rank_main: Callable[[Seat], None]) -> None:
        """Runs in each new process, and calls `rank_main` for each rank that it holds."""

    def device(self, seat: Seat) -> torch.device:
        """This rank's device. It may start the runtime, and leaves the current device alone."""

    def take_over(self, device: torch.device, peers: Peers) -> Callable[[], None]:
        """Sets up what `spawn` promises a rank, and returns what undoes it."""

    def carrier(self, seat: Seat) -> torch.device:
        """Where tensors must be for a collective: this rank's device, or the CPU."""

    def connect(self, carrier: torch.device, peers: Peers) -> Transport: ...

    def announce(self, seat: Seat, compose: Callable[[str | None], str]) -> str:
        """Carries rank 0's `compose(public host)` to ranks that have only this runtime in common."""

    def end_step(self, device: torch.device, wait: bool = False) -> None:
        """Runs what was recorded. It never changes later random draws."""

    def upload(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Callable[[], list[torch.Tensor]]:
        """Starts copying to the device, and returns what hands over the copies."""

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors on the CPU, detached."""

    def seed(self, seed: int) -> None:
        """Seeds the device's generator, without starting its runtime."""

    def random_state(self, device: torch.device) -> Any: ...

    def set_random_state(self, seat: Seat, state: Any) -> None: ...

    def has_bfloat16(self, device: torch.device) -> bool: ...

    def counts(self) -> Counts:
        """Graphs so far, in this process."""

    def fallbacks(self) -> dict[str, int]:
        """Operators that have run on the CPU in the device's place, in this process."""
