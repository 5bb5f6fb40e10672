"""Decides how a tensor travels between ranks, and moves it to and from where it travels.

There are two transports:

- **Inline**: as bytes in the control channel's request, which is sent anyway. This is for small CPU tensors.
- **Through a communicator**: gloo for the CPU, and NCCL or XLA's collectives on the backend's `comm_device`.

A device tensor stays on its device, unless `comm_device` is the CPU. Then it is downloaded first.
"""

from collections.abc import Sequence

import torch

from .._runtime import RankContext
from .._utils.tensors import is_fsdp_tensor

# The coordinator relays every rank's bytes. Up to this many from all ranks together, that is faster than gloo.
_MAX_INLINE_BYTES = 1 << 20


def describe_tensor(name: str, tensor: torch.Tensor, shape: str | None = None) -> str:
    """Return a tensor's line in `Call.details`, on which the ranks must agree. A sharded tensor is refused."""
    if is_fsdp_tensor(tensor):
        raise TypeError(
            f"{name} is sharded over the ranks (FSDP or DTensor). Such a model needs no replicate(), and "
            "devshim.backward() in place of reduce_gradients(). To use the whole value, pass its .full_tensor()."
        )
    return f"{name}: {tensor.dtype} {shape or tuple(tensor.shape)}"


def refuse_sparse(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} is a sparse tensor. Pass its .to_dense().")


def can_send_inline(context: RankContext, num_bytes: int) -> bool:
    """Whether CPU tensors of this total size are sent inline."""
    return num_bytes * context.world_size <= _MAX_INLINE_BYTES


def stays_on_device(context: RankContext, tensor: torch.Tensor) -> bool:
    """Whether this is a device tensor that needn't be downloaded to travel."""
    return not tensor.is_cpu and (context.world_size == 1 or context.comm_device.type != "cpu")


def stage(context: RankContext, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors, detached, on the CPU or on `comm_device`. Those for the CPU go there in one transfer."""
    staged = [tensor.detach() for tensor in tensors]
    on_device = [index for index, tensor in enumerate(staged) if not tensor.is_cpu]
    if on_device and context.world_size > 1:
        device, originals = context.comm_device, [staged[index] for index in on_device]
        moved = context.backend.download(originals) if device.type == "cpu" else [each.to(device) for each in originals]
        for index, tensor in zip(on_device, moved):
            staged[index] = tensor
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
