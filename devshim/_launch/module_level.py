"""Warns when a spawned function uses a model that the script put on the CPU before the ranks had their devices.

The run would then look like one on the accelerator, and train on the CPU. A function that moves such a model itself
is correct, and hears nothing.
"""

import contextlib
import dataclasses
import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._runtime import RankContext
from .._utils.log import log_and_ignore

# Code that mentions one of these may put the model on the rank's device.
_MOVING_NAMES = {"replicate", "shard", "to_device", "cuda", "world", "device"}


@dataclasses.dataclass
class _OuterScope:
    """What a function, and the functions of its module that it calls, take from outside."""

    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    attributes: set[str] = dataclasses.field(default_factory=set)  # The attributes that their code reads.


@contextlib.contextmanager
def warn_of_models_left_on_cpu(context: RankContext, fn: Any) -> Iterator[None]:
    """Warn at once if the code leaves no doubt, and otherwise when an optimizer steps such a model on the CPU."""
    scope = _OuterScope()
    if context.device.type != "cpu":
        _collect(getattr(fn, "func", fn), scope, visited=set())
    name_by_parameter = {
        parameter: name
        for name, value in scope.variables.items()
        if isinstance(value, nn.Module | nn.Parameter)
        for parameter in (value.parameters() if isinstance(value, nn.Module) else [value])
        if parameter.is_cpu
    }
    if not name_by_parameter:
        yield
        return

    def check_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameter = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
        if parameter in name_by_parameter and parameter.is_cpu:
            _warn(context, name_by_parameter[parameter])

    has_cpu_device = any(isinstance(value, torch.device) and value.type == "cpu" for value in scope.variables.values())
    may_move = bool(scope.attributes & _MOVING_NAMES) or any(callable(scope.variables.get(n)) for n in _MOVING_NAMES)
    if has_cpu_device and not may_move:
        _warn(context, next(iter(name_by_parameter.values())))
    with register_optimizer_step_pre_hook(check_step):
        yield


def _collect(function: Any, scope: _OuterScope, visited: set[Any]) -> None:
    if not isinstance(function, types.FunctionType) or function in visited:
        return
    visited.add(function)
    instructions = list(_instructions(function.__code__))
    names = [instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"]
    variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
    with log_and_ignore("read a closure, one of whose variables has no value yet", ValueError):
        variables |= inspect.getclosurevars(function).nonlocals
    scope.attributes |= {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    scope.variables |= variables
    for value in variables.values():
        if isinstance(value, types.FunctionType) and value.__module__ == function.__module__:
            _collect(value, scope, visited)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of the code, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _warn(context: RankContext, name: str) -> None:
    context.warn_once(
        "module-level model",
        f"`{name}` was made outside the spawned function and is on the CPU, though this rank's device is "
        f"{context.device}. Make the model and ask for devshim.device() inside the function. Or leave out spawn(), "
        f"and start the whole script with `devshim run --backend {context.backend.name} script.py`.",
    )
