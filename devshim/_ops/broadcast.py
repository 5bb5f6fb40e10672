"""`broadcast`.

The source pickles the value without its tensors, and sends that through the control channel, with a header for each
tensor. Small CPU tensors go inside their headers, and the rest follow through the communicator, in buckets.
"""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from .._runtime import Call, RankContext, collective, current_context
from .._utils.arguments import check_int
from .._utils.pickling import dumps, dumps_without_tensors, loads_with_references
from . import staging
from .buckets import MAX_BUCKET_BYTES, plan_buckets, unflatten

T = TypeVar("T")


@collective
def broadcast(value: T, src: int = 0) -> T:
    """Give every rank one rank's value. All ranks must call this.

    Args:
        value: Anything that can be pickled. Only rank `src`'s is used, so the others may pass None.
        src: The rank that has the value.

    Returns:
        Rank `src`'s value. Tensors that were on its device arrive on each rank's own.

    Example:
        >>> devshim.broadcast({"run": "a1"} if devshim.is_main() else None)
        {'run': 'a1'}
    """
    context = current_context()
    src = check_int(src, "src", 0, context.world_size - 1)
    return broadcast_value(context, Call("broadcast()", (f"src={src}",)), value, src)


def broadcast_value(context: RankContext, call: Call, value: T, src: int) -> T:
    """Agree on `call` with the other ranks, and return rank `src`'s value."""
    if context.world_size == 1:
        return value
    if context.rank == src:
        _send(context, call, value)
        return value
    received: T = _receive(context, call, src)
    return received


class _TensorHeader(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    was_on_device: bool
    is_parameter: bool
    requires_grad: bool
    inline_data: torch.Tensor | None  # None if the data follows through the communicator.

    def like(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def _send(context: RankContext, call: Call, value: Any) -> None:
    try:
        pickled_value, tensors = dumps_without_tensors(value, "value")
    except TypeError as error:
        # If this rank alone raised and caught it, the others would take its next broadcast for this one.
        context.channel.broadcast(call, f"On rank {context.rank}: {error}", context.rank)
        raise
    headers = _make_headers(context, tensors)
    context.channel.broadcast(call, (pickled_value, dumps(headers)), context.rank)
    for device, indices in _plan_buckets(context, headers):
        staged = staging.stage(context, [tensors[index] for index in indices])
        flat = torch.cat([tensor.reshape(-1) for tensor in staged])
        context.communicator_for(device).broadcast(flat, context.rank)


def _receive(context: RankContext, call: Call, src: int) -> Any:
    message = context.channel.broadcast(call, None, src)
    if isinstance(message, str):
        raise TypeError(message)
    pickled_value, pickled_headers = message
    headers: list[_TensorHeader] = pickle.loads(pickled_headers)
    data: list[Any] = [header.inline_data for header in headers]
    for device, indices in _plan_buckets(context, headers):
        like = [headers[index].like() for index in indices]
        flat = torch.empty(sum(map(torch.numel, like)), dtype=like[0].dtype, device=device)
        flat = context.communicator_for(device).broadcast(flat, src)
        for index, view in zip(indices, unflatten(flat, like, flat.dtype)):
            data[index] = view.clone()  # A view would keep the whole bucket alive.
    tensors = [_rebuild_tensor(context, header, tensor) for header, tensor in zip(headers, data)]
    return loads_with_references(pickled_value, tensors)


def _make_headers(context: RankContext, tensors: list[torch.Tensor]) -> list[_TensorHeader]:
    # The communicator can't send sparse or empty tensors.
    inline = [tensor for tensor in tensors if tensor.layout is not torch.strided or tensor.numel() == 0]
    through_cpu = [tensor for tensor in tensors if not staging.stays_on_device(context, tensor)]
    if staging.can_send_inline(context, sum(tensor.numel() * tensor.element_size() for tensor in through_cpu)):
        inline += through_cpu
    # They are cloned, because pickling a view would send its whole storage.
    inline_data = {id(tensor): data.clone() for tensor, data in zip(inline, context.backend.download(inline))}
    return [
        _TensorHeader(
            shape=tensor.shape,
            dtype=tensor.dtype,
            was_on_device=not tensor.is_cpu,
            is_parameter=type(tensor) is torch.nn.Parameter,
            requires_grad=tensor.is_leaf and tensor.requires_grad,
            inline_data=inline_data.get(id(tensor)),
        )
        for tensor in tensors
    ]


def _plan_buckets(context: RankContext, headers: list[_TensorHeader]) -> Iterator[tuple[torch.device, list[int]]]:
    """Yield each bucket's device and its indices into `headers`, for the tensors that go through a communicator."""
    for on_device in (True, False):
        indices = [i for i, each in enumerate(headers) if each.inline_data is None and each.was_on_device == on_device]
        for bucket in plan_buckets([headers[index].like() for index in indices], MAX_BUCKET_BYTES):
            yield context.comm_device if on_device else torch.device("cpu"), [indices[position] for position in bucket]


def _rebuild_tensor(context: RankContext, header: _TensorHeader, data: torch.Tensor) -> torch.Tensor:
    if header.was_on_device:
        data = data.to(context.device)
    if header.is_parameter:
        return torch.nn.Parameter(data, header.requires_grad)
    return data.requires_grad_(header.requires_grad)
