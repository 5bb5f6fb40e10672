"""Shards a model with torch's FSDP2, on the eager backends. Importing FSDP2 is slow, so that waits until it is used."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._utils import compat, pytree
from .sharding import is_spread, spread_like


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
