"""Watches optimizers on several ranks, through torch's global step hook.

It notes each one for the drift check, and objects to a step on gradients that are still one rank's own.
"""

import collections
import dataclasses
import functools
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._runtime import RankContext, current_context
from .._utils.errors import DevshimError
from .._utils.tensors import is_sharded
from .agreement import LearningRates
from .registry import Registry
from .torch_wrappers import ddp_parameter_ids


@dataclasses.dataclass
class Optimizers:
    """The optimizers that have stepped on one rank, outside `solo()`."""

    # Each key starts with the class's name, and is the same for the same optimizer on another rank.
    keys: "weakref.WeakKeyDictionary[torch.optim.Optimizer, str]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    reduced_ids: set[int] = dataclasses.field(default_factory=set)  # Of the parameters that were ever reduced.
    _counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, optimizer: torch.optim.Optimizer) -> None:
        # Counting by kind keeps the keys in step even if one rank has an optimizer that the others lack.
        kind = f"{type(optimizer).__name__} {sum(parameter.numel() for parameter in parameters_of(optimizer))}"
        self._counts[kind] += 1
        self.keys[optimizer] = f"{kind} {self._counts[kind]}"

    def learning_rates(self, *, read_devices: bool) -> LearningRates:
        rates_by_key = {}
        for optimizer, key in self.keys.items():
            rates = [group.get("lr") or 0.0 for group in optimizer.param_groups]
            if read_devices or all(getattr(rate, "is_cpu", True) for rate in rates):
                rates_by_key[key] = tuple(map(float, rates))
        return rates_by_key


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    context = current_context()
    if context.world_size == 1:
        return
    registry = context.state(Registry)
    if registry.deferred:
        _refuse_deferred_gradients(registry, optimizer)
    optimizers = context.state(Optimizers)
    if optimizer not in optimizers.keys:
        stepped = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        if stepped:
            optimizers.add(optimizer)
            _warn_if_never_reduced(context, optimizer, stepped)


def _refuse_deferred_gradients(registry: Registry, optimizer: torch.optim.Optimizer) -> None:
    stepped = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
    for index in registry.indices_of(stepped):
        if index in registry.deferred:
            raise DevshimError(
                f"{type(optimizer).__name__} is about to step {registry.name_of(index)} with a gradient that "
                "backward(sync=False) has put off reducing. Leave out sync=False in the last backward() before a step."
            )


def _warn_if_never_reduced(context: RankContext, optimizer: torch.optim.Optimizer, stepped: list[torch.Tensor]) -> None:
    reduced_ids = context.state(Optimizers).reduced_ids | ddp_parameter_ids()
    unreduced = [parameter for parameter in stepped if id(parameter) not in reduced_ids and not is_sharded(parameter)]
    if any(index is not None for index in context.state(Registry).indices_of(unreduced)):
        context.warn_once(
            "unreduced",
            f"{type(optimizer).__name__} is stepping a replicated model with gradients that were never reduced, so "
            "the replicas will drift apart. Call devshim.backward(loss) in place of loss.backward(), or "
            "devshim.reduce_gradients(model) after it.",
        )
