"""Finds optimizers whose state was left behind when `to_device` moved their module.

Adagrad has state from the start, and any optimizer has after a step or a load. Nothing leads from a parameter to its
optimizer, so each optimizer is looked at when it next steps, through torch's global step hook.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

# Takes a parameter, its state and its parameter group.
MoveState = Callable[[torch.Tensor, dict[str, Any], dict[str, Any]], None]

_lock = threading.Lock()  # Replica threads share the two collections below.
_moved_modules = WeakIdKeyDictionary()  # From a module to its `MoveState`.
_checked_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()  # Since the last move.


def update_at_next_step(module: nn.Module, move_state: MoveState) -> None:
    """Have `move_state` called for each of the module's parameters whose optimizer state is on another device."""
    with _lock:
        _install_hook()
        _moved_modules[module] = move_state
        _checked_optimizers.clear()


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or optimizer in _checked_optimizers:
        return
    with _lock:
        _checked_optimizers.add(optimizer)
        moves = list(_moved_modules.items())
    move_by_id = {id(parameter): move_state for module, move_state in moves for parameter in module.parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if id(parameter) in move_by_id and _is_left_behind(state, parameter):
                move_by_id[id(parameter)](parameter, state, group)


def _is_left_behind(state: dict[str, Any], parameter: torch.Tensor) -> bool:
    # A scalar proves nothing, since optimizers keep counters on the CPU on purpose.
    return any(
        isinstance(value, torch.Tensor) and value.device != parameter.device and (value.ndim or not parameter.ndim)
        for key, value in state.items()
        if key != "step"
    )
