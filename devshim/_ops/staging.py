"""Decides how a tensor travels between ranks, and moves it to and from where it travels.

There are two transports:

- **Inline**: as bytes in the control channel's request, which is sent anyway. This is for small CPU tensors.
- **Through a communicator**: gloo for the CPU, and NCCL or XLA's collectives on the backend's `comm_device`.

A device tensor stays on its device, unless `comm_device` is the CPU. Then it is downloaded first.
"""

from collections.abc import Sequence

import torch

from .._runtime import RankContext
from .._utils.tensors import is_sharded

# The coordinator relays every rank's bytes. Up to this many from all ranks together, that is faster than gloo.
_MAX_INLINE_BYTES = 1 << 20


def describe_tensor(name: str, tensor: torch.Tensor, shape: str | None = None) -> str:
    """Return a tensor's line in `Call.details`, on which the ranks must agree. A sharded tensor is refused."""
    if is_sharded(tensor):
        raise TypeError(
            f"{name} is sharded over the ranks (FSDP or DTensor). Such a model needs no replicate(), and "
            "devshim.backward() in place of reduce_gradients(). To use the whole value, pass its .full_tensor()."
        )
    return f"{name}: {tensor.dtype} {shape or tuple(tensor.shape)}"


def can_send_inline(context: RankContext, num_bytes: int) -> bool:
    """Whether CPU tensors of this total size are sent inline."""
    return num_bytes * context.world_size <= _MAX_INLINE_BYTES


def stays_on_device(context: RankContext, tensor: torch.Tensor) -> bool:
    """Whether this is a device tensor that needn't be downloaded to travel."""
    return not tensor.is_cpu and (context.world_size == 1 or context.comm_device.type != "cpu")


def travel_device(context: RankContext, is_cpu: bool) -> torch.device:
    """Return where a staged tensor must be for its communicator."""
    return torch.device("cpu") if is_cpu else context.comm_device


def stage(context: RankContext, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors, detached, where they travel from. Those that leave their device do so in one transfer."""
    staged = [tensor.detach() for tensor in tensors]
    leaving = [index for index, tensor in enumerate(staged) if not (tensor.is_cpu or stays_on_device(context, tensor))]
    if leaving:
        for index, cpu_tensor in zip(leaving, context.backend.download([staged[index] for index in leaving])):
            staged[index] = cpu_tensor
    return staged


def restore_devices(
    context: RankContext, results: Sequence[torch.Tensor], originals: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Undo `stage`: put each result on its original's device. Those for this rank's device go in one transfer."""
    restored = list(results)
    to_upload = []
    for index, (result, original) in enumerate(zip(results, originals)):
        if result.device == original.device:
            continue
        if result.is_cpu and original.device == context.device:
            to_upload.append(index)
        else:
            restored[index] = result.to(original.device)
    if to_upload:
        wait_for_upload = context.backend.upload([results[index] for index in to_upload], context.device)
        for index, uploaded in zip(to_upload, wait_for_upload()):
            restored[index] = uploaded
    return restored
