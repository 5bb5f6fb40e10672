"""Weights in a mean over the ranks, for values and for gradients.

A rank with weight 0 adds nothing, even a NaN. Multiplying is not enough for that, since 0 times NaN is NaN.
"""

import contextlib
import functools
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from .._utils.arrays import is_array

Value = TypeVar("Value", float, torch.Tensor)
Factor = float | torch.Tensor  # A tensor stays on its device, since reading it would wait for that.
Weight = Factor | None  # None is for an unweighted reduction.


def check_weight(weight: Any, op: str) -> Weight:
    """Return the user's `weight=` as a `Weight`."""
    if weight is None:
        return None
    if op != "mean":
        raise ValueError(f"weight= makes a weighted mean, but op is {op!r}. Leave out one of them.")
    hint = "Pass one number, such as len(y) or mask.sum()."
    if (isinstance(weight, torch.Tensor) or is_array(weight)) and math.prod(weight.shape) != 1:
        raise TypeError(f"weight has shape {tuple(weight.shape)}. {hint}")
    if not hasattr(weight, "__float__"):
        raise TypeError(f"weight is {weight!r}. {hint}")
    if isinstance(weight, torch.Tensor) and not weight.is_cpu:
        return weight.detach().reshape(())
    number = float(weight.item() if hasattr(weight, "item") else weight)
    if not 0 <= number < math.inf:
        raise ValueError(f"weight is {number}. Pass a finite number that is not negative.")
    return number


def describe_op(op: str, weight: Weight) -> str:
    """Return the op's line in `Call.details`. The ranks must agree on whether there is a weight, not on its value."""
    return f"op={op!r}, {'no' if weight is None else 'with a'} weight"


def apply_weight(value: Value, weight: Factor) -> Value:
    """Return `value * weight`, and 0 if the weight is 0. A tensor is changed in place."""
    if not isinstance(value, torch.Tensor):
        return value * float(weight) if weight else 0
    if isinstance(weight, torch.Tensor):
        weight = weight.to(value.device).to(value.dtype)
        return value.mul_(weight).masked_fill_(weight == 0, 0)
    return value.mul_(weight) if weight else value.zero_()


def divide_by_total(weighted_sum: Any, total_weight: Factor, *, zero_if_no_weight: bool) -> Any:
    """Return `weighted_sum / total_weight`. If the total is 0, the result is 0 or NaN. A tensor is changed in place."""
    if isinstance(total_weight, torch.Tensor):
        if zero_if_no_weight:  # The sum is then 0 too. An `if` would wait for the device.
            total_weight = total_weight.masked_fill(total_weight == 0, 1)
        return weighted_sum.div_(total_weight)
    if total_weight == 0:
        return 0.0 if zero_if_no_weight else math.nan
    return weighted_sum / total_weight


def scaled(grad: torch.Tensor, factor: Factor) -> torch.Tensor:
    """Return a dense or sparse gradient times `factor`, which is 0 even for a NaN if the factor is."""
    if not isinstance(factor, torch.Tensor) and factor in (0, 1):
        return grad if factor else torch.zeros_like(grad)
    if not grad.is_sparse:
        return apply_weight(grad.clone(), factor)
    grad = grad.coalesce()
    values = apply_weight(grad.values().clone(), factor)
    return torch.sparse_coo_tensor(grad.indices(), values, grad.shape, check_invariants=False)


def scale_leaves(hooks: contextlib.ExitStack, factor: Factor, leaves: Iterable[torch.Tensor]) -> None:
    """Until `hooks` is closed, scale each new gradient of these leaves."""

    def scale(grad: torch.Tensor | None) -> torch.Tensor | None:
        return None if grad is None else scaled(grad, factor)

    for leaf in {id(leaf): leaf for leaf in leaves if leaf.requires_grad}.values():
        hooks.enter_context(leaf.register_hook(scale))


def drop_nans_if(hooks: contextlib.ExitStack, condition: bool | torch.Tensor, nodes: Iterable[Any]) -> None:
    """Until `hooks` is closed, turn the NaNs that these nodes give into 0, if `condition` is true."""
    if condition is not False:
        for node in nodes:
            hooks.enter_context(node.register_hook(functools.partial(_without_nans, condition)))


def _without_nans(condition: Any, grads: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    def clean(grad: torch.Tensor) -> torch.Tensor:
        applies = condition.to(grad.device) if isinstance(condition, torch.Tensor) else condition
        return grad.masked_fill(grad.isnan() & applies, 0)

    return tuple(grad if grad is None or grad.is_sparse else clean(grad) for grad in grads)
