"""Chooses how a model is sharded on this rank's backend, or says why it can't be."""

import atexit
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import nn

from .._utils.errors import BackendError
from . import process_groups, sharding_spmd
from .protocol import Backend, RendezvousInfo
from .sharding_fsdp import FsdpSharder
from .xla import XlaBackend


class Sharder(Protocol):
    """Spreads a model's parameters over the devices, one block at a time."""

    def shard_block(self, block: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
        """Spread `parameters`, which are those of `block` that are still whole. All ranks hold the same values."""


def make_sharder(
    backend: Backend, device: torch.device, world_size: int, rendezvous: Callable[[], RendezvousInfo]
) -> Sharder | None:
    """Return the sharder for this backend, or None if there is only one device. All ranks must call this."""
    if isinstance(backend, XlaBackend):
        if world_size == 1 and sharding_spmd.num_devices() == 1:
            return None
        if not isinstance(backend, sharding_spmd.SpmdBackend):
            raise BackendError(
                "On XLA, shard() needs one process that drives every device, and this run was not started that way. "
                "Pass sharded=True to spawn(), use `devshim run --sharded`, or set DEVSHIM_SHARDED=1."
            )
        return sharding_spmd.SpmdSharder(device)
    if world_size == 1:
        return None
    if not process_groups.has_default_group():  # As under torchrun. FSDP2 can't use a private group.
        atexit.register(backend.init_process_group(device, rendezvous()))
    if dist.get_world_size() != world_size:
        raise BackendError(
            f"shard() runs on torch.distributed's default group, which has {dist.get_world_size()} ranks, but this "
            f"run has {world_size}. Create the group with all ranks, or leave it to devshim."
        )
    return FsdpSharder(device)
