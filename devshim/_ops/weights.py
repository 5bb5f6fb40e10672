"""The weighted mean: `divide_by_total(sum of apply_weight(value, weight), sum of weights)`.

Every weighted mean in devshim uses these two functions, which hold its two special cases: a rank with weight 0 adds
nothing, even a NaN, and the caller chooses the result if all weights are 0.
"""

import math
from typing import Any

import torch

from .._utils.arrays import is_array

# A number, a 0-d tensor on a device, or None for an unweighted reduction. Reading the tensor would wait for the device.
Weight = float | torch.Tensor | None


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


def apply_weight(value: Any, weight: float | torch.Tensor) -> Any:
    """Return `value * weight`, and 0 if the weight is 0. A tensor is changed in place."""
    if not isinstance(value, torch.Tensor):
        return value * weight if weight else 0
    if isinstance(weight, torch.Tensor):
        weight = weight.to(value.device).to(value.dtype)
        return value.mul_(weight).masked_fill_(weight == 0, 0)
    return value.mul_(weight) if weight else value.zero_()


def divide_by_total(weighted_sum: Any, total_weight: float | torch.Tensor, *, zero_if_no_weight: bool) -> Any:
    """Return `weighted_sum / total_weight`. If the total is 0, the result is 0 or NaN. A tensor is changed in place."""
    if isinstance(total_weight, torch.Tensor):
        if zero_if_no_weight:  # The sum is then 0 too. An `if` would wait for the device.
            total_weight = total_weight.masked_fill(total_weight == 0, 1)
        return weighted_sum.div_(total_weight)
    if total_weight == 0:
        return 0.0 if zero_if_no_weight else math.nan
    return weighted_sum / total_weight
