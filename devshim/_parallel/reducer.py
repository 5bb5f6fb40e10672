"""Sums the `.grad` of some parameters over the ranks, in buckets.

All ranks plan the same buckets, and start them in the same order. A gradient that a rank lacks counts as zero, so ranks
whose graphs differ still run the same collectives.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._ops import staging
from .._ops.all_reduce import sum_flat_tensors, sum_inline
from .._ops.buckets import MAX_BUCKET_BYTES, complex_to_real, restore_dtype
from .._ops.scaling import Factor
from .._ops.weights import apply_weight
from .._runtime import Call, RankContext
from .._utils import compat

# gloo starts a collective cheaply, and small buckets let the network start early in the backward pass.
_MAX_CPU_BUCKET_BYTES = 4 << 20
# These two keep the copies of the gradients from becoming a second model.
_MAX_BUCKETS_IN_FLIGHT = 8
_MAX_LASTING_BYTES = 64 << 20
_CALL = Call("the sum of the gradients")


@dataclasses.dataclass
class _Bucket:
    """Parameters of one dtype and device."""

    indices: list[int] = dataclasses.field(default_factory=list)
    parameters: list[torch.Tensor] = dataclasses.field(default_factory=list)
    num_bytes: int = 0
    # Once it has started:
    grads: Sequence[torch.Tensor] = ()
    views: Sequence[torch.Tensor] = ()  # Of the flat copy. There is none if the sum is in place.
    wait: Callable[[], object] = object

    def new_flat(self, device: torch.device) -> torch.Tensor:
        """Half precision is summed in float32."""
        first = self.parameters[0]
        dtype = torch.promote_types(first.dtype, torch.float32)
        return torch.empty(self.num_bytes // first.element_size(), dtype=dtype, device=device)


class LastingBuckets(dict[object, tuple[torch.Tensor, list[torch.Tensor]]]):
    """Flat tensors with their views. For small parameters, making the views costs more than copying into them."""


class GradientReducer:
    """One sum, which is written into each `.grad` and is also left in `results`. The caller holds the channel's lock.

    Args:
        context: This rank's context.
        parameters: By index, in the order in which their gradients are expected.
        factor: What this rank's gradients are multiplied by.
        takes_gradients: Set each `.grad` to None when its bucket starts, so that what comes later is kept apart.
        keeps_gradients_whole: Change a gradient only once its sum has come, in case the backward pass fails.
    """

    def __init__(
        self,
        context: RankContext,
        parameters: Mapping[int, torch.Tensor],
        factor: Factor = 1.0,
        takes_gradients: bool = False,
        keeps_gradients_whole: bool = False,
    ) -> None:
        self.results: dict[int, torch.Tensor] = {}
        self.waiting = collections.deque(_plan_buckets(context, parameters))
        num_bytes = sum([bucket.num_bytes for bucket in self.waiting])
        self._is_small = context.comm_device.type == "cpu" and staging.can_send_inline(context, num_bytes)
        self.can_start_early = len(self.waiting) > 1 and not (self._is_small or context.backend.is_lazy)
        self._context = context
        self._factor = factor
        self._takes_gradients = takes_gradients
        self._keeps_gradients_whole = keeps_gradients_whole
        self._in_flight: collections.deque[_Bucket] = collections.deque()
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    @torch.no_grad()
    def start_while(self, is_ready: Callable[[list[int]], bool] = bool) -> None:
        """Start the next buckets, while all gradients with their indices are final. A lazy device starts none."""
        with self._lock:
            while self.waiting and not self._context.backend.is_lazy and is_ready(self.waiting[0].indices):
                self._start(self.waiting[0])
                self._in_flight.append(self.waiting.popleft())
                if len(self._in_flight) > _MAX_BUCKETS_IN_FLIGHT:
                    self._finish_oldest()

    @torch.no_grad()
    def finish(self, others: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """Sum the remaining gradients, and these other flat tensors with them. Return the others' sums."""
        self.start_while()
        context, sums = self._context, [*others, *map(self._flatten_lazily, self.waiting)]
        if sums and all(each.is_cpu for each in sums) and staging.can_send_inline(context, sum(e.nbytes for e in sums)):
            sum_inline(context, _CALL, sums)
        else:
            sums = sum_flat_tensors(context, sums)
        for flat in sums[len(others) :]:
            self._unflatten_lazily(self.waiting.popleft(), flat)
        while self._in_flight:
            self._finish_oldest()
        return sums[: len(others)]

    def _start(self, bucket: _Bucket) -> None:
        bucket.grads = grads = _dense_gradients(bucket.parameters)
        if len(grads) == 1 and self._can_sum_in_place(grads[0]):
            flat = grads[0].view(-1)
        else:
            flat, bucket.views = self._flat_for(bucket)
            compat.copy_all(bucket.views, grads)
        flat = self._scaled(_as_real(flat))
        if self._is_small:
            sum_inline(self._context, _CALL, [flat])
        else:
            bucket.wait = self._context.communicator.start_sum(flat)
        if self._takes_gradients:
            _set_gradients(bucket.parameters, [None] * len(grads))

    def _can_sum_in_place(self, grad: torch.Tensor) -> bool:
        is_plain = grad.dtype in (torch.float32, torch.float64) and grad.device == self._context.comm_device
        return is_plain and not self._keeps_gradients_whole and grad.is_contiguous() and compat.owns_its_storage(grad)

    def _flat_for(self, bucket: _Bucket) -> tuple[torch.Tensor, list[torch.Tensor]]:
        lasting = self._context.state(LastingBuckets)
        key = (bucket.indices[0], bucket.parameters[0].dtype, *[parameter.shape for parameter in bucket.parameters])
        if (found := lasting.get(key)) is None:
            flat = bucket.new_flat(self._context.comm_device)
            found = flat, compat.unflatten_all(flat, bucket.parameters)
            if (
                len(bucket.indices) > 1
                and sum(each.nbytes for each, _ in (*lasting.values(), found)) < _MAX_LASTING_BYTES
            ):
                lasting[key] = found
        return found

    def _scaled(self, flat: torch.Tensor) -> torch.Tensor:
        if isinstance(self._factor, torch.Tensor) or self._factor != 1:
            apply_weight(flat, self._factor)
        return flat

    def _finish_oldest(self) -> None:
        bucket = self._in_flight.popleft()
        bucket.wait()
        if bucket.views:
            compat.copy_all(bucket.grads, bucket.views)
        self.results.update(zip(bucket.indices, bucket.grads))

    # On a lazy device, writing to a view copies the whole bucket, and a gradient that is kept is the graph's output.

    def _flatten_lazily(self, bucket: _Bucket) -> torch.Tensor:
        flat = complex_to_real(compat.flatten_all(_dense_gradients(bucket.parameters))).view(-1)
        _set_gradients(bucket.parameters, [None] * len(bucket.parameters))
        return self._scaled(flat.to(torch.promote_types(flat.dtype, torch.float32), copy=True))

    def _unflatten_lazily(self, bucket: _Bucket, flat: torch.Tensor) -> None:
        first = bucket.parameters[0]
        flat = restore_dtype(flat.view(-1, 2) if first.is_complex() else flat, first)
        grads = [view.clone() for view in compat.unflatten_all(flat, bucket.parameters)]
        self.results.update(zip(bucket.indices, grads))
        if not self._takes_gradients:
            _set_gradients(bucket.parameters, grads)

    def give_up(self) -> None:
        """After a failed backward pass, give the gradients whose sums have not come back to their parameters."""
        self._context.states.pop(LastingBuckets, None)  # Those sums may still be written.
        for bucket in self._in_flight:
            _set_gradients(bucket.parameters, bucket.grads)

    def release_other_ranks(self) -> None:
        """After a failed backward pass, start the remaining sums, for which the other ranks may be waiting."""
        context = self._context
        for bucket in () if self._is_small else self.waiting:
            context.communicator.start_sum(_as_real(bucket.new_flat(context.comm_device).zero_()))


