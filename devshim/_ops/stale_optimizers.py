"""Finds optimizers whose state was left behind when `to_device` moved their module.

Adagrad has state from the start, and any optimizer has after a step or a load. Nothing leads from a parameter to its
optimizer, so if anything but its module refers to a parameter, each optimizer is looked at when it next steps.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._utils.step_hooks import call_before_steps, stop_calling_before_steps

# Takes a parameter, its state and its parameter group.
MoveState = Callable[[torch.Tensor, dict[str, Any], dict[str, Any]], None]

_lock = threading.RLock()  # Replica threads share the two collections below.
# The `MoveState` of each moved module, with the ids of the parameters that no optimizer has stepped since.
_moved_modules: dict["weakref.ref[nn.Module]", tuple[MoveState, set[int]]] = {}
_checked_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()  # Since the last move.


def update_at_next_step(module: nn.Module, move_state: MoveState) -> None:
    """Have `move_state` called for each of the module's parameters whose optimizer state is on another device."""
    if held := _parameters_held_elsewhere(module):
        with _lock:
            _moved_modules[weakref.ref(module, _forget)] = move_state, held
            _checked_optimizers.clear()
            call_before_steps(_before_step)


def _parameters_held_elsewhere(module: nn.Module) -> set[int]:
    """Return the ids of those that an optimizer may hold. A model that only infers must leave no hook behind."""
    (usual,) = _count_references(nn.PReLU(device="meta")).values()  # This differs between versions of Python.
    return {key for key, count in _count_references(module).items() if count > usual}


def _count_references(module: nn.Module) -> dict[int, int]:
    counts: dict[int, int] = {}
    for _, parameter in list(module.named_parameters(remove_duplicate=False)):
        # Each use of a tied weight adds two: its module's, and this list's.
        counts[id(parameter)] = counts.get(id(parameter), sys.getrefcount(parameter)) - 2
    return counts


def _forget(module: "weakref.ref[nn.Module]", is_in_step: bool = False) -> None:
    with _lock:
        _moved_modules.pop(module, None)
        if not _moved_modules:
            stop_calling_before_steps(_before_step, is_in_step=is_in_step)


def _before_step(optimizer: torch.optim.Optimizer) -> None:
    if optimizer in _checked_optimizers:
        return
    with _lock:
        _checked_optimizers.add(optimizer)
        for module, (move_state, waiting) in list(_moved_modules.items()):
            for group in optimizer.param_groups:
                for parameter in (each for each in group["params"] if id(each) in waiting):
                    if _is_left_behind(state := optimizer.state.get(parameter, {}), parameter):
                        move_state(parameter, state, group)
                    waiting.discard(id(parameter))
            if not waiting:
                _forget(module, is_in_step=True)


def _is_left_behind(state: dict[str, Any], parameter: torch.Tensor) -> bool:
    # A scalar proves nothing, since optimizers keep counters on the CPU on purpose.
    return any(
        isinstance(value, torch.Tensor) and value.device != parameter.device and (value.ndim or not parameter.ndim)
        for key, value in state.items()
        if key != "step"
    )
