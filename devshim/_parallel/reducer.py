"""Sums the gradients of some parameters over the ranks, in buckets.

All ranks plan the same buckets, and start them in the same order. A gradient that a rank lacks counts as zero, so ranks
whose graphs differ still run the same collectives.

On an eager device, a bucket starts as soon as its gradients are final. A lazy device sums all in one graph at the end.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._ops import staging
from .._ops.all_gather import all_gather_tensors
from .._ops.all_reduce import all_reduce_flat_tensors, sum_agreed
from .._ops.buckets import MAX_BUCKET_BYTES, accumulation_dtype, flatten, plan_buckets, unflatten
from .._ops.weights import Factor, apply_weight
from .._runtime import Call, RankContext
from .._utils import compat

# gloo starts a collective cheaply, and small buckets let the network start early in the backward pass.
_MAX_CPU_BUCKET_BYTES = 4 << 20
# These two keep the copies of the gradients from becoming a second model.
_MAX_BUCKETS_IN_FLIGHT = 8
_MAX_CACHED_BYTES = 64 << 20
_CALL = Call("the sum of the gradients")


@dataclasses.dataclass
class _Bucket:
    """Parameters of one dtype and device."""

    indices: list[int]
    parameters: list[torch.Tensor]
    # Once it has started:
    grads: Sequence[torch.Tensor] = ()
    views: Sequence[torch.Tensor] = ()  # Of the flat copy. There is none if the sum is in place.
    wait: Callable[[], object] = object

    def take_gradients(self) -> list[torch.Tensor]:
        """Return the gradients as dense tensors. A `.grad` is then None, so that what comes later is kept apart."""
        grads: list[Any] = [parameter.grad for parameter in self.parameters]
        for position, (parameter, grad) in enumerate(zip(self.parameters, grads)):
            parameter.grad = None
            if grad is None or grad.is_sparse:
                grads[position] = torch.zeros_like(parameter) if grad is None else grad.to_dense()
        return grads

    def new_flat(self, device: torch.device) -> torch.Tensor:
        """Half precision is summed in float32."""
        dtype = torch.promote_types(self.parameters[0].dtype, torch.float32)
        return torch.empty(sum(map(torch.numel, self.parameters)), dtype=dtype, device=device)


class BucketCache(dict[object, tuple[torch.Tensor, list[torch.Tensor]]]):
    """Flat tensors with their views. For small parameters, making the views costs more than copying into them."""


class GradientReducer:
    """One sum. It takes the parameters' `.grad`, and puts their sums in `sums`. The caller holds the channel's lock.

    Args:
        context: This rank's context.
        parameters: By index, in the order in which their gradients are expected.
        factor: What this rank's gradients are multiplied by.
        in_place: Whether a gradient may be overwritten before its sum has come, which a failed pass can't undo.
    """

    def __init__(
        self, context: RankContext, parameters: Mapping[int, torch.Tensor], factor: Factor = 1.0, in_place: bool = True
    ) -> None:
        self.sums: dict[int, torch.Tensor] = {}
        self._context = context
        self._factor = factor
        self._in_place = in_place
        is_on_cpu = context.comm_device.type == "cpu"
        indices, tensors = list(parameters), list(parameters.values())
        self.waiting = collections.deque(
            _Bucket([indices[position] for position in bucket], [tensors[position] for position in bucket])
            for bucket in plan_buckets(tensors, _MAX_CPU_BUCKET_BYTES if is_on_cpu else MAX_BUCKET_BYTES)
        )
        self._is_inline = is_on_cpu and staging.can_send_inline(context, sum([each.nbytes for each in tensors]))
        self.can_start_early = len(self.waiting) > 1 and not (self._is_inline or context.backend.is_lazy)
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
        context, flats = self._context, list(others)
        for bucket in self.waiting:
            # On a lazy device, writing to a view copies the whole bucket, and a gradient that is kept is an output.
            dtype = accumulation_dtype(context, bucket.parameters[0], "sum")
            flats.append(self._scaled(flatten(bucket.take_gradients(), dtype)))
        if flats and all(flat.is_cpu for flat in flats):
            flats, _ = all_reduce_flat_tensors(context, _CALL, flats, "sum")
        elif flats:
            flats = sum_agreed(context, flats)
        for bucket, flat in zip(self.waiting, flats[len(others) :]):
            views = unflatten(flat, bucket.parameters, bucket.parameters[0].dtype)
            self.sums.update(zip(bucket.indices, map(torch.clone, views)))
        while self._in_flight:
            self._finish_oldest()
        return flats[: len(others)]

    def _start(self, bucket: _Bucket) -> None:
        bucket.grads = grads = bucket.take_gradients()
        if len(grads) == 1 and self._can_sum_in_place(grads[0]):
            flat = grads[0].view(-1)
        else:
            flat, bucket.views = self._flat_for(bucket)
            compat.copy_all(bucket.views, grads)
        flat = self._scaled(_as_real(flat))
        if self._is_inline:
            (summed,), _ = all_reduce_flat_tensors(self._context, _CALL, [flat], "sum")
            flat.copy_(summed)
        else:
            bucket.wait = self._context.communicator.start_sum(flat)

    def _can_sum_in_place(self, grad: torch.Tensor) -> bool:
        is_plain = grad.dtype in (torch.float32, torch.float64) and grad.device == self._context.comm_device
        return self._in_place and is_plain and grad.is_contiguous() and compat.owns_its_storage(grad)

    def _flat_for(self, bucket: _Bucket) -> tuple[torch.Tensor, list[torch.Tensor]]:
        cache = self._context.state(BucketCache)
        key = (bucket.indices[0], bucket.parameters[0].dtype, *[parameter.shape for parameter in bucket.parameters])
        if key in cache:
            return cache[key]
        flat = bucket.new_flat(self._context.comm_device)
        views = unflatten(flat, bucket.parameters, flat.dtype)
        if len(views) > 1 and flat.nbytes + sum(cached.nbytes for cached, _ in cache.values()) < _MAX_CACHED_BYTES:
            cache[key] = flat, views
        return flat, views

    def _scaled(self, flat: torch.Tensor) -> torch.Tensor:
        if isinstance(self._factor, torch.Tensor) or self._factor != 1:
            apply_weight(flat, self._factor)
        return flat

    def _finish_oldest(self) -> None:
        bucket = self._in_flight.popleft()
        bucket.wait()
        if bucket.views:
            compat.copy_all(bucket.grads, bucket.views)
        self.sums.update(zip(bucket.indices, bucket.grads))

    def give_up(self) -> None:
        """After a failed backward pass, give the gradients whose sums have not come back to their parameters."""
        self._context.states.pop(BucketCache, None)  # Those sums may still be written.
        for bucket in self._in_flight:
            for parameter, grad in zip(bucket.parameters, bucket.grads):
                parameter.grad = grad

    def release_other_ranks(self) -> None:
        """After a failed backward pass, start the remaining sums, for which the other ranks may be waiting."""
        context = self._context
        for bucket in () if self._is_inline else self.waiting:
            context.communicator.start_sum(_as_real(bucket.new_flat(context.comm_device).zero_()))


def _as_real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def sum_sparse(context: RankContext, name: str, parameter: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    """Sum a sparse gradient, by gathering the ranks' indices and values. `name` is the public call's."""
    call = Call(f"{name}, for a sparse gradient")
    sparse_dim = context.channel.all_reduce(call, 0 if grad is None else grad.sparse_dim(), max)
    if grad is None:
        indices = torch.empty(0, sparse_dim, dtype=torch.int64, device=parameter.device)
        values = torch.empty(0, *parameter.shape[sparse_dim:], dtype=parameter.dtype, device=parameter.device)
    else:
        grad = grad.detach().coalesce()
        indices, values = grad.indices().T, grad.values()  # Gathering joins along dimension 0.
    (indices, values), _ = all_gather_tensors(context, call, [indices, values])
    # Coalescing adds up the rows with the same index.
    return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()
