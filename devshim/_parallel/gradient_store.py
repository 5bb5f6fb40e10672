"""Keeps the `.grad` of replicated parameters right, around one backward pass.

Between passes, `.grad` is the same on every rank, or it is deferred. A deferred gradient is the sum of the ranks'
`.grad`: each holds its own part from `backward(sync=False)`, and rank 0's also holds what was there before. So
`zero_grad` clears it as it clears any other.
"""

from collections.abc import Container, Mapping

import torch

from .._runtime import RankContext
from .registry import Registry
from .sparse import add_gradients


class GradientStore:
    def __init__(self, context: RankContext, registry: Registry) -> None:
        self._is_rank_0 = context.rank == 0
        self._registry = registry
        self._old: dict[int, torch.Tensor | None] = {}  # By index.
        self._set_aside: Container[int] = ()
        self._taken: dict[int, torch.Tensor] = {}  # The parameters whose deferred parts the reducer has.

    def set_aside(self, parameters: Mapping[int, torch.Tensor]) -> None:
        """Clear these `.grad`, so that autograd leaves only the new gradients there."""
        self._set_aside = parameters
        for index, parameter in parameters.items():
            if parameter.grad is not None:
                self._old[index] = parameter.grad
                parameter.grad = None

    def take_new(self, parameters: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        return {index: parameter.grad for index, parameter in parameters.items() if parameter.grad is not None}

    def restore(self, parameters: Mapping[int, torch.Tensor]) -> None:
        for index, parameter in parameters.items():
            parameter.grad = self._old.pop(index, None)

    def accumulate(self, parameter: torch.Tensor, grad: torch.Tensor) -> None:
        parameter.grad = add_gradients(parameter.grad, grad)

    def defer(self, index: int, parameter: torch.Tensor, grad: torch.Tensor) -> None:
        if index not in self._registry.deferred and not self._is_rank_0:
            parameter.grad = None
        self._registry.deferred[index] = parameter
        self.accumulate(parameter, grad)

    def deferred_gradients(self) -> dict[int, torch.Tensor]:
        deferred = self._registry.deferred.items()
        return {index: parameter.grad for index, parameter in deferred if parameter.grad is not None}

    def take_deferred(self, index: int) -> torch.Tensor | None:
        """Return, once, this rank's part of a gradient that is deferred on any rank. `.grad` keeps it for now."""
        parameter = self._registry.find(index)
        if index in self._taken or parameter is None:
            return None
        self._taken[index] = parameter
        grad = self._old.get(index) if index in self._set_aside else parameter.grad
        return grad if index in self._registry.deferred or self._is_rank_0 else None

    def drop_taken(self) -> None:
        """Clear the `.grad` whose deferred parts are now in the reduced gradients."""
        for parameter in self._taken.values():
            parameter.grad = None
