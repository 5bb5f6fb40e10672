"""`replicate`."""

from typing import TypeVar

import torch
from torch import nn

from .._ops import staging
from .._ops.broadcast import broadcast_value
from .._ops.buckets import plan_buckets
from .._ops.to_device import to_device
from .._runtime import Call, current_context
from .._utils.tensors import expanded_dimensions
from . import unreduced_warning

Module = TypeVar("Module", bound=nn.Module)


def replicate(model: Module) -> Module:
    """Move a model to this rank's device, and give it rank 0's parameters and buffers. All ranks must call this.

    It takes the place of `model.cuda()`. The model is not wrapped. If an optimizer steps it on several ranks with
    gradients that were never reduced, one warning says so.

    Args:
        model: The model. It must have the same structure on every rank.

    Returns:
        The same module.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> optimizer = torch.optim.Adam(model.parameters())
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, or use broadcast().")
    context = current_context()
    if context.world_size == 1:
        return to_device(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy parameters with no values yet. Run one batch through it first.")
    named_tensors = [*model.named_parameters(), *model.named_buffers()]
    details = tuple(staging.describe_tensor(name, tensor) for name, tensor in named_tensors)
    context.channel.barrier(Call("replicate()", details))

    to_device(model)
    tensors = [*model.parameters(), *model.buffers()]
    # One bucket at a time, so that no rank ever holds a second copy of the model.
    for indices in plan_buckets(tensors):
        received = broadcast_value(context, Call("replicate()"), [tensors[index].data for index in indices], src=0)
        if context.rank != 0:
            for index, value in zip(indices, received):
                _overwrite(tensors[index], value)
    unreduced_warning.watch(model)
    return model


def _overwrite(target: torch.Tensor, value: torch.Tensor) -> None:
    with torch.no_grad():
        for dim in expanded_dimensions(target):
            target = target.narrow(dim, 0, 1)
            value = value.narrow(dim, 0, 1)
        target.copy_(value)
