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
        reduced = [_reduce_buffers(bucket, buffers) for bucket, buffers in zip(inline_buckets, zip(*buffers_by_rank))]
        return combine_extras(list(extras)), reduced

    payload = (extra, [as_pickle_buffer(bucket.flat) for bucket in inline_buckets])
    combined_extras, reduced_buffers = context.channel.all_reduce(call, payload, combine)
    for bucket, buffer in zip(inline_buckets, reduced_buffers):
        bucket.flat = tensor_from_buffer(buffer, bucket.flat.dtype)
    for bucket in buckets:
        if bucket not in inline_buckets:
            bucket.all_reduce()
    return combined_extras


def _reduce_buffers(bucket: Bucket, buffers: Sequence[Any]) -> Any:
    """Reduce every rank's bytes of one bucket into rank 0's, in rank order, so that all ranks round alike."""
    result, *others = (tensor_from_buffer(buffer, bucket.flat.dtype) for buffer in buffers)
    for other in others:
        REDUCE_FUNCTIONS[bucket.collective_op](result, other, out=result)
    return buffers[0]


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
