"""All-gathers tensors whose lengths differ between ranks, and takes their gradients back."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._runtime import Call, RankContext
from .._runtime.current_batch import current_batches
from .._utils.tensors import as_pickle_buffer, tensor_from_buffer
from . import staging
from .all_reduce import all_reduce_tensors
from .buckets import plan_buckets


def all_gather_tensors(
    context: RankContext, call: Call, tensors: Sequence[torch.Tensor], extra: Any = None
) -> tuple[list[torch.Tensor], list[Any]]:
    """Agree on `call` with the other ranks, and concatenate each tensor over the ranks along dimension 0.

    `extra` is a Python value to send along. Return the gathered tensors, and every rank's `extra`.
    """
    if context.world_size == 1:
        return [tensor.clone() for tensor in tensors], [extra]
    staged = staging.stage(context, tensors)
    send_inline = staging.can_send_inline(context, sum(tensor.nbytes for tensor in staged if tensor.is_cpu))
    # For each tensor, a rank sends its length, whether it needs a gradient, and its bytes if they go inline.
    headers = [
        (len(data), tensor.requires_grad, as_pickle_buffer(data) if send_inline and data.is_cpu else None)
        for tensor, data in zip(tensors, staged)
    ]
    extras, headers_by_rank = zip(*context.channel.all_gather(call, (extra, headers)))

    results = list(staged)
    lengths = []  # For each tensor, its length on each rank.
    differentiable = []  # Indices into `tensors`, like the next.
    not_inline = []
    for index, tensor_headers in enumerate(zip(*headers_by_rank)):
        tensor_lengths, requires_grad, buffers = zip(*tensor_headers)
        lengths.append(tensor_lengths)
        if any(requires_grad):
            differentiable.append(index)
        if None in buffers:  # If one rank's part was too large, all use the communicator.
            not_inline.append(index)
        else:
            flat = torch.cat([tensor_from_buffer(buffer, staged[index].dtype) for buffer in buffers])
            results[index] = flat.view(sum(tensor_lengths), *staged[index].shape[1:])

    for group in plan_buckets([staged[index] for index in not_inline]):
        indices = [not_inline[position] for position in group]
        gathered = _all_gather_padded(context, [staged[i] for i in indices], [lengths[i] for i in indices])
        for index, tensor in zip(indices, gathered):
            results[index] = tensor
    results = staging.restore_devices(context, results, tensors)

    if differentiable and torch.is_grad_enabled():
        _connect_to_autograd(context, call.name, tensors, results, lengths, differentiable)
    return results, list(extras)


def _all_gather_padded(
    context: RankContext, tensors: list[torch.Tensor], lengths: list[tuple[int, ...]]
) -> list[torch.Tensor]:
    """Gather tensors of one dtype in one collective. That needs equal sizes, so each rank pads to the largest."""
    row_sizes = [math.prod(tensor.shape[1:]) for tensor in tensors]
    sizes_by_rank = [
        [length * row_size for length, row_size in zip(rank_lengths, row_sizes)] for rank_lengths in zip(*lengths)
    ]
    padded_size = max(map(sum, sizes_by_rank))
    pieces = [tensor.reshape(-1) for tensor in tensors]
    padding = pieces[0].new_zeros(padded_size - sum(sizes_by_rank[context.rank]))
    flat = torch.cat([*pieces, padding])
    if padded_size:
        flat_by_rank = context.communicator_for(flat.device).all_gather(flat)
    else:
        flat_by_rank = flat.view(context.world_size, 0)
    pieces_by_rank = [row[: sum(sizes)].split_with_sizes(sizes) for row, sizes in zip(flat_by_rank, sizes_by_rank)]
    return [
        torch.cat(tensor_pieces).view(sum(tensor_lengths), *tensor.shape[1:])
        for tensor, tensor_lengths, tensor_pieces in zip(tensors, lengths, zip(*pieces_by_rank))
    ]


def _connect_to_autograd(
    context: RankContext,
    name: str,
    tensors: Sequence[torch.Tensor],
    results: list[torch.Tensor],
    lengths: list[tuple[int, ...]],
    indices: list[int],
) -> None:
    """Replace `results[index]`, for each of `indices`, by a tensor whose gradient flows back to `tensors[index]`."""
    # The backward pass is a collective, so a rank takes part even if its own tensor needs no gradient.
    inputs = [tensors[i] if tensors[i].requires_grad else tensors[i].detach().requires_grad_() for i in indices]
    starts = [sum(lengths[i][: context.rank]) for i in indices]
    local_rows = [slice(start, start + len(tensor)) for start, tensor in zip(starts, inputs)]
    outputs = _AllGather.apply(context, name, local_rows, [results[i] for i in indices], *inputs)  # type: ignore[no-untyped-call]
    for index, output in zip(indices, outputs):
        results[index] = output


class _AllGather(torch.autograd.Function):
    """Each rank's rows get the sum of all ranks' gradients. The ranks' mean is then the gradient of one big batch."""

    @staticmethod
    def forward(
        ctx: Any,
        context: RankContext,
        name: str,
        local_rows: list[slice],
        gathered: list[torch.Tensor],
        *inputs: torch.Tensor,
    ) -> Any:
        mark_collective(ctx, context, name, local_rows)
        return tuple(tensor.clone() for tensor in gathered)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        current_batches(ctx.context).has_mixed_by_gather = True
        summed = sum_with_gradient(ctx.context, f"the backward pass of {ctx.call_name}", grads)
        return None, None, None, None, *(grad[rows] for grad, rows in zip(summed, ctx.local_rows))


def sum_with_gradient(context: RankContext, name: str, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Sum tensors over the ranks, in a way that autograd can follow. `name` is the call's name in error messages."""
    if torch.is_grad_enabled():  # A rank takes part in the backward pass even if its own tensor needs no gradient.
        tensors = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in tensors]
    summed: Sequence[torch.Tensor] = _Sum.apply(context, name, *tensors)  # type: ignore[no-untyped-call]
    return summed


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: RankContext, name: str, *tensors: torch.Tensor) -> Any:
        mark_collective(ctx, context, name, local_rows=[])
        details = tuple(staging.describe_tensor(f"gradient {index}", tensor) for index, tensor in enumerate(tensors))
        with context.channel.lock:
            summed, _ = all_reduce_tensors(context, Call(name, details), tensors, "sum")
        return tuple(summed)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return None, None, *sum_with_gradient(ctx.context, f"the backward pass of {ctx.call_name}", grads)


def mark_collective(node: Any, context: RankContext, name: str, local_rows: list[slice] | None = None) -> None:
    """Show `backward` that an autograd node communicates. For a gather, pass this rank's rows of each result."""
    node.context = context  # The backward pass may run in one of autograd's threads, which has no context.
    node.call_name = name
    node.local_rows = local_rows


def is_collective(node: Any) -> bool:
    return isinstance(getattr(node, "context", None), RankContext)


def is_gather(node: Any) -> bool:
    """Whether this node's results are the same on every rank, and cover all their samples."""
    return is_collective(node) and node.local_rows is not None
