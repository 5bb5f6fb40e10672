"""Sums gradients over the ranks, for `backward` and `reduce_gradients`.

One exchange on the control channel tells every rank the total weight, and which parameters have a gradient on any
rank. From that, all plan the same buckets. Each bucket's all-reduce starts when its gradients are ready and the
buckets before it have started, so ranks whose graphs differ still run the same collectives in the same order.

A small model on the CPU needs no all-reduce: its gradients travel inline, in that one exchange.
"""

import collections
import functools
import threading
from collections.abc import Callable

import torch

from .._ops import staging
from .._ops.all_gather import sum_with_gradient
from .._ops.all_reduce import all_reduce_tensors
from .._ops.weights import divide_by_total
from .._runtime import Call, RankContext
from .._runtime.control import PendingAllReduce
from .._utils.errors import MismatchError
from .._utils.tensors import as_pickle_buffer, tensor_from_buffer
from .agreement import Agreement, Offer, combine_offers, share_of
from .gradient_buckets import Factor, GradientBucket, plan_gradient_buckets
from .registry import indices_in
from .sparse import add_gradients, scaled, sum_sparse

# A bucket of half-precision gradients is a float32 copy until its all-reduce is over. This many exist at a time.
_MAX_WIDENED_BUCKETS = 4


class GradientReducer:
    """One reduction. Call `add` with each local gradient, and then `finish`. The caller holds the channel's lock.

    To overlap communication with the backward pass, call `send_offer` before it.

    Each result is the sum over the ranks of `grad * share * extra_factor / applied_scale`, plus the deferred parts.

    Args:
        context: This rank's context.
        call: What all ranks must be doing.
        op: "mean" or "sum".
        weight: This rank's weight, which is 1 or 0 in a sum.
        offer: What this rank tells the others.
        find_parameter: Returns the parameter with an index.
    """

    def __init__(
        self,
        context: RankContext,
        call: Call,
        op: str,
        weight: Factor,
        offer: Offer,
        find_parameter: Callable[[int], torch.Tensor],
    ) -> None:
        # What the gradients that `add` gets are already multiplied by. None means this rank's share.
        self.applied_scale: float | None = offer.applied_scale
        self.extra_factor = 1.0  # The results are multiplied by this too.
        # Returns this rank's part from earlier backward passes, which is added as it is.
        self.take_deferred: Callable[[int], torch.Tensor | None] = lambda index: None
        self._context = context
        self._call = call
        self._op = op
        self._weight = weight
        self._offer = offer
        self._find_parameter = find_parameter
        self._exchange: PendingAllReduce[tuple[object, ...], Agreement] | None = None
        self._share: Factor | None = None
        self._grads: dict[int, torch.Tensor] = {}  # Those that no bucket has taken yet.
        self._overwritable: set[int] = set()
        self._awaited: set[int] = set()  # The gradients that the backward pass has yet to give.
        self._buckets: list[GradientBucket] | None = None
        self._num_started = 0
        self._widened: collections.deque[GradientBucket] = collections.deque()
        self._lock = threading.Lock()  # Autograd has a thread for each device.

    @property
    def is_small(self) -> bool:
        """Whether this rank's gradients could travel inline."""
        return self._fits_inline(self._offer.dense_bytes)

    @property
    def has_sent_offer(self) -> bool:
        return self._exchange is not None

    def _fits_inline(self, num_bytes: int) -> bool:
        return self._context.comm_device.type == "cpu" and staging.can_send_inline(self._context, num_bytes)

    def send_offer(self) -> None:
        combine = functools.partial(combine_offers, self._op)
        self._exchange = PendingAllReduce(self._context.channel, self._call, tuple(self._offer), combine)

    def agreement(self) -> Agreement:
        """Wait for the other ranks' offers."""
        if self._exchange is None:
            self.send_offer()
        assert self._exchange is not None
        agreement = self._exchange.wait()
        if not agreement.have_same_sizes:
            raise MismatchError(
                f"In {self._call.name}, the ranks' parameters have different shapes or dtypes. Make the same changes "
                "to the model on every rank, before replicate()."
            )
        return agreement

    def share(self) -> Factor:
        """Return what this rank's gradients count for in the result. It is a tensor if any rank's weight is."""
        if self._share is None:
            divisor = self.agreement().divisor
            if divisor is not None:
                self._share = share_of(float(self._weight), divisor)
            else:
                weight = self._weight_on_device()
                total = self._context.communicator.all_reduce(weight.clone(), "sum")
                self._share = divide_by_total(weight, total, zero_if_no_weight=True)[0]
        return self._share

    def _weight_on_device(self) -> torch.Tensor:
        device, dtype = self._context.comm_device, self._context.backend.widest_float
        if isinstance(self._weight, torch.Tensor):
            return self._weight.to(device, dtype, copy=True).reshape(1)
        return torch.full((1,), self._weight, dtype=dtype, device=device)

    def factor(self) -> Factor:
        """Return what the gradients that `add` gets must still be multiplied by."""
        share = self.share()
        return self.extra_factor if self.applied_scale is None else share * self.extra_factor / self.applied_scale

    def expect(self, indices: set[int]) -> None:
        """From now on, `add` starts each bucket that has none of these gradients still to come."""
        self._awaited = indices

    def add(self, index: int, grad: torch.Tensor | None, may_overwrite: bool = False) -> None:
        with self._lock:
            if grad is not None:
                self._grads[index] = grad
                if may_overwrite:
                    self._overwritable.add(index)
            if index in self._awaited:
                self._awaited.remove(index)
                if self._exchange is not None and self._exchange.poll() and self.agreement().can_overlap:
                    self._start_ready_buckets()

    def _dense_parameters(self, mask: int) -> dict[int, torch.Tensor]:
        return {index: self._find_parameter(index) for index in indices_in(mask)}

    def _planned_buckets(self) -> list[GradientBucket]:
        """This is empty if the gradients are small enough for the control channel."""
        if self._buckets is None:
            parameters = self._dense_parameters(self.agreement().dense)
            is_small = self._fits_inline(sum(parameter.nbytes for parameter in parameters.values()))
            self._buckets = [] if is_small else plan_gradient_buckets(self._context, parameters)
        return self._buckets

    def _start_ready_buckets(self, may_wait: bool = True) -> None:
        buckets = self._planned_buckets()
        while self._num_started < len(buckets) and self._awaited.isdisjoint(buckets[self._num_started].indices):
            bucket = buckets[self._num_started]
            may_overwrite = bucket.indices[0] in self._overwritable
            bucket.fill(*self._take_dense(bucket.indices), may_overwrite=may_overwrite)
            bucket.start()
            self._num_started += 1
            if bucket.is_widened:
                self._widened.append(bucket)
            if may_wait and len(self._widened) > _MAX_WIDENED_BUCKETS:
                self._widened.popleft().wait()

    def _take_dense(self, indices: list[int]) -> tuple[list[torch.Tensor | None], Factor]:
        """Return these local gradients, and what they must still be multiplied by."""
        factor = self.factor()
        if self.agreement().deferred:
            return [self._take_scaled(index, is_sparse=False) for index in indices], 1.0
        return [self._take(index, is_sparse=False) for index in indices], factor

    def _take(self, index: int, is_sparse: bool) -> torch.Tensor | None:
        grad = self._grads.get(index)
        return self._grads.pop(index) if grad is not None and grad.is_sparse == is_sparse else None

    def _take_scaled(self, index: int, is_sparse: bool) -> torch.Tensor | None:
        """Return a local gradient as it counts in the sum, with its deferred part."""
        grad = self._take(index, is_sparse)
        deferred = self.take_deferred(index) if self.agreement().deferred >> index & 1 else None
        if deferred is not None and deferred.is_sparse != is_sparse:
            deferred = deferred.to_sparse(1) if is_sparse else deferred.to_dense()
        if grad is None:
            return deferred
        grad = scaled(grad, self.factor())
        return grad if deferred is None else grad + deferred.to(grad.device)

    def finish(self) -> dict[int, torch.Tensor]:
        """Return the reduced gradient of each parameter that has one on any rank, by index."""
        self._awaited = set()
        if self._context.backend.is_lazy:  # If the gradients leave the device, they do so in one transfer.
            self._grads = dict(zip(self._grads, staging.stage(self._context, list(self._grads.values()))))
        can_go_inline = self._exchange is None and self.is_small and not self._offer.deferred
        results = self._reduce_inline() if can_go_inline else None
        if results is None:
            self.share()  # This may be a collective, so it doesn't depend on having a gradient.
            results = self._reduce_buckets() if self._planned_buckets() else self._reduce_small()
        for index in indices_in(self.agreement().sparse):
            grad = self._take_scaled(index, is_sparse=True)
            summed = sum_sparse(self._context, self._call.name, self._find_parameter(index), grad)
            results[index] = add_gradients(results.get(index), summed)
        return results

    def _reduce_inline(self) -> dict[int, torch.Tensor] | None:
        """Send the gradients with the offer. Return None if the other ranks didn't send the same ones."""
        buckets = plan_gradient_buckets(self._context, self._dense_parameters(self._offer.dense))
        payload = []
        for bucket in buckets:
            bucket.fill([self._grads.get(index) for index in bucket.indices], 1.0)
            dtype_name = "float64" if bucket.flat.dtype is torch.float64 else "float32"
            payload.append((dtype_name, as_pickle_buffer(bucket.flat)))
        self._offer = self._offer._replace(inline=payload)
        buffers = self.agreement().inline
        if buffers is None:
            return None
        for bucket, buffer in zip(buckets, buffers):
            bucket.flat = tensor_from_buffer(buffer, bucket.flat.dtype)
        return self._collect(buckets)

    def _reduce_small(self) -> dict[int, torch.Tensor]:
        """Reduce in a second exchange, which is faster than an all-reduce."""
        buckets = plan_gradient_buckets(self._context, self._dense_parameters(self.agreement().dense))
        if not buckets:
            return {}
        for bucket in buckets:
            bucket.fill(*self._take_dense(bucket.indices))
        flats, _ = all_reduce_tensors(self._context, Call(self._call.name), [bucket.flat for bucket in buckets], "sum")
        for bucket, flat in zip(buckets, flats):
            bucket.flat = flat
        return self._collect(buckets)

    def _reduce_buckets(self) -> dict[int, torch.Tensor]:
        self._start_ready_buckets()
        return self._collect(self._planned_buckets())

    def _collect(self, buckets: list[GradientBucket]) -> dict[int, torch.Tensor]:
        indices = [index for bucket in buckets for index in bucket.indices]
        parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        results = [result for bucket in buckets for result in bucket.results()]
        if any(bucket.flat.device != bucket.parameters[0].device for bucket in buckets):
            results = staging.restore_devices(self._context, results, parameters)
        return dict(zip(indices, map(_with_strides_of, parameters, results)))

    def finish_with_graph(self) -> dict[int, torch.Tensor]:
        """Like `finish`, for gradients that autograd must be able to differentiate again."""
        agreement = self.agreement()
        parameters = self._dense_parameters(agreement.dense | agreement.sparse)
        self._grads = {index: grad.to_dense() if grad.is_sparse else grad for index, grad in self._grads.items()}
        local = [self._take_scaled(index, is_sparse=False) for index in parameters]
        grads = [torch.zeros_like(like) if grad is None else grad for grad, like in zip(local, parameters.values())]
        if not grads:
            return {}
        summed = sum_with_gradient(self._context, "backward(create_graph=True)", grads)
        return dict(zip(parameters, summed))

    def abandon(self) -> None:
        """After a failed backward pass, start the remaining all-reduces, for which the other ranks may be waiting."""
        self._awaited = set()
        self._grads.clear()
        self.take_deferred = lambda index: None
        self._start_ready_buckets(may_wait=False)


def _with_strides_of(parameter: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient in its parameter's memory format."""
    return grad if parameter.is_contiguous() else torch.empty_like(parameter).copy_(grad)
