"""Reduces a model's gradients over the ranks.

First comes one exchange on the control channel. It checks that all ranks have the same parameters, and tells each
rank which parameters have a gradient anywhere, and the total weight. Then each gradient takes one of four routes:

- **Inline.** A small model that communicates on the CPU sends its gradients in that first exchange, and is done.
- **In place.** A large gradient is scaled and all-reduced where it is, with no copy.
- **In buckets.** The other dense gradients are joined into flat buffers, with one all-reduce for each.
- **Sparse.** The ranks gather each other's indices and values.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._ops import staging
from .._ops.all_gather import all_gather_tensors
from .._ops.all_reduce import all_reduce_buckets
from .._ops.buckets import MAX_BUCKET_BYTES, Bucket, complex_to_real, plan_buckets, restore_dtype
from .._ops.weights import Weight, apply_weight, check_weight, describe_op, divide_by_total
from .._runtime import Call, RankContext
from .._utils import compat

# The bits of a parameter's gradient flags. Over all ranks, a parameter can have both.
_DENSE = 1
_SPARSE = 2
# From this size on, copying a gradient into a bucket costs more than a collective of its own.
_MIN_IN_PLACE_BYTES = 1 << 21


class _GradientSummary(NamedTuple):
    """What the ranks learn from the first exchange."""

    flags: bytes  # One byte for each parameter: the kinds of gradient that it has on any rank.
    total_weight: float | None  # None if there are no weights, or if a rank's is on its device.


class GradientReducer:
    """One reduction of gradients, on several ranks.

    Args:
        context: This rank's context.
        parameters: The parameters, by name.
        statistics: The running statistics of normalisation layers, by name.
        op: "mean" or "sum".
        weight: This rank's weight in the mean.
    """

    def __init__(
        self,
        context: RankContext,
        parameters: dict[str, torch.Tensor],
        statistics: dict[str, torch.Tensor],
        op: str,
        weight: Weight,
    ) -> None:
        named_tensors = [*parameters.items(), *statistics.items()]
        details = (describe_op(op, weight), *(staging.describe_tensor(name, tensor) for name, tensor in named_tensors))
        if isinstance(weight, torch.Tensor) and not staging.stays_on_device(context, weight):
            weight = check_weight(context.backend.download([weight])[0], op)
        self._context = context
        self._call = Call("reduce_gradients()", details)
        self._parameters = list(parameters.values())
        self._statistics = [buffer.data for buffer in statistics.values()]
        self._op = op
        self._weight = weight

    def run(self) -> None:
        # The dense routes replace `.grad` where another rank's gradient is dense, so the sparse ones are kept here.
        local_grads = [parameter.grad for parameter in self._parameters]
        model_bytes = sum(parameter.nbytes for parameter in self._parameters)
        if self._context.comm_device.type == "cpu" and staging.can_send_inline(self._context, model_bytes):
            summary = self._reduce_dense_inline()
        else:
            summary = self._first_exchange(inline_grads=[])
            self._reduce_dense(summary)
        for parameter, local_grad, flags in zip(self._parameters, local_grads, summary.flags):
            if flags & _SPARSE:
                sparse_grad = self._reduce_sparse(parameter, local_grad)
                if flags & _DENSE and parameter.grad is not None:
                    parameter.grad.add_(sparse_grad)
                else:
                    parameter.grad = sparse_grad

    def _first_exchange(self, inline_grads: list[torch.Tensor]) -> _GradientSummary:
        """Agree on the call, and reduce `inline_grads` and the running statistics in place."""
        buckets = self._make_buckets(inline_grads, self._op, self._weight)
        if self._statistics:
            averages = [buffer for buffer in self._statistics if buffer.is_floating_point()]
            batch_counters = [buffer for buffer in self._statistics if not buffer.is_floating_point()]
            buckets += self._make_buckets(averages, "mean", None) + self._make_buckets(batch_counters, "max", None)
        local_flags = bytes(_gradient_flags(parameter.grad) for parameter in self._parameters)
        weight_on_cpu = self._weight if isinstance(self._weight, float) else None
        summary: _GradientSummary = all_reduce_buckets(
            self._context, self._call, buckets, extra=(local_flags, weight_on_cpu), combine_extras=_summarize
        )
        for bucket in buckets:
            bucket.write_back()
        return summary

    def _make_buckets(self, tensors: list[torch.Tensor], op: str, weight: Weight) -> list["_InPlaceBucket"]:
        return [
            _InPlaceBucket(self._context, [tensors[index] for index in indices], op, weight)
            for indices in plan_buckets(tensors)
        ]

    def _reduce_dense_inline(self) -> _GradientSummary:
        """For a small CPU model, send the gradients in the first exchange, which saves an all-reduce."""
        # We don't know yet which parameters have a gradient on other ranks, so we send zeros for those we lack.
        grads = [_dense_grad_or_zeros(parameter) for parameter in self._parameters]
        summary = self._first_exchange(inline_grads=grads)
        for parameter, grad, flags in zip(self._parameters, grads, summary.flags):
            if flags & _DENSE and parameter.grad is not grad:
                parameter.grad = grad
        return summary

    def _reduce_dense(self, summary: _GradientSummary) -> None:
        """Reduce the gradients that are dense on any rank: the large ones in place, and the others in buckets."""
        scale = self._gradient_scale(summary.total_weight)
        waits = []
        for_buckets: list[torch.Tensor] = []
        for grad in self._collect_dense_grads(summary.flags):
            if scale is not None and self._can_reduce_in_place(grad):
                waits.append(self._start_in_place(grad, scale))
            else:
                for_buckets += self._split_to_fit_buckets(grad)
        # Each bucket is built just before it is sent, so only one exists at a time.
        for indices in plan_buckets(for_buckets):
            self._reduce_bucket([for_buckets[index] for index in indices])
        for wait in waits:
            wait()

    def _collect_dense_grads(self, all_flags: bytes) -> list[torch.Tensor]:
        """Give each parameter that has a dense gradient on any rank one of its own here, and return those."""
        grads: dict[int, torch.Tensor] = {}  # By id.
        for parameter, flags in zip(self._parameters, all_flags):
            if flags & _DENSE:
                grad = _dense_grad_or_zeros(parameter)
                if id(grad) in grads:  # One tensor that is the gradient of two parameters would be reduced twice.
                    grad = grad.clone()
                parameter.grad = grad
                grads[id(grad)] = grad
        return list(grads.values())

    def _gradient_scale(self, total_weight: float | None) -> float | None:
        """Return the factor that makes a sum over the ranks the result, or None if only the devices know it."""
        if self._op == "sum":
            return 1.0
        if self._weight is None:
            return 1 / self._context.world_size
        if total_weight is None:
            return None
        scale: float = divide_by_total(float(self._weight), total_weight, zero_if_no_weight=True)
        return scale

    def _can_reduce_in_place(self, grad: torch.Tensor) -> bool:
        return (
            grad.nbytes >= _MIN_IN_PLACE_BYTES
            and grad.dtype in (torch.float32, torch.float64)  # Half precision is accumulated in a float32 bucket.
            and grad.device == self._context.comm_device
            and not self._context.backend.is_lazy
        )

    def _start_in_place(self, grad: torch.Tensor, scale: float) -> Callable[[], object]:
        """Scale a gradient and start summing it over the ranks. Return a function that waits for the result."""
        contiguous = apply_weight(grad.detach().contiguous(), scale)
        wait = self._context.communicator.start_sum(contiguous.view(-1))
        if grad.is_contiguous():
            return wait
        # This one had to be copied. Finishing it now keeps such copies from piling up.
        wait()
        grad.detach().copy_(contiguous)
        return lambda: None

    def _split_to_fit_buckets(self, grad: torch.Tensor) -> Sequence[torch.Tensor]:
        # On a lazy device, writing to a view would copy the whole tensor.
        if grad.nbytes <= MAX_BUCKET_BYTES or self._context.backend.is_lazy:
            return [grad]
        rows_per_bucket = max(1, len(grad) * MAX_BUCKET_BYTES // grad.nbytes)
        pieces: Sequence[torch.Tensor] = grad.detach().split(rows_per_bucket)
        return pieces

    def _reduce_bucket(self, grads: list[torch.Tensor]) -> None:
        bucket = _InPlaceBucket(self._context, grads, self._op, self._weight)
        if bucket.flat.is_cpu and staging.can_send_inline(self._context, bucket.flat.nbytes):
            all_reduce_buckets(self._context, Call("reduce_gradients()"), [bucket])
        else:
            bucket.all_reduce()
        bucket.write_back()

    def _reduce_sparse(self, parameter: torch.Tensor, local_grad: torch.Tensor | None) -> torch.Tensor:
        """Gather every rank's scaled rows. Coalescing them then adds up those with the same index."""
        call = Call("reduce_gradients(), for a sparse gradient")
        if local_grad is not None and not local_grad.is_sparse:  # The dense route has counted it.
            local_grad = None
        local_sparse_dim = 0 if local_grad is None else local_grad.sparse_dim()
        local_weight = 1.0 if self._weight is None else float(self._weight)
        sparse_dims, weights = zip(*self._context.channel.all_gather(call, (local_sparse_dim, local_weight)))
        if local_grad is None or local_weight == 0:
            indices = torch.empty(0, max(sparse_dims), dtype=torch.int64, device=parameter.device)
            values = parameter.new_empty(0, *parameter.shape[max(sparse_dims) :])
        else:
            local_grad = local_grad.detach().coalesce()
            indices = local_grad.indices().T  # Gathering joins along dimension 0.
            scale = self._gradient_scale(total_weight=sum(weights))
            assert scale is not None
            values = local_grad.values() * scale
        (indices, values), _ = all_gather_tensors(self._context, call, [indices, values])
        return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()


