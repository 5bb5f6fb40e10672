"""Tensors that are spread over several devices."""

from typing import Any

import torch


def is_spread(tensor: torch.Tensor) -> bool:
    """Whether each device holds only a part of this tensor."""
    return hasattr(tensor, "full_tensor")


def gather_whole(tensor: Any) -> torch.Tensor:
    """Return all of a spread tensor. All ranks must call this."""
    whole: torch.Tensor = tensor.detach().full_tensor()
    return whole


def spread_like(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a tensor that every rank holds whole, spread over the devices as `like` is. Nothing is communicated."""
    from torch.distributed.tensor import distribute_tensor  # It is slow to import.

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
