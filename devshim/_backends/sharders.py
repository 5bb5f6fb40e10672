"""Chooses how a model is sharded on this rank's backend, and shards it with FSDP2. XLA's is in `sharding_spmd.py`.

Importing FSDP2 is slow, so that waits until it is used.
"""

import atexit
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from .._utils import compat, pytree
from .._utils.errors import BackendError
from . import process_groups, sharding_spmd
from .protocol import Backend, RendezvousInfo
from .sharding import is_spread, spread_like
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


class FsdpSharder:
    """Implements `Sharder`, on `torch.distributed`'s default group."""

    def __init__(self, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        assert dist.group.WORLD is not None
        self._device = device
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)

    def shard_block(self, block: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
        from torch.distributed.fsdp import fully_shard

        old_parameters = dict(block.named_parameters(remove_duplicate=False))
        with torch.accelerator.device_index(self._device.index):  # FSDP2 takes the current device.
            # By default the root would keep whole parameters after its forward pass. `model.parameters()` would then
            # give those, and `model.zero_grad()` would miss the real gradients.
            sharded: Any = fully_shard(block, mesh=self._mesh, reshard_after_forward=True)
        # With this, FSDP2 sums and then divides. Asked for an average, torch 2.8's gloo would silently give the sum.
        sharded.set_force_sum_reduction_for_comms(True)
        block.register_forward_pre_hook(torch.compiler.disable(_gather_outside_inference_mode), prepend=True)
        block.register_forward_hook(_hide_views, prepend=True)
        owner_paths = set()
        for name, parameter in block.named_parameters(remove_duplicate=False):
            if parameter is not old_parameters[name]:
                vars(parameter).update(vars(old_parameters[name]))  # Marks such as `no_weight_decay`.
                owner_paths.add(name.rpartition(".")[0])
        for owner in set(map(block.get_submodule, owner_paths)):
            owner.register_load_state_dict_pre_hook(_spread_loaded_values)


def _gather_outside_inference_mode(block: Any, args: Any) -> None:
    """FSDP2 keeps the buffers of its first all-gather, and training can't write to any made in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            block.unshard()


def _spread_loaded_values(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Let `load_state_dict` take whole tensors, as it does for a replicated model. `state` is torch's own copy."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        is_whole = isinstance(value, torch.Tensor) and not (is_spread(value) or value.is_meta)
        if is_whole and is_spread(parameter) and state[prefix + name].shape == parameter.shape:
            state[prefix + name] = spread_like(state[prefix + name], parameter)


class _Alias(torch.autograd.Function):
    """Returns the same memory as a tensor that autograd doesn't take for a view."""

    @staticmethod
    def forward(ctx: Any, view: torch.Tensor) -> torch.Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _is_differentiable_view(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and compat.view_base(value) is not None


def _hide_views(block: nn.Module, args: Any, output: Any) -> Any:
    """FSDP2 gathers a block for the backward pass from a hook on its output. A view loses it if changed in place."""
    views = [leaf for leaf in pytree.leaves(output) if _is_differentiable_view(leaf)]
    if not views:
        return output
    aliases = {id(view): _Alias.apply(view) for view in views}  # type: ignore[no-untyped-call]
    return pytree.map_leaves(lambda leaf: aliases.get(id(leaf), leaf), output)
