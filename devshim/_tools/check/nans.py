"""Finds the first NaN in a forward pass."""

from typing import NamedTuple

import torch
from torch import nn

from ..._backends import Backend
from ..._utils.frames import user_line
from .graph_counter import USER_GRAPHS
from .locations import describe_module

_HINT_FOR_INPUT = "Look at the data, and at the code that runs just before."
_HINT_FOR_OUTPUT = "Look for a log or root of a negative number, 0/0, a fully masked row, or too high a learning rate."


class _Probe(NamedTuple):
    """One forward pass or one loss. Each flag is a 0-d tensor that says whether one tensor has a NaN."""

    output_flags: list[torch.Tensor]
    input_flags: list[torch.Tensor]
    module_stack: list[nn.Module]  # It is empty for a loss.
    line: str


class NanFinder:
    """On a lazy device, the flags are computed with the step and read after it, which saves a graph for each module."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._probes: list[_Probe] = []
        self._finding: str | None = None

    def add_forward(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], module_stack: list[nn.Module], steps_done: int
    ) -> None:
        self._probes.append(_Probe(_nan_flags(outputs), _nan_flags(inputs), module_stack, user_line()))
        if not self._backend.is_lazy:
            self.evaluate(steps_done)

    def add_loss(self, losses: list[torch.Tensor], steps_done: int) -> None:
        self.add_forward(losses, [], [], steps_done)

    def evaluate(self, steps_done: int) -> None:
        """Read the flags that were added since the last call."""
        probes = self._probes
        self._probes = []
        with USER_GRAPHS.excluding(self._backend):
            for probe in probes:
                if self._finding is None and any(self._backend.download(probe.output_flags)):
                    self._finding = self._describe(probe, steps_done + 1)

    def findings(self) -> dict[str, str]:
        return {} if self._finding is None else {"NaN": self._finding}

    def _describe(self, probe: _Probe, step: int) -> str:
        hint = _HINT_FOR_OUTPUT
        if not probe.module_stack:
            location = "loss"
        elif any(self._backend.download(probe.input_flags)):
            location = f"input of {describe_module(probe.module_stack)}"
            hint = _HINT_FOR_INPUT
        else:
            location = f"output of {describe_module(probe.module_stack)}"
        return f"The first NaN is in the {location} at {probe.line}, in step {step}. {hint}"


def _nan_flags(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    # Inside `vmap` and `grad`, a tensor must be unwrapped before it can be read.
    return [
        torch.func.debug_unwrap(tensor).isnan().any()
        for tensor in tensors
        if tensor.is_floating_point() and not tensor.is_meta
    ]
