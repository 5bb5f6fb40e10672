"""How tensors travel: on the agreement if they are small or belong to the host, else through the transport."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._pickling import memory_of
from .._world import Session

BUCKET_BYTES = 25 << 20
# The hub passes on every rank's bytes. Up to this many in all, that is faster than gloo.
_RIDING_BYTES = 1 << 20


def describe(path: str, tensor: torch.Tensor, shape: object = None) -> str:
    """The line on which ranks must agree. It refuses a tensor that is already spread over ranks."""
    if is_sharded(tensor):
        raise TypeError(
            f"{path} is sharded over the ranks (FSDP or DTensor), so it reduces its own gradients. "
            "Leave out replicate() and reduce_gradients() for it, or pass its .full_tensor()."
        )
    return f"{path}: {tensor.dtype} {shape or tuple(tensor.shape)}"


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor") or hasattr(tensor, "_fsdp_flattened")


def can_ride(session: Session, size_in_bytes: int) -> bool:
    """Whether this much data on the host goes with the agreement. A device's transport is not for host data."""
    return size_in_bytes * session.size <= _RIDING_BYTES or session.carrier.type != "cpu"


def stays_on_device(session: Session, tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and (session.size == 1 or session.carrier.type != "cpu")


def as_letter(tensor: torch.Tensor) -> pickle.PickleBuffer:
    """A CPU tensor's bytes, which arrive as a bytearray."""
    return pickle.PickleBuffer(memory_of(tensor.resolve_conj().resolve_neg().contiguous()))


def fetch(session: Session, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors, detached, where they travel from. Those that leave a device do so in one transfer."""
    ready = [tensor.detach() for tensor in tensors]
    leaving = [index for index, tensor in enumerate(ready) if not (tensor.is_cpu or stays_on_device(session, tensor))]
    if leaving:
        for index, tensor in zip(leaving, session.backend.download([ready[index] for index in leaving])):
            ready[index] = tensor
    return ready


def deliver(session: Session, tensors: Sequence[torch.Tensor], devices: Sequence[torch.device]) -> list[torch.Tensor]:
    """Each tensor on its device. Those for this rank's own go in one transfer."""
    ready = list(tensors)
    misplaced = [index for index, tensor in enumerate(ready) if tensor.device != devices[index]]
    going = [index for index in misplaced if ready[index].is_cpu and devices[index] == session.device]
    if going:
        for index, tensor in zip(going, session.backend.upload([ready[index] for index in going], session.device)()):
            ready[index] = tensor
    for index in misplaced:
        ready[index] = ready[index].to(devices[index])
    return ready


def grouped(keys: Sequence[Any]) -> dict[Any, list[int]]:
    """The positions of each key."""
    groups: dict[Any, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The positions of tensors of one dtype, in runs of bounded size. Only a lone tensor may be larger."""
    for dtype, indices in grouped([tensor.dtype for tensor in tensors]).items():
        bucket: list[int] = []
        held = 0
        for index in indices:
            size = tensors[index].numel() * dtype.itemsize
            if bucket and held + size > BUCKET_BYTES:
                yield bucket
                bucket, held = [], 0
            bucket.append(index)
            held += size
        yield bucket


def expanded_dimensions(tensor: torch.Tensor) -> list[int]:
    """Those along which all entries are one place in memory. torch refuses to write to such a tensor."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or not tensor.numel():
        return []
    return [dim for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())) if size > 1 and not stride]
