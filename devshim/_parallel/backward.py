"""`backward`: checks its arguments, and does all that one rank needs. `backward_pass.py` has the rest."""

from collections.abc import Iterator
from typing import Any

import torch

from .._ops.weights import Weight, check_weight
from .._runtime import RankContext, current_context
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.training_calls import note_backward
from .._utils.arguments import check_choice
from .backward_pass import BackwardPass
from .graph import Graph
from .summed_loss import is_plain_sum
from .zero_weight import keep_only_if


class _Default(str):
    """Tells an `op` that was left out from one that was passed."""

    __slots__ = ()


_MEAN = _Default("mean")


def backward(loss: torch.Tensor, op: str = _MEAN, *, weight: Weight = None, sync: bool = True, **kwargs: Any) -> None:
    """Compute the whole batch's gradient. It takes the place of `loss.backward()`, and all ranks must call it.

    Afterwards, on every rank, each `.grad` has gained what it would have gained on one device with the whole batch.
    That covers every parameter that went through `replicate` or `shard`. You may call it several times before a step,
    and for several models. Clip or unscale the gradients after it.

    Args:
        loss: This rank's loss, over its own samples or over values from `gather`.
        op: How the loss combines its samples: "mean" or "sum". If you leave it out and the loss is plainly a sum,
            one warning says so.
        weight: The denominator of this rank's mean, as a number or a 0-d tensor. For a mean over tokens, pass their
            count. The default is this rank's number of samples in the batch that `loader` or `split` gave last, and
            equal on all ranks if there is none. With 0, this rank adds nothing, even if its loss is NaN.
        sync: Pass False to put off the communication until the next call with True, when you accumulate gradients.
            The result is the same.
        **kwargs: For `loss.backward`, such as `retain_graph=True`.

    Raises:
        MismatchError: The ranks passed different options, or one of them skipped a step.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> x = devshim.to_device(devshim.split(torch.randn(8, 4)))
        >>> devshim.backward(model(x).mean())
    """
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss is a {type(loss).__name__}. Pass the tensor on which you would call .backward().")
    context = current_context()
    if op is not _MEAN or weight is not None:
        op = check_choice(op, ("mean", "sum"), "op")
        weight = _check_weight(weight, op)
    elif context.will_warn("summed loss") and is_plain_sum(loss):
        _warn_about_summed_loss(context)
    note_backward()
    if TOOL_HOOKS.on_reduction:
        TOOL_HOOKS.on_reduction("backward", op, weight)

    if kwargs and isinstance(kwargs.get("inputs"), Iterator):  # It is read twice.
        kwargs["inputs"] = list(kwargs["inputs"])
    if context.world_size > 1:
        with context.channel.lock:
            BackwardPass(context, loss, str(op), weight, bool(sync), kwargs).run()
    elif weight is None or (isinstance(weight, float) and weight > 0):
        loss.backward(**kwargs)
    elif loss.requires_grad or isinstance(weight, torch.Tensor):
        with keep_only_if(weight != 0, Graph(loss, kwargs.get("inputs")).leaves):
            loss.backward(**kwargs)


def _check_weight(weight: Any, op: str) -> Weight:
    if op == "sum" and isinstance(weight, int | float) and weight == 0:  # A rank can be left out of a sum too.
        return 0.0
    return check_weight(weight, op)


def _warn_about_summed_loss(context: RankContext) -> None:
    context.warn_once(
        "summed loss",
        "This loss ends in a sum, but backward() takes it for a mean over samples, so its gradient would shrink with "
        'the number of ranks. Pass op="sum". If it is a mean after all, pass op="mean".',
    )
