"""Watches one rank's torch calls, modules and steps for the length of a block."""

import contextlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _differences
from .._frames import user_line
from .._world import Session, current
from .indices import PARAMETERS, check_indices
from .places import check_devices, name_module, tensors_in
from .replicas import checksum
from .speed import GRAPHS, Speed

# In evaluation these take a fused path, with other results, unless a mode is watching. They take no indices.
_FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_MOST_SAMPLES = 1_000_000
_NAN_CURE = "Look for a log or root of a negative number, 0/0, a fully masked row, or too high a learning rate."


class Watcher(torch.overrides.TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        self.backend, self.speed, self._thread = session.backend, Speed(session.backend), threading.get_ident()
        self.steps, self.compiles, self._was_marked = 0, 0, False
        self._compiles_before = GRAPHS.of_user(self.backend).compiles
        self.found: dict[str, str] = {}  # one sentence for each topic
        self._running: dict[nn.Module, bool] = {}  # outermost first, and whether `unwatched` began there
        self.unwatched = contextlib.ExitStack()
        self.trained: dict[nn.Module, None] = {}
        self.samples: list[int] = []  # checksums
        self._suspects: list[tuple[list[list[torch.Tensor]], list[nn.Module], str]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name == "__get__" or torch._C._is_tracing():
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            tensors = list(tensors_in((args, kwargs)).values())
            check_devices(name, tensors)
            on_device = not all(tensor.is_cpu for tensor in tensors)
            known = _differences.reached_by(self.backend.name, func) if on_device else None
            if known and (not known.in_gradient or any(tensor.requires_grad for tensor in tensors)):
                self.found.setdefault(known.name, f"{user_line()}: {known.finding}")
            if func is torch.Tensor.backward:
                self._suspect_nan(tensors[:1], [], [])
        if name.strip("_") in PARAMETERS:
            with GRAPHS.uncounted(self.backend):
                check_indices(name, func, args, kwargs)
        if not self.backend.lazy or not (on_device or "device" in kwargs):
            return func(*args, **kwargs)
        if func is torch.Tensor.backward:
            self.speed.note_pass(name)
        return self.speed.run(name, func, args, kwargs, tensors)

    def before_module(self, module: nn.Module, args: Any) -> None:
        # torch_xla's GRU runs a traced graph on tensors that have no values, and reading one crashes.
        is_traced = isinstance(module, torch.fx.GraphModule) and not module._modules
        if threading.get_ident() == self._thread and module not in self._running and not is_traced:
            may_fuse = type(module) in _FUSED and not (module.training or self.backend.lazy)
            self._running[module] = may_fuse and torch._C._is_torch_function_mode_enabled()
            if self._running[module]:
                check_devices("forward", [*args[:1], *module.parameters()])
                self.unwatched.enter_context(torch._C.DisableTorchFunction())

    def after_module(self, module: nn.Module, args: Any, kwargs: Any, result: Any = None) -> None:
        """If the module raised, torch passes None for the last two."""
        if threading.get_ident() != self._thread or module not in self._running:
            return
        modules = list(self._running)
        if self._running.pop(module):
            self.unwatched.close()
        if result is None or torch._C._is_tracing():
            return
        with torch._C.DisableTorchFunction():
            names = getattr(getattr(inspect.unwrap(module.forward), "__code__", None), "co_varnames", ())[1:]
            named = {names[index] if index < len(names) else str(index): arg for index, arg in enumerate(args)} | kwargs
            inputs = {path: tensor for key in named for path, tensor in tensors_in(named[key], key).items()}
            self._suspect_nan(list(tensors_in(result).values()), list(inputs.values()), modules)
            if not self._running:
                self._after_model(module, inputs)

    def _after_model(self, model: nn.Module, inputs: dict[str, torch.Tensor]) -> None:
        if self.backend.lazy and not all(tensor.is_cpu for tensor in inputs.values()):
            for path, tensor in inputs.items():
                self.speed.step[f"the shape of {type(model).__name__}'s {path}"] = [tuple(tensor.shape)]
            if not torch.is_grad_enabled():
                self.speed.note_pass(type(model).__name__)
        if current().size > 1 and torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters()):
            self.trained[model] = None
            data = [tensor for tensor in inputs.values() if tensor.ndim and not tensor.requires_grad]
            if model.training and len(self.samples) < _MOST_SAMPLES:
                with GRAPHS.uncounted(self.backend):
                    self.samples += [checksum(row) for tensor in data for row in tensor.cpu()]

    def _suspect_nan(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], modules: list[nn.Module]) -> None:
        """A lazy device works out the answer along with the step, which saves a graph for each module."""
        sides = [[t for t in side if t.is_floating_point() and not t.is_meta] for side in (outputs, inputs)]
        flags = [[torch.func.debug_unwrap(tensor).isnan().any() for tensor in side] for side in sides]
        self._suspects.append((flags, modules, user_line()))
        if not self.backend.lazy:
            self.settle_nans()

    def settle_nans(self) -> None:
        suspects, self._suspects = self._suspects, []
        with GRAPHS.uncounted(self.backend):
            for (outputs, inputs), modules, line in suspects:
                if "NaN" not in self.found and any(self.backend.download(outputs)):
                    came_in = any(self.backend.download(inputs))
                    where = f"{'input' if came_in else 'output'} of {name_module(modules)}" if modules else "loss"
                    cure = "Look at the data, and at the code that runs just before." if came_in else _NAN_CURE
                    self.found["NaN"] = f"The first NaN is in the {where} at {line}, in step {self.steps + 1}. {cure}"

    def _count_compiles(self) -> None:
        before, self.compiles = self.compiles, GRAPHS.of_user(self.backend).compiles - self._compiles_before
        self.speed.end_step(compiled=self.compiles > before)

    def end_step(self, by_user: bool) -> None:
        self.settle_nans()
        self._count_compiles()
        self.steps += by_user or not self._was_marked  # a loader ends again the step that the user ended
        self._was_marked = by_user

    def findings(self) -> dict[str, str]:
        self._count_compiles()
        return self.found | dict(self.speed.findings(self.steps))
