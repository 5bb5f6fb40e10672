"""Finds out why a lazy device is slow: recompiles, CPU fallbacks, reads in mid-step, and steps that never end."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._backends import Backend
from ..._utils.frames import user_line
from .graph_counter import USER_GRAPHS
from .locations import running_modules
from .recompiles import RecompileFinder

# The functions that bring a tensor's values to Python.
_READS = re.compile("item|tolist|numpy|cpu|to|copy|equal|allclose|bool|int|float|index|repr|format|array|contains")
# These read their masks to see whether they are causal. That is cheap, and not the user's doing.
_MODULES_THAT_READ_MASKS = (nn.TransformerEncoder, nn.TransformerDecoder)
# This many passes in one step mean that a `mark_step()` is missing. Accumulation and generation need fewer.
_MAX_PASSES_IF_NO_STEP_ENDED = 3
_MAX_BACKWARD_PASSES = 10
_MAX_FORWARD_PASSES = 100


class SpeedChecker:
    """Watches the torch calls that one rank makes on a lazy device.

    Attributes:
        fallbacks: The calls that fell back to the CPU, by operator.
        syncs: The reads in mid-step, by the user's line.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.fallbacks: Counter[str] = Counter()
        self.syncs: Counter[str] = Counter()
        self._recompiles = RecompileFinder()
        self._first_fallback_lines: dict[str, str] = {}  # By operator.
        self._lines_that_read_after_backward: set[str] = set()
        self._ids_computed_this_step: set[int] = set()
        # Backward passes are counted under "backward", and forward passes without gradients under the model's name.
        self._passes_this_step: Counter[str] = Counter()
        self._most_passes_in_a_step: Counter[str] = Counter()
        self._executions_seen = USER_GRAPHS.counts(backend).executions

    def run_call(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, tensors: list[torch.Tensor]
    ) -> Any:
        """Make one torch call, record what it cost, and return its result. `tensors` are its tensor arguments."""
        line = user_line()
        fallbacks_before = Counter(self._backend.fallback_counts())
        executions_before = USER_GRAPHS.counts(self._backend).executions
        result = function(*args, **kwargs)
        executions = USER_GRAPHS.counts(self._backend).executions - executions_before
        self._executions_seen += executions
        new_fallbacks = Counter(self._backend.fallback_counts()) - fallbacks_before
        del new_fallbacks["aten::_local_scalar_dense"]  # That is `.item()`, which counts as a read.

        outputs = result if isinstance(result, tuple | list) else [result]
        device_outputs = [output for output in outputs if torch.is_tensor(output) and not output.is_cpu]
        # An execution alone proves nothing, since another replica thread may have caused it.
        is_read = executions > 0 and not device_outputs and self._reads_this_steps_result(name, tensors)
        if new_fallbacks or is_read:
            self._record_slow_call(line, new_fallbacks, is_read)
        if device_outputs:
            self._ids_computed_this_step.update(map(id, device_outputs))
            self._recompiles.record_call(name, line, (args, kwargs), tensors)
        return result

    def _reads_this_steps_result(self, name: str, tensors: list[torch.Tensor]) -> bool:
        is_read_function = _READS.fullmatch(name.strip("_")) is not None
        return is_read_function and any(id(tensor) in self._ids_computed_this_step for tensor in tensors)

    def _record_slow_call(self, line: str, new_fallbacks: Counter[str], is_read: bool) -> None:
        module_stack = running_modules()
        if module_stack and type(module_stack[-1]) in _MODULES_THAT_READ_MASKS:
            return
        self.fallbacks.update(new_fallbacks)
        for operator in new_fallbacks:
            self._first_fallback_lines.setdefault(operator, line)
        if is_read:
            self.syncs[line] += 1
            if "backward" in self._passes_this_step:
                self._lines_that_read_after_backward.add(line)

    def record_model_inputs(self, model: nn.Module, inputs: dict[str, torch.Tensor]) -> None:
        for path, tensor in inputs.items():
            self._recompiles.record_model_input(type(model).__name__, path, tensor)

    def count_pass(self, kind: str) -> None:
        executions = USER_GRAPHS.counts(self._backend).executions
        if executions > self._executions_seen:  # The step was ended without devshim, as by `torch_xla.sync()`.
            self._passes_this_step.clear()
            self._executions_seen = executions
        self._passes_this_step[kind] += 1
        self._most_passes_in_a_step |= self._passes_this_step

    def end_step(self, compiled: bool) -> None:
        self._recompiles.end_step(compiled)
        self._ids_computed_this_step.clear()
        self._passes_this_step.clear()

    def findings(self, steps: int) -> dict[str, str]:
        """Return one sentence for each topic."""
        findings = self._recompiles.findings(steps)
        for operator, line in self._first_fallback_lines.items():
            findings[operator] = (
                f"{operator} at {line} falls back to the CPU (calls: {self.fallbacks[operator]}). "
                "Use operators whose result has a fixed shape, such as torch.where, or move it out of the step."
            )
        for line, count in self.syncs.items():
            is_in_most_steps = 0 < steps <= 2 * count
            if is_in_most_steps or line in self._lines_that_read_after_backward:
                findings[line] = (
                    f"{line} reads a value in mid-step, which runs an extra graph (reads: {count}). "
                    "Keep it as a tensor, and call .item() or print it after devshim.mark_step()."
                )
        for kind, count in self._most_passes_in_a_step.items():
            if count >= _pass_limit(kind, steps):
                findings["endless"] = (
                    f"The graph keeps growing: {count} {kind} passes ran and no step ended. "
                    "Call devshim.mark_step() after each batch, or take batches from devshim.loader()."
                )
        return findings


def _pass_limit(kind: str, steps: int) -> int:
    if steps == 0:
        return _MAX_PASSES_IF_NO_STEP_ENDED
    return _MAX_BACKWARD_PASSES if kind == "backward" else _MAX_FORWARD_PASSES
