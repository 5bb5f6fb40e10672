"""Recognises a loss whose last operation is a sum over its samples."""

from typing import Any

import torch

from .._ops.all_gather import collective_name
from .._utils import compat

_SUM_REDUCTION = 2  # torch's number for reduction="sum".
_SUM_NODES = ("SumBackward0", "SumBackward1")
# A sum of what these give adds up the terms of a loss, and not its samples.
_NODES_THAT_GIVE_TERMS = ("StackBackward0", "MeanBackward0", "MeanBackward1")


def is_plain_sum(loss: torch.Tensor) -> bool:
    node: Any = loss.grad_fn
    if type(node).__name__ not in _SUM_NODES:
        return bool(compat.saved_argument(node, "reduction") == _SUM_REDUCTION) and not _follows_gather(node)
    if loss.ndim > 0 or not compat.saved_argument(node, "self_sym_sizes"):
        return False
    return type(node.next_functions[0][0]).__name__ not in _NODES_THAT_GIVE_TERMS and not _follows_gather(node)


def _follows_gather(root: Any) -> bool:
    """Whether the sum covers gathered values. It is then the whole batch's on every rank, and a mean keeps it."""
    seen = {root}
    stack = [root]
    while stack:
        for child, _ in stack.pop().next_functions:
            if child is not None and child not in seen:
                if collective_name(child) == "gather()":
                    return True
                seen.add(child)
                stack.append(child)
    return False
