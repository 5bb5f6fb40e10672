"""`reduce_gradients`: checks its arguments and finds the tensors. `reducer.py` does the communication."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._ops.weights import Weight, apply_weight, check_weight
from .._runtime import current_context
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.training_calls import note_training_call
from .._utils import compat
from .._utils.arguments import check_choice
from . import unreduced_warning
from .reducer import GradientReducer


def reduce_gradients(
    model: nn.Module | torch.Tensor | Iterable[torch.Tensor], op: str = "mean", *, weight: Weight = None
) -> None:
    """Replace each gradient by its mean or its sum over the ranks. All ranks must call this.

    Call it after `backward()`, and before unscaling, clipping and `optimizer.step()`. To accumulate gradients, call
    it once, after the last micro-batch.

    A gradient that some ranks lack counts as zero there, and one that all lack stays None. Sparse gradients work. In
    a module that is training, buffers named `running_*` become their mean over the ranks.

    Args:
        model: A module, a parameter, or an iterable of parameters.
        op: "mean" or "sum", as the loss combines its samples.
        weight: The denominator of this rank's mean loss: its number of samples, or of tokens that are not ignored.
            With it, the result is the gradient of the whole batch, even if the ranks have unequal parts of it. It is
            a number or a 0-d tensor. A rank with weight 0 adds nothing. If all weights are 0, the gradients are zero.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> x = devshim.to_device(torch.randn(8, 4))
        >>> model(x).mean().backward()
        >>> devshim.reduce_gradients(model, weight=len(x))
    """
    op = check_choice(op, ("mean", "sum"), "op")
    weight = check_weight(weight, op)
    note_training_call()
    if TOOL_HOOKS.on_reduction:
        TOOL_HOOKS.on_reduction("reduce_gradients", op, weight)
    context = current_context()
    if context.world_size == 1:
        _reduce_on_one_rank(model, weight)
        return
    parameters = _named_parameters(model)
    unreduced_warning.mark_reduced(parameters.values())
    GradientReducer(context, parameters, _named_running_statistics(model), op, weight).run()


def _reduce_on_one_rank(model: Any, weight: Weight) -> None:
    """On one rank, a gradient is its own mean, unless the weight is 0."""
    if isinstance(weight, torch.Tensor) or weight == 0:
        for parameter in _named_parameters(model).values():
            if (grad := parameter.grad) is not None:
                values = compat.sparse_values(grad) if grad.is_sparse else grad
                apply_weight(values, weight != 0)  # This rank's part of the total weight is all or nothing.
    elif not isinstance(model, nn.Module):
        _named_parameters(model)  # Refuse here what several ranks would refuse.


def _named_parameters(model: Any) -> dict[str, torch.Tensor]:
    """Return the parameters that can have a gradient."""
    named: dict[str, torch.Tensor]
    if isinstance(model, nn.Module):
        named = dict(model.named_parameters())
    else:
        named = {f"parameter {index}": parameter for index, parameter in enumerate(_distinct_tensors(model))}
    return {
        name: parameter for name, parameter in named.items() if parameter.requires_grad or parameter.grad is not None
    }


def _distinct_tensors(parameters: Any) -> list[torch.Tensor]:
    is_many = isinstance(parameters, Iterable) and not isinstance(parameters, torch.Tensor)
    items = list(parameters) if is_many else [parameters]
    hint = "Pass a module, or a list of its parameters."
    if not items:
        raise TypeError(f"reduce_gradients() got nothing (a generator can be used only once). {hint}")
    for item in items:
        if not isinstance(item, torch.Tensor):
            raise TypeError(f"reduce_gradients() got a {type(item).__name__}. {hint}")
    return list(dict.fromkeys(items))


def _named_running_statistics(model: Any) -> dict[str, torch.Tensor]:
    """Return the buffers that normalisation layers update in a forward pass."""
    if not isinstance(model, nn.Module):
        return {}
    return {
        f"{path}.{name}": buffer
        for path, module in model.named_modules()
        if module.training
        for name, buffer in compat.own_buffers(module).items()
        if buffer is not None and name.startswith(("running_", "num_batches_tracked"))
    }
