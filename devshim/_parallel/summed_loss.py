"""Recognises a loss whose last operation is a sum over its samples."""

import dataclasses
from typing import Any

import torch

from .._ops.all_gather import collective_name
from .._runtime import RankContext
from .._utils import compat
from .._utils.frames import user_line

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


@dataclasses.dataclass
class GatheredSums:
    """A sum over gathered values counts once if it is equal on all ranks. This notices when that was chance."""

    was_one_sum: dict[str, bool] = dataclasses.field(default_factory=dict)  # By the line that called `backward`.

    def note(self, context: RankContext, is_one_sum: bool) -> None:
        if self.was_one_sum.setdefault(user_line(), is_one_sum) != is_one_sum:
            context.warn_once(
                "gathered sum",
                "This sum over gathered values was equal on all ranks in one step and not in another, so it counted "
                'once in one, and once for each rank in the other. If it covers the whole batch, pass op="mean". If it '
                "covers this rank's rows, call devshim.backward(loss * devshim.world_size(), weight=1).",
            )
