"""Sees one rank's torch calls, modules and steps, for the length of a `check()` block."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..._runtime import RankContext, current_context
from ..._runtime.hooks import step_hook
from ..._utils import compat
from ..._utils.frames import user_line
from .. import differences
from . import indices
from .devices import check_devices
from .graph_counter import USER_GRAPHS
from .nans import NanFinder
from .readable import readable_tensors
from .replicas import ReplicaRecorder
from .speed import SpeedChecker

# In evaluation these take a fused path, with other results, unless a mode is active. So the mode is paused inside
# them, which loses nothing, since they take no indices.
_MODULES_WITH_FUSED_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class CheckMode(torch.overrides.TorchFunctionMode):
    def __init__(self, context: RankContext) -> None:
        self._context = context
        self._backend = context.backend
        self._thread_id = threading.get_ident()  # Module hooks are global, so they also run for other replicas.
        self.steps = 0
        self.compiles = 0
        self.nans = NanFinder(context.backend)
        self.speed = SpeedChecker(context.backend)
        self.replicas = ReplicaRecorder(context.backend)
        self._compiles_at_start = USER_GRAPHS.counts(context.backend).compiles
        self._user_ended_last_step = False
        self._known_differences: dict[str, str] = {}  # Findings, by the difference's name.
        # The modules whose forward pass is running, outermost first, and whether each has paused this mode.
        self._running_modules: dict[nn.Module, bool] = {}
        self._pause = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(step_hook(self._context, self._after_step))
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would hide its calls.
            stack.enter_context(register_module_forward_pre_hook(self._before_forward))
            handle = register_module_forward_hook(self._after_forward, with_kwargs=True, always_call=True)
            stack.callback(compat.remove_global_forward_hook, handle)
            stack.enter_context(self)
            stack.push(self._pause)  # Ctrl-C skips the hook that would end a pause.
            yield

    def findings(self) -> dict[str, str]:
        """Return one sentence for each topic."""
        self._count_compiles()
        return self._known_differences | self.nans.findings() | self.speed.findings(self.steps)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]  # An operator's overload is named like "add.Tensor".
        kwargs = kwargs or {}
        if name == "__get__" or torch.jit.is_tracing():
            return func(*args, **kwargs)
        with compat.disable_torch_function():
            tensors = list(readable_tensors((args, kwargs)).values())
            check_devices(name, tensors)
            is_on_device = not all(tensor.is_cpu for tensor in tensors)
            if is_on_device:
                self._note_known_difference(func, tensors)
            if func is torch.Tensor.backward:
                self.nans.add_loss(tensors[:1], self.steps)
        if indices.takes_indices(name):
            with USER_GRAPHS.excluding(self._backend):
                indices.check_indices(name, func, args, kwargs)
        if not self._backend.is_lazy or not (is_on_device or "device" in kwargs):
            return func(*args, **kwargs)
        if func is torch.Tensor.backward:
            self.speed.count_pass("backward")
        return self.speed.run_call(name, func, args, kwargs, tensors)

    def _note_known_difference(self, func: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        difference = differences.reached_by(self._backend.name, func)
        if difference and (not difference.in_gradient or any(tensor.requires_grad for tensor in tensors)):
            self._known_differences.setdefault(difference.name, f"{user_line()}: {difference.finding}")

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        # torch_xla's GRU runs a traced graph on tensors that have no values, and reading one of those crashes.
        is_traced_graph = isinstance(module, torch.fx.GraphModule) and not list(module.children())
        if threading.get_ident() != self._thread_id or module in self._running_modules or is_traced_graph:
            return
        may_fuse = type(module) in _MODULES_WITH_FUSED_PATH and not module.training and not self._backend.is_lazy
        should_pause = may_fuse and compat.is_torch_function_mode_enabled()
        self._running_modules[module] = should_pause
        if should_pause:
            check_devices("forward", [*args[:1], *module.parameters()])
            self._pause.enter_context(compat.disable_torch_function())

    def _after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        """If the module raised, torch passes None for the last two."""
        if threading.get_ident() != self._thread_id or module not in self._running_modules:
            return
        module_stack = list(self._running_modules)
        had_paused = self._running_modules.pop(module)
        if had_paused:
            self._pause.close()
        if output is None or torch.jit.is_tracing():
            return
        with compat.disable_torch_function():
            inputs = _named_inputs(module, args, kwargs)
            outputs = readable_tensors(output)
            self.nans.add_forward(list(outputs.values()), list(inputs.values()), module_stack, self.steps)
            if not self._running_modules:
                self._after_outermost_forward(module, inputs)

    def _after_outermost_forward(self, model: nn.Module, inputs: dict[str, torch.Tensor]) -> None:
        if self._backend.is_lazy and not all(tensor.is_cpu for tensor in inputs.values()):
            self.speed.record_model_inputs(model, inputs)
            if not torch.is_grad_enabled():
                self.speed.count_pass(type(model).__name__)
        is_trainable = any(parameter.requires_grad for parameter in model.parameters())
        if current_context().world_size > 1 and torch.is_grad_enabled() and is_trainable:
            self.replicas.record(model, list(inputs.values()))

    def _after_step(self, by_user: bool) -> None:
        self.nans.evaluate(self.steps)
        self._count_compiles()
        # A loader ends every step, including one that the user has just ended with `mark_step()`.
        if by_user or not self._user_ended_last_step:
            self.steps += 1
        self._user_ended_last_step = by_user

    def _count_compiles(self) -> None:
        compiles = USER_GRAPHS.counts(self._backend).compiles - self._compiles_at_start
        self.speed.end_step(compiled=compiles > self.compiles)
        self.compiles = compiles


def _named_inputs(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return a forward pass's tensors, by paths that start with the names of `forward`'s parameters."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    names = code.co_varnames[1:] if code else ()
    arguments = {names[index] if index < len(names) else str(index): value for index, value in enumerate(args)}
    inputs: dict[str, torch.Tensor] = {}
    for name, value in (arguments | kwargs).items():
        inputs |= readable_tensors(value, name)
    return inputs
