"""Notes optimizer steps and backward passes.

They tell a training loop from a look at the data, and a step's end from its middle. A plain `loss.backward()` can't be
seen, so a step marks one gradient of each optimizer with its version, and a later pass replaces or changes that one.

Every optimizer's step is hooked while a loader lives, and from a `backward` to the next step. An optimizer that is
saved or loaded gets a hook of its own.
"""

import dataclasses
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._utils import compat
from .._utils.step_hooks import GlobalStepHook
from .discovery import current_context

_MARK = "_devshim_version_at_step"
_NUM_CALLS_CHECKED = 3


@dataclasses.dataclass
class CurrentStep:
    """It is an object of its own, since `torch.compile` loses what it assigns to a thread-local one."""

    backward_calls: int = 0  # Those of `devshim.backward`.
    has_marks: bool = True  # A compiled step can't mark the gradients that it has used.


class TrainingRecord(threading.local):
    """The optimizer steps that devshim has seen. Replica threads each have their own."""

    def __init__(self) -> None:
        self.steps = 0
        self.step = CurrentStep()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


TRAINING = TrainingRecord()


@dataclasses.dataclass
class _ProcessState:
    """What replica threads share, as they share torch's hook."""

    num_loaders: int = 0  # Those that are alive.
    # A compiled step can store a constant, but would be compiled again for each value of a counter.
    has_run_compiled_call: bool = False


_PROCESS = _ProcessState()
_hooked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Check(Protocol):
    def refuse_if_inexact(self) -> None: ...


class Training:
    """Tells one rank's loaders whether the program has trained."""

    def __init__(self) -> None:
        self._check: weakref.ref[Check] | None = None
        self._last_call_to_check = 0
        self._calls = 0
        self._owners_of_weights = WeakIdKeyDictionary()

    def count(self) -> int:
        """Return the number of optimizer steps, backward passes and reductions of gradients so far."""
        if _PROCESS.has_run_compiled_call:
            _PROCESS.has_run_compiled_call = False
            self._calls += 1
        return self._calls

    def note_call(self) -> None:
        if self._calls == 0:
            self._owners_of_weights.clear()
        self._calls += 1
        if self._calls <= self._last_call_to_check and self._check and (check := self._check()):
            check.refuse_if_inexact()

    def check_next_calls(self, check: Check | None) -> None:
        """Let `check` raise in the next few training calls, in place of any earlier one."""
        self._check = None if check is None else weakref.ref(check)
        self._last_call_to_check = self._calls + _NUM_CALLS_CHECKED

    def has_unused_gradients(self) -> bool:
        return bool(TRAINING.optimizers) and has_backward_run_since_step(list(TRAINING.optimizers))

    def watch_weights(self, owners: Iterable[object]) -> None:
        """A program that updates these modules or tensors by hand, after a plain `loss.backward()`, makes no call."""
        for owner in owners if self._calls == 0 else ():
            # A weak reference to a module's parameter would keep torch from swapping it.
            if isinstance(owner, nn.Module) or (isinstance(owner, torch.Tensor) and owner.requires_grad):
                self._owners_of_weights[owner] = None

    def describe_weights(self) -> object:
        """Return something for `have_weights_changed`, or None in a program that has made a training call."""
        owners = [] if self.count() else list(self._owners_of_weights)
        tensors = (
            each for owner in owners for each in (owner.parameters() if isinstance(owner, nn.Module) else [owner])
        )
        weights = [
            tensor for tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.requires_grad
        ]
        if not weights:
            return None
        last = weights[-1]  # An update of `.data` leaves the version as it is.
        has_values = last.layout is torch.strided and not last.is_meta
        can_read = has_values and (last.is_cpu or not current_context().backend.is_lazy)
        with compat.disable_torch_function():
            return list(map(compat.version_of, weights)), repr(last.detach().sum().item()) if can_read else None

    def have_weights_changed(self, description: object) -> bool:
        return description is not None and self.describe_weights() not in (None, description)


def note_training() -> None:
    """Note an optimizer's step, a backward pass or a reduction of gradients."""
    if torch.compiler.is_compiling():
        _PROCESS.has_run_compiled_call = True
    else:
        current_context().state(Training).note_call()


def note_backward() -> None:
    """Note a call of `devshim.backward`, and watch for the step that follows."""
    note_training()
    if not torch.compiler.is_compiling():
        _HOOK.install()
        TRAINING.step.backward_calls += 1


def watch_optimizers(optimizers: list[Optimizer]) -> None:
    """Take these optimizers' present gradients as used, and notice later ones."""
    _hook_optimizers(optimizers)
    if optimizers:
        TRAINING.optimizers.update(optimizers)
        _mark_all_gradients()


def _hook_optimizers(optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        if optimizer not in _hooked_optimizers:
            _hooked_optimizers.add(optimizer)
            optimizer.register_step_post_hook(_after_saved_optimizers_step)


def has_backward_run_since_step(optimizers: list[Optimizer]) -> bool:
    """Whether these optimizers' gradients may have changed since the last step of any optimizer.

    It is any optimizer's step, since a GAN's loss leaves gradients in the other model that nothing will use.
    """
    if TRAINING.step.backward_calls:
        return True
    known = [each for each in optimizers if each in TRAINING.optimizers]
    sees_all_steps = _PROCESS.num_loaders > 0
    if sees_all_steps and not known and not any(optimizer.state for optimizer in optimizers):
        return True  # They have yet to take their first step.
    # The marks of any other optimizer may be older than its last step, so its gradients are taken as used.
    watched = [each for each in known if sees_all_steps or each in _hooked_optimizers]
    _hook_optimizers(optimizers)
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


def _note_step(optimizer: Optimizer) -> None:
    record = TRAINING
    record.step.backward_calls = 0
    record.step.has_marks = False
    if not torch.compiler.is_compiling():  # Constants are all that it can store without being compiled again.
        record.steps += 1
        record.optimizers.add(optimizer)
        _mark_all_gradients()


def _after_saved_optimizers_step(optimizer: Optimizer, *_: object) -> None:
    if not _HOOK.is_installed:
        _note_step(optimizer)


def _after_any_step(optimizer: Optimizer, *_: object) -> None:
    _note_step(optimizer)
    # Replica threads share the hook, and another may be between its `backward` and its step.
    is_unneeded = not (torch.compiler.is_compiling() or _PROCESS.num_loaders)
    if is_unneeded and current_context().outside_solo.world_size == 1:
        _HOOK.remove(is_in_step=True)
    note_training()


def watch_steps_while_alive(loader: object) -> None:
    """Hook every optimizer's step. On one rank, the hook goes with the last loader."""
    is_alone = current_context().outside_solo.world_size == 1

    def release() -> None:
        _PROCESS.num_loaders -= 1
        if not _PROCESS.num_loaders and not TRAINING.step.backward_calls and is_alone:
            _HOOK.remove(is_in_step=False)

    if not _PROCESS.num_loaders:  # Steps may have gone unseen.
        _mark_all_gradients()
    _PROCESS.num_loaders += 1
    _HOOK.install()
    weakref.finalize(loader, release).atexit = False


_HOOK = GlobalStepHook(register_optimizer_step_post_hook, _after_any_step)
