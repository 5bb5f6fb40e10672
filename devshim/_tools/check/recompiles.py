"""Finds out why a lazy device keeps compiling: which shape or Python number changes from step to step."""

import enum
import re
from typing import Any, NamedTuple

import torch

from ..._utils import pytree

# In these functions, XLA passes a Python number to the graph as data. In the others it is a constant of the graph.
_NUMBERS_ARE_DATA = re.compile("[ri]?(add|sub|mul|div|truediv|lerp|clamp|(masked_)?fill|full|where|[gl][te]$|eq$|ne$)")
# A healthy loop has up to four shapes: full and short batches, in training and in evaluation.
_MAX_HEALTHY_VALUES = 4
_HINT_FOR_SHAPE = "Pad to a few sizes with devshim.loader(data, pad=...), and mask values instead of dropping them."
_HINT_FOR_NUMBER = "Such a number is baked into the graph. Keep it fixed, or pass it as a tensor on the device."


class _Kind(enum.Enum):
    MODEL_INPUT_SHAPE = enum.auto()
    ARGUMENT_SHAPE = enum.auto()
    NUMBER = enum.auto()


class _Site(NamedTuple):
    """A place in the step whose value becomes part of the graph."""

    kind: _Kind
    description: str


class RecompileFinder:
    def __init__(self) -> None:
        self._values_this_step: dict[_Site, list[Any]] = {}
        # Each site's distinct values, over the steps that compiled. The inner dict is an ordered set.
        self._values_when_compiling: dict[_Site, dict[str, None]] = {}
        self._steps_that_compiled = 0

    def record_model_input(self, model_name: str, path: str, tensor: torch.Tensor) -> None:
        site = _Site(_Kind.MODEL_INPUT_SHAPE, f"the shape of {model_name}'s {path}")
        self._values_this_step[site] = [tuple(tensor.shape)]

    def record_call(self, name: str, line: str, arguments: Any, tensors: list[torch.Tensor]) -> None:
        shape_site = _Site(_Kind.ARGUMENT_SHAPE, f"the shape passed to {name}() at {line}")
        self._values_this_step.setdefault(shape_site, [tuple(tensor.shape) for tensor in tensors[:3]])
        if not _NUMBERS_ARE_DATA.match(name.strip("_")):
            constant_types = (int, slice, torch.Size, float) if "pow" in name else (int, slice, torch.Size)
            constants = [leaf for leaf in pytree.leaves(arguments) if isinstance(leaf, constant_types)]
            self._values_this_step.setdefault(_Site(_Kind.NUMBER, f"a Python number in {name}() at {line}"), constants)

    def end_step(self, compiled: bool) -> None:
        if compiled:
            self._steps_that_compiled += 1
            for site, values in self._values_this_step.items():
                text = str(values[0] if len(values) == 1 else values)
                self._values_when_compiling.setdefault(site, {})[text] = None
        self._values_this_step = {}

    def findings(self, steps: int) -> dict[str, str]:
        summary = f"{min(self._steps_that_compiled, steps)} of {steps} steps recompiled the graph"
        max_values = max(_MAX_HEALTHY_VALUES, min(steps / 2, 20))
        changing = [site for site, values in self._values_when_compiling.items() if len(values) > max_values]
        if changing:
            # A model's input is the likeliest origin of all other changes.
            site = next((site for site in changing if site.kind is _Kind.MODEL_INPUT_SHAPE), changing[0])
            examples = " -> ".join(list(self._values_when_compiling[site])[:3])
            hint = _HINT_FOR_NUMBER if site.kind is _Kind.NUMBER else _HINT_FOR_SHAPE
            finding = f"{summary}, because {site.description} keeps changing: {examples}, and so on. {hint}"
        elif self._steps_that_compiled > max(2 * _MAX_HEALTHY_VALUES, steps * 0.75):
            finding = f"{summary}. Look for a Python number or a branch that keeps changing. {_HINT_FOR_NUMBER}"
        else:
            return {}
        return {"recompiles": finding}
