"""`replicate`."""

from typing import Any, TypeVar

import torch
from torch import nn

from .._backends import ddp
from .._loss import LossHistory
from .._ops import staging
from .._ops.broadcast import broadcast_value
from .._ops.buckets import MAX_BUCKET_BYTES, plan_buckets
from .._ops.to_device import choose_target, to_device
from .._runtime import Call, RankContext, collective, current_context
from .._runtime.current_batch import current_batches
from .._utils.step_hooks import call_before_steps
from .._utils.tensors import overwrite
from .batch_norm import set_synchronized
from .reducer import BucketCache
from .registry import Registry
from .replicas import Replicas, check_before_step

Replicable = TypeVar("Replicable", bound=nn.Module | torch.Tensor | list[Any] | tuple[Any, ...])


@collective
def replicate(
    model: Replicable, *, sync_batchnorm: bool = True, device: torch.device | str | int | None = None
) -> Replicable:
    """Move a model to this rank's device, and give it rank 0's parameters and buffers. All ranks must call this.

    It takes the place of `model.cuda()`, and tells `backward` which gradients to reduce. The model is not wrapped.
    Initialise or load the weights first, and call this again if you add a parameter later.

    Args:
        model: A module, a parameter, or a list of parameters. It must have the same structure on every rank.
        sync_batchnorm: Batch normalisation uses the statistics of all ranks' samples, as it does on one device, so
            every rank must run the same such layers in training. With False it uses each rank's share, which is faster.
        device: Where to move it, for a library whose users name a device. On several ranks it must be this rank's.

    Returns:
        What was passed, moved in place.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> temperature = devshim.replicate(torch.nn.Parameter(torch.ones(())))
        >>> optimizer = torch.optim.Adam([*model.parameters(), temperature])
    """
    module = model if isinstance(model, nn.Module) else _hold_in_module(model)
    context = current_context()
    if context.world_size == 1:
        to_device(module, device)
    else:
        if choose_target(context, device).device != context.device:
            raise ValueError(
                f"device is {device!r}, but these ranks run on {context.device.type}. Leave device= out, or start them "
                "with backend='cpu' (--backend cpu)."
            )
        _copy_from_rank_0(context, module, sync_batchnorm)
        _register(context, module, is_loose=module is not model)
        set_synchronized(context, module, sync_batchnorm)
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


def describe_model(model: nn.Module, sync_batchnorm: bool) -> tuple[str, ...]:
    """Return the lines in `Call.details` that make the ranks agree on a model's structure."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy parameters with no values yet. Run one batch through it first.")
    named_tensors = [*model.named_parameters(), *model.named_buffers()]
    return (
        f"sync_batchnorm={bool(sync_batchnorm)}",
        *(staging.describe_tensor(name, tensor) for name, tensor in named_tensors),
        f"{sum(1 for _ in model.modules())} modules",
    )


def _copy_from_rank_0(context: RankContext, model: nn.Module, sync_batchnorm: bool) -> None:
    context.channel.barrier(Call("replicate()", describe_model(model, sync_batchnorm)))
    to_device(model)
    tensors = [*model.parameters(), *model.buffers()]
    # One bucket at a time, so that no rank ever holds a second copy of the model.
    dense_like = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors]
    for indices in plan_buckets(dense_like, MAX_BUCKET_BYTES):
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
        ddp.note_if_wrapper(submodule)
    note_new_model(context)


def note_new_model(context: RankContext) -> None:
    """Its first steps get the checks that the first model's did."""
    context.state(Replicas).forget_earlier_models()
    current_batches(context).forget_mixing()
    for outdated in (LossHistory, BucketCache):
        context.states.pop(outdated, None)
    call_before_steps(check_before_step)
