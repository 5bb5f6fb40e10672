"""All-reduces tensors, for `reduce`, for gradients, and for the backward pass of `gather`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends import REDUCE_FUNCTIONS
from .._runtime import Call, RankContext
from .._utils.tensors import as_pickle_buffer, tensor_from_buffer
from . import staging
from .buckets import Bucket, accumulation_dtype, complex_to_real, group_indices, restore_dtype
from .weights import Weight

# Takes every rank's `extra`, in rank order.
CombineExtras = Callable[[list[Any]], Any]


def _ignore_extras(extras: list[Any]) -> None:
    return None


def all_reduce_buckets(
    context: RankContext,
    call: Call,
    buckets: Sequence[Bucket],
    extra: Any = None,
    combine_extras: CombineExtras = _ignore_extras,
) -> Any:
    """Agree on `call` with the other ranks, and reduce each bucket's `flat`.

    Args:
        context: This rank's context.
        call: What all ranks must be doing.
        buckets: Those on the CPU are sent inline if they are small. The rest go through the communicator.
        extra: A Python value to send along, which saves the caller a second exchange.
        combine_extras: Reduces all ranks' `extra`.

    Returns:
        The result of `combine_extras`.
    """
    if context.world_size == 1:
        return combine_extras([extra])
    inline_buckets = [bucket for bucket in buckets if bucket.flat.is_cpu]
    if not staging.can_send_inline(context, sum(bucket.flat.nbytes for bucket in inline_buckets)):
        inline_buckets = []

    def combine(payloads: list[tuple[Any, list[Any]]]) -> tuple[Any, list[Any]]:
        extras, buffers_by_rank = zip(*payloads)
        reduced = [
            _reduce_buffers(buffers, bucket.flat.dtype, bucket.collective_op)
            for bucket, buffers in zip(inline_buckets, zip(*buffers_by_rank))
        ]
        return combine_extras(list(extras)), reduced

    payload = (extra, [as_pickle_buffer(bucket.flat) for bucket in inline_buckets])
    combined_extras, reduced_buffers = context.channel.all_reduce(call, payload, combine)
    for bucket, buffer in zip(inline_buckets, reduced_buffers):
        bucket.flat = tensor_from_buffer(buffer, bucket.flat.dtype)
    for bucket in buckets:
        if bucket not in inline_buckets:
            bucket.all_reduce()
    return combined_extras


def _reduce_buffers(buffers: Sequence[Any], dtype: torch.dtype, op: str) -> Any:
    """Reduce every rank's bytes of one tensor into rank 0's, in rank order, so that all ranks round alike."""
    result, *others = (tensor_from_buffer(buffer, dtype) for buffer in buffers)
    for other in others:
        REDUCE_FUNCTIONS[op](result, other, out=result)
    return buffers[0]


def sum_flat_tensors(context: RankContext, flats: Sequence[torch.Tensor], in_graph: bool = False) -> list[torch.Tensor]:
    """Sum flat tensors on which the ranks have agreed already, as `Communicator.sum_all` does, on any devices."""
    sums = staging.stage(context, flats)
    for indices in group_indices([flat.is_cpu for flat in sums]):
        device = staging.travel_device(context, sums[indices[0]].is_cpu)
        results = context.communicator_for(device).sum_all([sums[index].to(device) for index in indices], in_graph)
        for index, result in zip(indices, results):
            sums[index] = result
    return staging.restore_devices(context, sums, flats)


def sum_inline(context: RankContext, call: Call, flats: Sequence[torch.Tensor]) -> None:
    """Sum small tensors on the CPU in place, in one exchange on the control channel."""

    def combine(buffers_by_rank: list[list[Any]]) -> list[Any]:
        return [_reduce_buffers(buffers, flat.dtype, "sum") for flat, buffers in zip(flats, zip(*buffers_by_rank))]

    for flat, buffer in zip(flats, context.channel.all_reduce(call, list(map(as_pickle_buffer, flats)), combine)):
        flat.copy_(tensor_from_buffer(buffer, flat.dtype))


class _OwnRow(dict[torch.device, torch.Tensor]):
    """For each device, a column that is True in this rank's row."""


def in_own_row(context: RankContext, values: torch.Tensor) -> torch.Tensor:
    """Return a flat tensor whose sum over the ranks holds each rank's values.

    The rank enters as data, so that on XLA all ranks compile the same graph.
    """
    columns = context.state(_OwnRow)
    if values.device not in columns:
        with torch.inference_mode(False):
            is_own = torch.arange(context.world_size, device="cpu") == context.rank
            columns[values.device] = is_own[:, None].to(values.device)
    return torch.where(columns[values.device], values, 0).flatten()


def all_reduce_tensors(
    context: RankContext,
    call: Call,
    tensors: Sequence[torch.Tensor],
    op: str,
    weight: Weight = None,
    extra: Any = None,
    combine_extras: CombineExtras = _ignore_extras,
) -> tuple[list[torch.Tensor], Any]:
    """Like `all_reduce_buckets`, for any tensors. Return new tensors on the same devices, and the combined extras."""
    staged = [complex_to_real(tensor) for tensor in staging.stage(context, tensors)]
    groups = group_indices([(accumulation_dtype(context, tensor, op), tensor.is_cpu) for tensor in staged])
    buckets = [Bucket(context, [staged[index] for index in group], op, weight) for group in groups]
    combined_extras = all_reduce_buckets(context, call, buckets, extra, combine_extras)
    results = list(staged)
    for group, bucket in zip(groups, buckets):
        for index, result in zip(group, bucket.unpack()):
            results[index] = _copy_out_of_bucket(result, tensors[index], op)
    return staging.restore_devices(context, results, tensors), combined_extras


def _copy_out_of_bucket(result: torch.Tensor, original: torch.Tensor, op: str) -> torch.Tensor:
    """Copy a result, since a view would keep the whole bucket alive. Integers' sums, products and means stay wide."""
    if original.is_complex():
        return restore_dtype(result, original)
    keeps_dtype = original.is_floating_point() or op in ("min", "max")
    return result.to(original.dtype if keeps_dtype else result.dtype, copy=True)
