"""Batch normalisation in training, over all ranks' samples. Each direction takes one sum over the ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._ops.all_gather import mark_collective
from .._ops.all_reduce import in_own_row
from .._runtime import RankContext
from .._runtime.current_batch import current_batches
from .layer_order import LayerOrder

Running = Sequence[torch.Tensor | None]  # The running mean and variance.


class Layer(NamedTuple):
    context: RankContext  # The backward pass may run in one of autograd's threads, which has none of its own.
    name: str
    model_number: int

    def sum(self, count: int, flat: torch.Tensor) -> torch.Tensor:
        return self.context.state(LayerOrder).sum(self.context, self.name, self.model_number, count, flat)

    def backward(self) -> "Layer":
        """Return the layer under the name of its backward pass, which is about to mix the ranks' gradients."""
        current_batches(self.context).has_mixed_by_layer = True
        return self._replace(name=f"the backward pass of {self.name}")

    def mark(self, node: Any) -> None:
        mark_collective(node, self.context, self.name)
        node.layer = self


def batch_norm(
    layer: Layer, x: torch.Tensor, weight: Any, bias: Any, eps: float, momentum: float, running: Running
) -> Any:
    if x.is_cpu or not layer.context.backend.has_sync_batch_norm_kernels:
        return _batch_norm(layer, x, weight, bias, eps, momentum, running)
    return _FusedBatchNorm.apply(_densely(x), weight, bias, layer, eps, momentum, running)  # type: ignore[no-untyped-call]


def _count(x: torch.Tensor) -> int:
    return x.numel() // x.shape[1]


def _batch_norm(
    layer: Layer, x: torch.Tensor, weight: Any, bias: Any, eps: float, momentum: float, running: Running
) -> Any:
    """Written in operators that autograd differentiates, to any order."""
    dims = [0, *range(2, x.ndim)]
    per_channel = (1, -1) + (1,) * (x.ndim - 2)
    values = x.to(torch.promote_types(x.dtype, torch.float32))

    # Sums around each rank's own mean lose no precision, however far from 0 the values are.
    offset = values.detach().sum(dims) / max(_count(x), 1)
    centered = values - offset.view(per_channel)
    local = torch.cat([offset, centered.sum(dims), centered.square().sum(dims), offset.new_full((1,), _count(x))])
    rows = _Sum.apply(layer, _count(x), in_own_row(layer.context, local)).view(-1, len(local))  # type: ignore[no-untyped-call]
    offsets, sums, square_sums, counts = rows.split(len(offset), dim=1)
    offsets, counts = offsets.detach(), counts.detach()

    total = counts.sum()
    rough_mean = (counts * offsets).sum(0) / total
    correction = (counts * (offsets - rough_mean) + sums).sum(0) / total
    shifts = offsets - rough_mean - correction  # From the mean of all ranks to each rank's offset.
    variance = (square_sums + 2 * shifts * sums + counts * shifts.square()).sum(0) / total
    for old, new in zip(running, (rough_mean + correction, variance * total / (total - 1))):
        if old is not None:
            old.data.mul_(1 - momentum).add_(new.detach().to(old.dtype), alpha=momentum)

    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight
    shift = (offset - rough_mean - correction) * scale
    if bias is not None:
        shift = shift + bias
    return torch.addcmul(shift.view(per_channel), centered, scale.view(per_channel)).to(x.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, count: int, flat: torch.Tensor) -> torch.Tensor:
        layer.mark(ctx)
        ctx.count = count
        return layer.sum(count, flat.clone())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, None, _Sum.apply(ctx.layer.backward(), ctx.count, grad)  # type: ignore[no-untyped-call]


class _FusedBatchNorm(torch.autograd.Function):
    """With torch's kernels for `SyncBatchNorm`, which exist only on CUDA and refuse an empty tensor."""

    @staticmethod
    def forward(
        ctx: Any, x: Any, weight: Any, bias: Any, layer: Layer, eps: float, momentum: float, running: Any
    ) -> Any:
        layer.mark(ctx)
        ctx.eps = eps
        own = torch.batch_norm_stats(x, eps) if x.numel() else _ones_for_each_channel(x).unbind()
        local = torch.cat([*own, own[0].new_full((1,), _count(x))])
        rows = layer.sum(_count(x), in_own_row(layer.context, local)).view(-1, len(local))
        # The kernel divides by the running count, so an empty rank must not come first. A mask would wait for the GPU.
        rows = rows.index_select(0, rows[:, -1].argsort(descending=True, stable=True))
        means, inverse_stds, counts = rows.split(x.shape[1], dim=1)
        # The kernel wants the counts in the dtype of the running statistics, or else of its first argument.
        counts_like_running = counts.flatten().to(rows.dtype if running[0] is None else running[0].dtype)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            rows, means, inverse_stds, running[0], running[1], momentum, eps, counts_like_running
        )
        ctx.save_for_backward(x, weight, bias, mean, inverse_std, counts.flatten().int())
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps) if x.numel() else x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight, bias, mean, inverse_std, counts = ctx.saved_tensors
        is_needed = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # The kernels can't be differentiated again, as `create_graph=True` asks.
            output = _batch_norm(ctx.layer, x, weight, bias, ctx.eps, 0.0, ())
            inputs = [each for each, needed in zip((x, weight, bias), is_needed) if needed]
            grads = iter(torch.autograd.grad(output, inputs, grad, create_graph=True))
            return *(next(grads) if needed else None for needed in is_needed), None, None, None, None
        if not x.numel():
            if is_needed[0]:
                ctx.layer.backward().sum(0, mean.new_zeros(2 * len(mean)))
            return grad if is_needed[0] else None, None, None, None, None, None, None

        grad = _densely(grad)
        *sums, for_weight, for_bias = torch.batch_norm_backward_reduce(grad, x, mean, inverse_std, weight, *is_needed)
        for_x = None
        if is_needed[0]:
            totals = ctx.layer.backward().sum(_count(x), torch.cat(sums)).chunk(2)
            wide = None if weight is None else weight.to(mean.dtype)
            for_x = torch.batch_norm_backward_elemt(grad, x, mean, inverse_std, wide, totals[0], totals[1], counts)
        return for_x, for_weight if is_needed[1] else None, for_bias if is_needed[2] else None, None, None, None, None


def _ones_for_each_channel(x: torch.Tensor) -> torch.Tensor:
    return x.new_ones((2, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32))


def _densely(x: torch.Tensor) -> torch.Tensor:
    is_channels_last = any(
        x.is_contiguous(memory_format=each) for each in (torch.channels_last, torch.channels_last_3d)
    )
    return x if is_channels_last else x.contiguous()
