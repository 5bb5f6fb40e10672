"""XLA's own collectives, between the replicas of one runtime."""

import os
import sys
from collections.abc import Callable

import torch

from .protocol import FOLDS, Backend, Peers


def replica_thread_settings(threads: int) -> dict[str, str | None]:
    """Without these, collectives on the CPU platform deadlock at random, or an infinity poisons the next one."""
    pool = max(2 * threads, os.cpu_count() or 1)
    return {"XLA_THREAD_POOL_SIZE": str(pool), "PJRT_CPU_ASYNC_CLIENT": "0", "DISABLE_NUMERIC_CC_TOKEN": "1"}


class XlaTransport:
    """`ordinals` is each rank's replica. Every collective ends the step, so any rank may read its result alone."""

    def __init__(self, backend: Backend, device: torch.device, peers: Peers, ordinals: list[int], on_cpu: bool) -> None:
        self.device = device
        self._backend, self._peers, self._groups, self._on_cpu = backend, peers, [ordinals], on_cpu
        self._xm = sys.modules["torch_xla.core.xla_model"]

    def all_reduce(self, flat: torch.Tensor, op: str) -> torch.Tensor:
        if self._on_cpu:
            # There, XLA's all-reduce deadlocks unless all replicas compile the same graph, one at a time.
            result, *others = self._gather(flat)
            for other in others:
                result = FOLDS[op](result, other)
        else:
            # Replicas with uneven batches run different graphs, so the layout is pinned.
            result = self._xm.all_reduce("mul" if op == "prod" else op, flat, groups=self._groups, pin_layout=True)
        return self._finished(result)

    def start_sum(self, flat: torch.Tensor) -> Callable[[], object]:
        return lambda: flat.copy_(self.all_reduce(flat, "sum"))

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        if self._on_cpu:
            return self._finished(self._gather(flat))
        seat = self._peers.seat
        rows = [flat if rank == seat.rank else _neutral(flat) for rank in range(seat.size)]
        return self._sum(torch.cat(rows)).view(seat.size, -1)

    def broadcast(self, flat: torch.Tensor, source: int) -> torch.Tensor:
        return self._sum(flat if self._peers.seat.rank == source else _neutral(flat))

    def _sum(self, flat: torch.Tensor) -> torch.Tensor:
        if flat.is_complex():
            return torch.complex(self._sum(flat.real), self._sum(flat.imag))
        if flat.element_size() < 4 and not flat.is_floating_point():
            return self.all_reduce(flat.int(), "sum").to(flat.dtype)
        return self.all_reduce(flat, "sum")

    def _gather(self, flat: torch.Tensor) -> torch.Tensor:
        # A replica that is 15 s late aborts the process, so all finish their own work and then meet.
        self._backend.end_step(self.device, wait=True)
        self._peers.share(None)
        joined: torch.Tensor = self._xm.all_gather(
            flat, groups=self._groups, pin_layout=False, channel_id=1, use_global_device_ids=True
        )
        return joined.view(self._peers.seat.size, -1)

    def _finished(self, result: torch.Tensor) -> torch.Tensor:
        self._backend.end_step(self.device, wait=self._on_cpu)
        return result


def _neutral(like: torch.Tensor) -> torch.Tensor:
    """What leaves every value as it is when added: -0.0, since 0.0 would lose the sign of a zero."""
    return torch.full_like(like, -0.0 if like.is_floating_point() else 0)
