"""`backward`: checks its arguments, and does all that one rank needs. `backward_pass.py` has the rest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._ops.weights import Weight, check_weight, scale_leaves
from .._runtime import current_context
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.training_calls import note_backward
from .._utils.arguments import check_choice
from .backward_pass import BackwardPass
from .graph import Graph


def backward(
    loss: torch.Tensor, op: str | None = None, *, weight: Weight = None, sync: bool = True, **kwargs: Any
) -> None:
    """Compute the whole batch's gradient. It takes the place of `loss.backward()`, and all ranks must call it.

    Afterwards, on every rank, each `.grad` has gained what it would have gained on one device with the whole batch.
    That covers every parameter that went through `replicate` or `shard`. Each mean in the loss becomes the whole
    batch's, with the denominator that autograd has recorded. You may call it several times before a step, and for
    several models. Clip or unscale the gradients after it.

    Args:
        loss: This rank's loss, over its own samples or over values from `gather`.
        op: Pass "sum" to add the ranks' gradients, for a loss that is a sum over samples. With "mean", the loss is not
            read, and is weighted as a whole by this rank's samples in the batch that `loader` or `split` gave last.
        weight: Weights the loss as a whole by this number or 0-d tensor, in place of its own denominators. With 0, this
            rank adds nothing, even if its loss is NaN.
        sync: Pass False to put off the communication until the next call with True, when you accumulate gradients.
            The result is the same.
        **kwargs: For `loss.backward`, such as `retain_graph=True`.

    Raises:
        DevshimError: On several ranks, the loss can't give one device's gradient, or the replicas differ.
        MismatchError: The ranks passed different options, or one of them skipped a step.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> x = devshim.to_device(devshim.split(torch.ones(8, 4)))
        >>> devshim.backward(model(x).mean())
    """
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss is a {type(loss).__name__}. Pass the tensor on which you would call .backward().")
    context = current_context()
    if TOOL_HOOKS.on_reduction:
        op, weight = TOOL_HOOKS.on_reduction("backward", op, weight)
    if op is not None or weight is not None:
        op = check_choice(op or "mean", ("mean", "sum"), "op")
        weight = _check_weight(weight, op)
    note_backward()

    if kwargs and isinstance(kwargs.get("inputs"), Iterator):  # It is read twice.
        kwargs["inputs"] = list(kwargs["inputs"])
    if context.world_size > 1:
        with context.channel.lock:
            BackwardPass(context, loss, op, weight, bool(sync), kwargs).run()
    elif weight is None or (isinstance(weight, float) and weight > 0):
        loss.backward(**kwargs)
    elif loss.requires_grad or isinstance(weight, torch.Tensor):
        with contextlib.ExitStack() as hooks:
            scale_leaves(hooks, (weight != 0) * 1.0, Graph(loss, kwargs.get("inputs")).leaves.values())
            loss.backward(**kwargs)


def _check_weight(weight: Any, op: str) -> Weight:
    if op == "sum" and isinstance(weight, int | float) and weight == 0:  # A rank can be left out of a sum too.
        return 0.0
    return check_weight(weight, op)