def _dense_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    grads: list[Any] = [parameter.grad for parameter in parameters]
    for position, grad in enumerate(grads):
        if grad is None or grad.is_sparse:
            parameter = parameters[position]
            grads[position] = parameter.grad = torch.zeros_like(parameter) if grad is None else grad.to_dense()
    return grads


def _set_gradients(parameters: list[torch.Tensor], grads: Sequence[torch.Tensor | None]) -> None:
    for parameter, grad in zip(parameters, grads):
        parameter.grad = grad


def _as_real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _plan_buckets(context: RankContext, parameters: Mapping[int, torch.Tensor]) -> list[_Bucket]:
    max_bytes = _MAX_CPU_BUCKET_BYTES if context.comm_device.type == "cpu" else MAX_BUCKET_BYTES
    full = []
    filling: dict[tuple[torch.dtype, bool], _Bucket] = collections.defaultdict(_Bucket)
    for index, parameter in parameters.items():
        num_bytes = parameter.nbytes
        if 2 * num_bytes >= max_bytes:  # It is not worth copying.
            full.append(_Bucket([index], [parameter], num_bytes))
            continue
        kind = (parameter.dtype, parameter.is_cpu)
        bucket = filling[kind]
        bucket.indices.append(index)
        bucket.parameters.append(parameter)
        bucket.num_bytes += num_bytes
        if bucket.num_bytes >= max_bytes:
            full.append(filling.pop(kind))
    return [*full, *filling.values()]
