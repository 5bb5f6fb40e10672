"""Notices a `save` between a backward pass and the optimizer's step.

A checkpoint holds no gradients, so a run that resumed from there would have read samples and learned nothing from them.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._backends.sharding import local_part
from .._runtime import Call, RankContext
from .._runtime.loaders import SavedLoader
from .._runtime.training_calls import TRAINING, gradients_of, has_backward_run_since_step
from .._utils import compat
from .._utils.errors import CheckpointError

SUFFIX = ".mid-step"


def is_in_mid_step(context: RankContext, live: list[Any], can_wait: bool) -> bool:
    """Whether any rank has gradients for these objects that no step has used. All ranks must call this."""
    optimizers = [each for each in live if isinstance(each, Optimizer)]
    # The weights alone, as in a file of the best model, are no place to resume from.
    if not optimizers and (can_wait or any(isinstance(each, SavedLoader) for each in live)):
        optimizers = _optimizers_of([each for each in live if isinstance(each, nn.Module)])
    sizes = _largest_gradients(context, optimizers) if optimizers and has_backward_run_since_step(optimizers) else []
    total = context.channel.all_reduce(Call("save(), looking for unused gradients"), sum(sizes), sum)
    # Gradients that aren't finite are those of a step that was skipped, as by a GradScaler.
    return total != 0 and (can_wait or math.isfinite(total))


def _optimizers_of(modules: list[nn.Module]) -> list[Optimizer]:
    ids = {id(parameter) for module in modules for parameter in module.parameters()}
    return [
        optimizer
        for optimizer in TRAINING.optimizers
        if any(id(parameter) in ids for group in optimizer.param_groups for parameter in group["params"])
    ]


def _largest_gradients(context: RankContext, optimizers: list[Optimizer]) -> list[float]:
    """Return each gradient's largest magnitude, since `zero_grad` may have left zeros."""
    grads = [local_part(grad.detach()) for optimizer in optimizers for grad in gradients_of(optimizer)]
    values = [compat.sparse_values(grad) if grad.is_sparse else grad for grad in grads]
    largest: list[torch.Tensor] = [each.abs().max() for each in values if each.numel()]
    return [float(each) for each in context.backend.download(largest)]


class WaitingWrites:
    """Notices a write that waits for a step's end, in a loop that never calls `save` there."""

    def __init__(self) -> None:
        # For each write, and each number of backward passes into a step at which it waited: the steps taken by then.
        self._steps_by_place: dict[Hashable, dict[int, int]] = {}
        self._steps_at_last_write: dict[Hashable, int] = {}

    def is_hopeless(self, context: RankContext, key: Hashable) -> bool:
        """Note a call in mid-step. Return whether the calls have come round to the same place in a later step."""
        steps_then = TRAINING.steps
        if self._steps_at_last_write.get(key) != TRAINING.steps:
            steps_then = self._steps_by_place.setdefault(key, {}).setdefault(TRAINING.step.backward_calls, steps_then)
        return context.channel.all_reduce(Call("save(), waiting for a step"), steps_then != TRAINING.steps, any)

    def note_write(self, key: Hashable) -> None:
        self._steps_by_place.pop(key, None)
        self._steps_at_last_write[key] = TRAINING.steps


def refusal(path: str) -> CheckpointError:
    return CheckpointError(
        f"save() was called between a backward pass and the optimizer's step, so a run that resumed from {path} would "
        f"lose those gradients. That file is as it was, and the state, without them, is in {path}{SUFFIX}. Call save() "
        "after optimizer.step(). If no step is meant to use the gradients, call optimizer.zero_grad() first."
    )
