"""All-reduces tensors, for `reduce`, for gradients, and for the backward pass of `gather`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends import REDUCE_FUNCTIONS, Communicator
from .._runtime import Call, RankContext
from .._utils.tensors import as_pickle_buffer, tensor_from_buffer
from . import staging
from .buckets import accumulation_dtype, flatten, plan_buckets, unflatten
from .weights import Weight, apply_weight, divide_by_total

# A Python value to send along, which saves the caller a second exchange, and a function of all ranks' such values.
Extra = tuple[Any, Callable[[list[Any]], Any]]
_NO_EXTRA: Extra = (None, len)


def all_reduce_tensors(
    context: RankContext,
    call: Call,
    tensors: Sequence[torch.Tensor],
    op: str,
    weight: Weight = None,
    extra: Extra = _NO_EXTRA,
) -> tuple[list[torch.Tensor], Any]:
    """Agree on `call`, and reduce as `reduce` does. Return new tensors on the same devices, and `extra`'s result."""
    results = staging.stage(context, tensors)
    indices_by_bucket = plan_buckets(results)
    buckets = [[results[index] for index in indices] for indices in indices_by_bucket]
    flats = [flatten(bucket, accumulation_dtype(context, bucket[0], op)) for bucket in buckets]
    if weight is not None:  # The last place holds the weight, so that the same collective gives the total.
        flats = [apply_weight(torch.cat([flat, flat.new_ones(1)]), weight) for flat in flats]

    flats, extra_result = all_reduce_flat_tensors(context, call, flats, "sum" if op == "mean" else op, extra)

    for indices, bucket, flat in zip(indices_by_bucket, buckets, flats):
        if weight is not None:
            flat = divide_by_total(flat[:-1], flat[-1], zero_if_no_weight=False)
        elif op == "mean":
            flat = flat.div_(context.world_size)
        stays_wide = op not in ("min", "max") and not (bucket[0].is_floating_point() or bucket[0].is_complex())
        for index, view in zip(indices, unflatten(flat, bucket, flat.dtype if stays_wide else bucket[0].dtype)):
            results[index] = view.clone()  # A view would keep the whole bucket alive.
    return staging.restore_devices(context, results, tensors), extra_result


def all_reduce_flat_tensors(
    context: RankContext, call: Call, flats: Sequence[torch.Tensor], op: str, extra: Extra = _NO_EXTRA
) -> tuple[list[torch.Tensor], Any]:
    """Agree on `call`, and reduce staged, flat tensors. Small ones on the CPU travel inside that agreement."""
    own_extra, combine_extras = extra
    results = list(flats)
    if context.world_size == 1:
        return results, combine_extras([own_extra])
    inline = [index for index, flat in enumerate(flats) if flat.is_cpu]
    if not staging.can_send_inline(context, sum([flats[index].nbytes for index in inline])):
        inline = []

    def combine(payloads: list[tuple[Any, ...]]) -> tuple[Any, ...]:
        extras, *buffers = zip(*payloads)
        reduced = [_reduce_buffers(by_rank, flats[index].dtype, op) for index, by_rank in zip(inline, buffers)]
        return combine_extras(list(extras)), *reduced

    payload = (own_extra, *[as_pickle_buffer(flats[index]) for index in inline])
    extra_result, *buffers = context.channel.all_reduce(call, payload, combine)
    for index, flat in enumerate(flats):
        if index in inline:
            results[index] = tensor_from_buffer(buffers.pop(0), flat.dtype)
        elif len(flat) > 0:
            results[index] = _all_reduce_keeping_nans(context.communicator_for(flat.device), flat, op)
    return results, extra_result


def _reduce_buffers(buffers: Sequence[Any], dtype: torch.dtype, op: str) -> Any:
    """Reduce every rank's bytes of one tensor into rank 0's, in rank order, so that all ranks round alike."""
    result, *others = (tensor_from_buffer(buffer, dtype) for buffer in buffers)
    for other in others:
        REDUCE_FUNCTIONS[op](result, other, out=result)
    return buffers[0]


def _all_reduce_keeping_nans(communicator: Communicator, flat: torch.Tensor, op: str) -> torch.Tensor:
    if op in ("sum", "prod") or not flat.is_floating_point():
        return communicator.all_reduce(flat, op)
    # Neither gloo, NCCL nor XLA is sure to keep a NaN in a min or a max, so a flag goes along for each value.
    nan_flags = flat.isnan().to(flat.dtype) * (1 if op == "max" else -1)
    values, nan_flags = communicator.all_reduce(torch.cat([flat, nan_flags]), op).chunk(2)
    return values.masked_fill(nan_flags != 0, math.nan)


def sum_agreed(context: RankContext, flats: Sequence[torch.Tensor], in_graph: bool = False) -> list[torch.Tensor]:
    """Sum flat tensors on which the ranks have agreed already, as `Communicator.sum_all` does, on any devices."""
    sums = staging.stage(context, flats)
    for device in dict.fromkeys([flat.device for flat in sums]):
        indices = [index for index, flat in enumerate(sums) if flat.device == device]
        results = context.communicator_for(device).sum_all([sums[index] for index in indices], in_graph)
        for index, result in zip(indices, results):
            sums[index] = result
    return staging.restore_devices(context, sums, flats)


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
