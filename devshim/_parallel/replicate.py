"""`replicate`."""

from typing import Any, TypeVar

import torch
from torch import nn

from .._ops import staging
from .._ops.broadcast import broadcast_value
from .._ops.buckets import plan_buckets
from .._ops.to_device import to_device
from .._runtime import Call, RankContext, current_context
from .._runtime.exclusive import collective
from .._runtime.hooks import TOOL_HOOKS
from .._utils.tensors import overwrite
from .batch_norm import synchronize_batch_norms
from .drift import DriftSchedule
from .optimizers import Optimizers, watch_optimizers
from .registry import Registry
from .torch_wrappers import note_ddp_wrapper

Replicable = TypeVar("Replicable", bound=nn.Module | torch.Tensor | list[Any] | tuple[Any, ...])


@collective
def replicate(model: Replicable, *, sync_batchnorm: bool = False) -> Replicable:
    """Move a model to this rank's device, and give it rank 0's parameters and buffers. All ranks must call this.

    It takes the place of `model.cuda()`, and tells `backward` which gradients to reduce. The model is not wrapped.
    Initialise or load the weights first, and call this again if you add a parameter later.

    Args:
        model: A module, a parameter, or a list of parameters. It must have the same structure on every rank.
        sync_batchnorm: Pass True for batch normalisation to use the statistics of all ranks' samples, as it would
            on one device. Every rank must then run the same such layers in training. The `state_dict` is unchanged.

    Returns:
        What was passed, moved in place.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> temperature = devshim.replicate(torch.nn.Parameter(torch.ones(())))
        >>> optimizer = torch.optim.Adam([*model.parameters(), temperature])
    """
    if sync_batchnorm and not isinstance(model, nn.Module):
        raise TypeError(f"sync_batchnorm=True needs a module, but model is a {type(model).__name__}.")
    module = model if isinstance(model, nn.Module) else _hold_in_module(model)
    context = current_context()
    if context.world_size == 1:
        to_device(module)
    else:
        _copy_from_rank_0(context, module, sync_batchnorm)
        _register(context, module, is_loose=module is not model)
    if sync_batchnorm and (context.outside_solo.world_size > 1 or TOOL_HOOKS.marks_synchronized_layers):
        synchronize_batch_norms(module)
    return model


def _hold_in_module(parameters: object) -> nn.Module:
    items = parameters if isinstance(parameters, list | tuple) else [parameters]
    for item in items:
        if isinstance(item, torch.Tensor) and not isinstance(item, nn.Parameter):
            raise TypeError(
                "replicate() got a plain tensor. Wrap it in torch.nn.Parameter to train it, or use broadcast()."
            )
        if not isinstance(item, nn.Parameter):
            raise TypeError(
                f"replicate() got a {type(item).__name__}. Pass a torch.nn.Module, a parameter or a list of "
                "parameters, or use broadcast()."
            )
    return nn.ParameterList(items)


def _copy_from_rank_0(context: RankContext, model: nn.Module, sync_batchnorm: bool) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy parameters with no values yet. Run one batch through it first.")
    named_tensors = [*model.named_parameters(), *model.named_buffers()]
    details = (
        f"sync_batchnorm={bool(sync_batchnorm)}",
        *(staging.describe_tensor(name, tensor) for name, tensor in named_tensors),
        f"{sum(1 for _ in model.modules())} modules",
    )
    context.channel.barrier(Call("replicate()", details))

    to_device(model)
    tensors = [*model.parameters(), *model.buffers()]
    # One bucket at a time, so that no rank ever holds a second copy of the model.
    for indices in plan_buckets(tensors):
        received = broadcast_value(context, Call("replicate()"), [tensors[index].data for index in indices], src=0)
        if context.rank != 0:
            for index, value in zip(indices, received):
                overwrite(tensors[index], value)


def _register(context: RankContext, module: nn.Module, is_loose: bool) -> None:
    registry = context.state(Registry)
    if is_loose:
        registry.add_parameters(module.parameters())
    else:
        registry.add_module(module)
    for submodule in module.modules():
        note_ddp_wrapper(submodule)
    context.state(Optimizers).reduced_ids.difference_update(map(id, module.parameters()))
    context.state(DriftSchedule).num_reductions = 0
    watch_optimizers()
