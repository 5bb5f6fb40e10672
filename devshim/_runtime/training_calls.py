"""Notes optimizer steps and backward passes.

They tell a training loop from a look at the data, and a step's end from its middle. A plain `loss.backward()` can't be
seen, so a step marks one gradient of each optimizer with its version, and a later pass replaces or changes that one.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._utils import compat

_MARK = "_devshim_version_at_step"


@dataclasses.dataclass
class CurrentStep:
    """It is an object of its own, since `torch.compile` loses what it assigns to a thread-local one."""

    backward_calls: int = 0  # Those of `devshim.backward`.
    has_marks: bool = True  # A compiled step can't mark the gradients that it has used.


class TrainingRecord(threading.local):  # Replica threads each have their own.
    def __init__(self) -> None:
        self.calls = 0  # Steps, backward passes and reductions of gradients.
        self.steps = 0
        self.step = CurrentStep()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


TRAINING = TrainingRecord()


def count_training_calls() -> int:
    """Return a number that grows whenever this thread trains."""
    _install_hook()
    return TRAINING.calls


def note_reduction() -> None:
    if not torch.compiler.is_compiling():  # A compiled step would be compiled again for each value of the counter.
        TRAINING.calls += 1


def note_backward() -> None:
    if not torch.compiler.is_compiling():
        _install_hook()
        TRAINING.calls += 1
        TRAINING.step.backward_calls += 1


def watch_optimizers(optimizers: list[Optimizer]) -> None:
    """Take these optimizers' present gradients as used, and notice later ones."""
    _install_hook()
    if optimizers:
        TRAINING.optimizers.update(optimizers)
        _mark_all_gradients()


def has_backward_run_since_step(optimizers: list[Optimizer]) -> bool:
    """Whether these optimizers' gradients may have changed since the last step of any optimizer.

    It is any optimizer's step, since a GAN's loss leaves gradients in the other model that nothing will use.
    """
    if TRAINING.step.backward_calls:
        return True
    watched = [optimizer for optimizer in optimizers if optimizer in TRAINING.optimizers]
    if not watched and _install_hook.cache_info().currsize and not any(optimizer.state for optimizer in optimizers):
        return True  # They have yet to take their first step.
    watch_optimizers([optimizer for optimizer in optimizers if optimizer not in watched])
    first_gradients = (next(gradients_of(optimizer), None) for optimizer in watched)
    return TRAINING.step.has_marks and any(
        grad is not None and getattr(grad, _MARK, None) != compat.version_of(grad) for grad in first_gradients
    )


def gradients_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from (parameter.grad for parameter in group["params"] if parameter.grad is not None)


def _mark_all_gradients() -> None:
    TRAINING.step.has_marks = True
    for optimizer in TRAINING.optimizers:
        if (grad := next(gradients_of(optimizer), None)) is not None:
            setattr(grad, _MARK, compat.version_of(grad))


def _after_step(optimizer: Optimizer, *_: object) -> None:
    record = TRAINING
    record.step.backward_calls = 0
    record.step.has_marks = False
    if not torch.compiler.is_compiling():  # Constants are all that it can store without being compiled again.
        record.calls += 1
        record.steps += 1
        record.optimizers.add(optimizer)
        _mark_all_gradients()


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)