class _InPlaceBucket(Bucket):
    """A bucket whose results are written back into the tensors that it was built from."""

    def __init__(self, context: RankContext, targets: list[torch.Tensor], op: str, weight: Weight) -> None:
        self._targets = targets
        comm_device = context.comm_device
        self._needs_staging = any(
            target.device != comm_device or target.is_complex() or target.requires_grad for target in targets
        )
        tensors = targets
        if self._needs_staging:  # A part of the model that is on the CPU travels with the rest.
            tensors = [complex_to_real(tensor).to(comm_device) for tensor in staging.stage(context, targets)]
        super().__init__(context, tensors, op, weight)

    def write_back(self) -> None:
        results = self.unpack(zero_if_no_weight=True)
        if self._needs_staging:
            results = [restore_dtype(result, target) for result, target in zip(results, self._targets)]
            results = staging.restore_devices(self._context, results, self._targets)
        with torch.no_grad():
            compat.copy_all(self._targets, results)


def _gradient_flags(grad: torch.Tensor | None) -> int:
    if grad is None:
        return 0
    return _SPARSE if grad.is_sparse else _DENSE


def _dense_grad_or_zeros(parameter: torch.Tensor) -> torch.Tensor:
    grad = parameter.grad
    return torch.zeros_like(parameter) if grad is None or grad.is_sparse else grad


def _summarize(extras: list[tuple[bytes, float | None]]) -> _GradientSummary:
    """`extras` holds each rank's gradient flags and its weight."""
    flags_by_rank, weights = zip(*extras)
    # As one big integer, a rank's flags take one `|`, however many parameters there are.
    combined = 0
    for flags in flags_by_rank:
        combined |= int.from_bytes(flags, "big")
    total_weight = None if None in weights else sum(weights)
    return _GradientSummary(combined.to_bytes(len(flags_by_rank[0]), "big"), total_weight)
