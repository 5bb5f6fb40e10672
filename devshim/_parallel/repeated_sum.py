"""Notices when a gradient that `reduce_gradients(op="sum")` has summed is about to be summed again."""

import torch

from .._utils import compat


class RepeatedSumGuard:
    """One rank's guard. It watches one parameter of the last sum, until the next backward pass reaches it."""

    def __init__(self) -> None:
        self._hook: torch.utils.hooks.RemovableHandle | None = None
        self._accumulated_id: int | None = None  # Of a parameter whose summed gradient autograd has added to.

    def take_refusal(self, parameters: list[torch.Tensor]) -> str | None:
        accumulated_id, self._accumulated_id = self._accumulated_id, None
        if all(id(parameter) != accumulated_id for parameter in parameters):
            return None
        return (
            'These gradients hold a part that reduce_gradients(op="sum") has summed before, which would now count once '
            'for each rank. Call it only after the last micro-batch, or use devshim.backward(loss, "sum").'
        )

    def watch(self, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        stamp = (id(parameter.grad), compat.version_of(parameter.grad))

        def before_accumulation(_: object) -> None:
            self._stop()
            grad = parameter.grad
            # Zeroing through `.data` leaves the stamp alone, so the values have the last word.
            if grad is not None and (id(grad), compat.version_of(grad)) == stamp and bool(grad.any()):
                self._accumulated_id = id(parameter)

        self._stop()
        self._hook = parameter.register_hook(torch.utils.hooks.unserializable_hook(before_accumulation))

    def _stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
