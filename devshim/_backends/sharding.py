"""Tensors that are spread over several devices: FSDP2's DTensors, and XLA tensors with an SPMD annotation."""

from typing import Any

import torch

from .._utils import pytree
from . import sharding_spmd, xla_compat
from .protocol import Backend
from .selection import get_backend


def is_spread(tensor: torch.Tensor) -> bool:
    """Whether each device holds only a part of this tensor."""
    if _is_dtensor(tensor):
        return True
    return tensor.device.type == "xla" and xla_compat.is_tiled(tensor)


def gather_whole(tensor: Any) -> torch.Tensor:
    """Return all of a spread tensor, on its device or on the CPU. All ranks must call this."""
    if _is_dtensor(tensor):
        whole: torch.Tensor = tensor.detach().full_tensor()
        return whole
    return get_backend("xla").download([tensor])[0]


def spread_like(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a tensor that every rank holds whole, spread over the devices as `like` is. Nothing is communicated."""
    if not _is_dtensor(like):
        # Under SPMD, `to` leaves the data on the host, and the annotation then sends each device its part.
        spread = whole.detach().cpu().to(like.device)
        xla_compat.copy_sharding(like, spread)
        return spread

    from torch.distributed.tensor import distribute_tensor  # It is slow to import.

    # This rank's part may be a view, which would keep the whole tensor on the device.
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None).clone()


def spread_batch(backend: Backend, batch: Any, dim: int) -> None:
    """If this one rank drives several devices, spread the batch's device tensors over them along `dim`, in place."""
    if isinstance(backend, sharding_spmd.SpmdBackend):
        for leaf in pytree.leaves(batch):
            sharding_spmd.spread_by_sample(leaf, dim)


def local_part(tensor: Any) -> torch.Tensor:
    """Return the part of a tensor that this rank can read without the other ranks."""
    part: torch.Tensor = tensor.to_local() if _is_dtensor(tensor) else tensor
    return part


def has_whole_rows(tensor: Any) -> bool:
    """Whether this is a DTensor of which each rank holds whole rows, as FSDP2's are. Its columns can then be sliced."""
    return _is_dtensor(tensor) and all(part.is_replicate() or part.is_shard(0) for part in tensor.placements)


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # Importing the class would be slow.
