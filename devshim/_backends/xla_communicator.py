"""XLA's own collectives, between the replicas of one runtime.

Each platform has one collective that can be relied on, and the others are built from it. On a TPU that is the
all-reduce. On the CPU platform it is the all-gather, because the all-reduce deadlocks there unless all replicas
compile the same graph, one at a time.

Every collective is a graph of its own. The step ends before it, since ranks with unequal batches would otherwise
compile different programs around it, and after it, so that any rank may read the result without the others. Only on a
TPU, and only if the ranks' shares are equal, may a sum in the middle of a step stay in its graph.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence

import torch

from .protocol import REDUCE_FUNCTIONS, Backend, RendezvousInfo


def replica_thread_variables(num_threads: int) -> dict[str, str | None]:
    """Return the variables that collectives between replica threads need on the CPU platform."""
    return {
        # Without these two, collectives deadlock at random.
        "XLA_THREAD_POOL_SIZE": str(max(2 * num_threads, os.cpu_count() or 1)),
        "PJRT_CPU_ASYNC_CLIENT": "0",
        # Without this, an infinity in one collective spoils the result of the next.
        "DISABLE_NUMERIC_CC_TOKEN": "1",
    }


class XlaCommunicator:
    """Implements `Communicator`. `ordinals` holds XLA's replica number for each rank."""

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        rendezvous: RendezvousInfo,
        ordinals: list[int],
        on_cpu_platform: bool,
    ) -> None:
        self._backend = backend
        self._device = device
        self._rendezvous = rendezvous
        self._rank = rendezvous.rank_info.rank
        self._world_size = rendezvous.rank_info.world_size
        self._replica_groups = [ordinals]
        self._on_cpu_platform = on_cpu_platform
        self._xm = sys.modules["torch_xla.core.xla_model"]

    def all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        # A TPU has no 64-bit arithmetic of its own, and XLA is reported to emulate only an all-reduce's sum.
        is_native_op = op == "sum" or (flat.is_floating_point() and flat.element_size() <= 4)
        if is_native_op and not self._on_cpu_platform:
            return self._native_all_reduce(flat, op)
        rows = self._native_all_gather(flat) if self._on_cpu_platform else self._all_gather_by_sum(flat)
        result: torch.Tensor = functools.reduce(REDUCE_FUNCTIONS[op], rows)
        self._end_step()
        return result

    def start_sum(self, flat: torch.Tensor) -> Callable[[], object]:
        return lambda: flat.copy_(self.all_reduce(flat, "sum"))

    def sum_all(self, flats: Sequence[torch.Tensor], in_graph: bool = False) -> list[torch.Tensor]:
        if self._on_cpu_platform:
            return [self.all_reduce(flat, "sum") for flat in flats]
        if not in_graph:
            self._end_step()
        sums: list[torch.Tensor] = self._xm.all_reduce("sum", list(flats), groups=self._replica_groups, pin_layout=True)
        if not in_graph:
            self._end_step()
        return sums

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        if not self._on_cpu_platform:
            return self._all_gather_by_sum(flat)
        rows = self._native_all_gather(flat)
        self._end_step()
        return rows

    def broadcast(self, flat: torch.Tensor, src: int) -> torch.Tensor:
        return self._sum_any_dtype(flat if self._rank == src else _additive_identity(flat))

    def _all_gather_by_sum(self, flat: torch.Tensor) -> torch.Tensor:
        own_row_only = [flat if rank == self._rank else _additive_identity(flat) for rank in range(self._world_size)]
        return self._sum_any_dtype(torch.cat(own_row_only)).view(self._world_size, -1)

    def _sum_any_dtype(self, flat: torch.Tensor) -> torch.Tensor:
        if flat.is_complex():
            return torch.complex(self._sum_any_dtype(flat.real), self._sum_any_dtype(flat.imag))
        if flat.element_size() < 4 and not flat.is_floating_point():
            return self.all_reduce(flat.int(), "sum").to(flat.dtype)
        return self.all_reduce(flat, "sum")

    def _native_all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        self._end_step()
        xla_op = "mul" if op == "prod" else op
        # Each replica compiles by itself, so the layout is pinned.
        result: torch.Tensor = self._xm.all_reduce(xla_op, flat, groups=self._replica_groups, pin_layout=True)
        self._end_step()
        return result

    def _native_all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        # A replica that is 15 s late aborts the process, so all finish their own work and pass a barrier first.
        self._backend.end_step(self._device, wait=True)
        self._rendezvous.all_gather(None)
        gathered: torch.Tensor = self._xm.all_gather(
            flat, groups=self._replica_groups, pin_layout=False, channel_id=1, use_global_device_ids=True
        )
        return gathered.view(self._world_size, -1)

    def _end_step(self) -> None:
        self._backend.end_step(self._device, wait=self._on_cpu_platform)


def _additive_identity(like: torch.Tensor) -> torch.Tensor:
    """Return a tensor that changes nothing when added. For floats that is -0.0: adding 0.0 would turn -0.0 into 0.0."""
    return torch.full_like(like, -0.0 if like.is_floating_point() else 0)
