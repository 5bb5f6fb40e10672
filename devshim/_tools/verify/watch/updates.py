"""Records each update of the weights with all that led to it, and keeps a run's weights equal to the reference's."""

import functools
import numbers
import random
import shutil
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...._backends.sharding import is_spread, spread_like
from ...._runtime.hooks import TOOL_HOOKS
from ...._utils import compat, pytree
from ...._utils.arrays import get_numpy
from ...._utils.frames import user_line
from ...._utils.rng import derive_seed
from ..events import Batch, Clipping, Fact, Reduction, Update
from ..plan import Role
from ..summaries import Summary, sketch
from .checkpoints import CheckpointWatcher
from .files import FileWatcher
from .journal import Enough, Journal, call_before
from .schedulers import SchedulerWatcher

# About ten times float32's rounding error.
_CONTROL_NOISE = 1e-6
_MAX_STORED_BYTES = 8 << 30
_MAX_BACKWARD_PASSES_IN_A_STEP = 300
_MAX_INPUTS = 16
_OUTPUT_WIDTH = 256


class UpdateWatcher:
    def __init__(self, journal: Journal, checkpoints: CheckpointWatcher, files: FileWatcher) -> None:
        self._journal = journal
        self._plan = journal.plan
        self._files = files
        self._schedulers = SchedulerWatcher(journal)
        self._checkpoints = checkpoints
        self._thread_id = threading.get_ident()
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._module_depth = 0
        self._state_before_script: torch.Tensor | None = None
        self._running_optimizer: Optimizer | None = None  # One optimizer's step may call another's.
        # An optimizer is known by its first parameter, since a program may make a new one for each epoch.
        self._first_parameters: list[torch.Tensor] = []
        self._optimizers_in_step: set[int] = set()
        self._optimizers_with_forecast: set[int] = set()
        self._idle_optimizers: dict[int, str] = {}  # Where each was made, by its id.
        self._is_out_of_space = False
        self._stored_bytes = 0
        self._noise_generator = torch.Generator().manual_seed(0)
        self.parameters_awaiting_update: dict[int, torch.Tensor] = {}  # For updates by hand.
        self._forget_last_update()

    def _forget_last_update(self) -> None:
        self._batches: list[Batch] = []
        self._inputs: list[Summary] = []
        self._outputs: list[Summary] = []
        self._clipping: Clipping | None = None
        self._reductions: list[Reduction] = []
        self._num_backward_passes = 0

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward, with_kwargs=True, always_call=True)
        TOOL_HOOKS.on_reduction = self._note_reduction
        call_before(Optimizer, "__init__", lambda new, *_, **__: self._idle_optimizers.update({id(new): user_line()}))
        self._schedulers.install()

    @property
    def idle_optimizers(self) -> list[str]:
        return list(self._idle_optimizers.values())

    @property
    def wants_plain_inputs(self) -> bool:
        """Whether the program seems to compute without modules, so that its data must be found in torch's calls."""
        return not self._models and not self._module_depth and len(self._inputs) < _MAX_INPUTS

    def note_batch(self, batch: Batch) -> None:
        self._note_progress()
        self._journal.write(batch)
        if torch.is_grad_enabled():
            self._batches.append(batch)

    def note_inputs(self, inputs: Any) -> None:
        if len(self._inputs) < _MAX_INPUTS and not self._journal.is_in_backward:
            self._inputs += self._journal.summarize(inputs)

    def note_backward(self, roots: Any) -> None:
        self._note_progress()
        self._journal.observe(Fact.BACKWARD)
        self._journal.has_begun_training = True
        self._num_backward_passes += 1
        if self._num_backward_passes > _MAX_BACKWARD_PASSES_IN_A_STEP and self._running_optimizer is None:
            raise Enough
        if self._plan.updates_by_hand:
            self.parameters_awaiting_update |= {id(leaf): leaf for leaf in _find_leaves(pytree.leaves(roots))}

    def note_clipped_gradient(self, gradient: torch.Tensor) -> None:
        if type(gradient) is torch.Tensor and gradient.is_cpu:
            self._clipping = self._clipping or Clipping(user_line(), [])
            self._clipping.gradient_norms.append(float(gradient.norm()))

    def note_update_by_hand(self) -> None:
        # The order in which a backward pass finds them depends on the backend.
        found = list(self.parameters_awaiting_update.values())
        parameters = [parameter for _, parameter in sorted(zip(self._name(found), found), key=lambda pair: pair[0])]
        self.parameters_awaiting_update = {}
        self._begin_update(parameters)
        self._record_update(parameters, None)
        if self._plan.role is Role.CONTROL:
            for parameter in parameters:
                parameter.data.copy_(self._disturb(parameter.data))
        self._journal.num_updates += 1

    def _note_reduction(self, name: str, op: str | None, weight: Any) -> tuple[str | None, Any]:
        line, trial = user_line(), self._plan.trial
        self._reductions.append(Reduction(name, line, op, weight is not None))
        return (trial.op, None) if trial and line in trial.lines else (op, weight)

    def _note_progress(self) -> None:
        self._journal.note_progress()
        if self._checkpoints.copy_if_due():
            self._optimizers_with_forecast.clear()

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() == self._thread_id:
            self._module_depth += 1
            if isinstance(module, torch.jit.ScriptModule):
                self._state_before_script = torch.get_rng_state()

    def _after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if threading.get_ident() != self._thread_id or not self._module_depth:
            return
        self._module_depth -= 1
        state_before, self._state_before_script = self._state_before_script, None
        if state_before is not None and not torch.equal(state_before, torch.get_rng_state()):
            self._journal.observe(Fact.SCRIPTED_DRAWS)
        if self._module_depth == 0 and self._journal.is_recording and next(module.parameters(), None) is not None:
            self._models[id(module)] = module
            is_training = torch.is_grad_enabled() and (module.training or not self._journal.has_begun_training)
            if is_training and output is not None and not torch.jit.is_tracing():
                self.note_inputs((args, kwargs))
                self._note_outputs(output)

    def _note_outputs(self, output: Any) -> None:
        """They only serve to explain a difference, so a corner of each will do, and only on the CPU."""
        if self._plan.backend == "cpu" and len(self._outputs) < _MAX_INPUTS and not self._journal.is_in_backward:
            with compat.disable_torch_function():
                tensors = [leaf for leaf in pytree.leaves(output) if type(leaf) is torch.Tensor and not leaf.is_nested]
                dense = [tensor.detach() for tensor in tensors if tensor.layout is torch.strided]
                self._outputs += self._journal.summarize([t[..., :_OUTPUT_WIDTH] if t.ndim > 1 else t for t in dense])

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._idle_optimizers.pop(id(optimizer), None)
        if self._running_optimizer is not None or not (parameters := _parameters_of(optimizer)):
            return None
        self._begin_update(parameters)
        self._running_optimizer = optimizer
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._record_update(parameters, optimizer)
            return None
        watched_closure = _call_after_first(closure, functools.partial(self._record_update, parameters, optimizer))
        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": watched_closure}

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is not self._running_optimizer:
            return
        # A subclass's step runs the hooks again when it calls its base class's, and that is the one that ends first.
        self._running_optimizer = None
        with compat.disable_torch_function(), torch.no_grad():
            parameters, num_updates = _parameters_of(optimizer), self._journal.num_updates
            if self._plan.role is Role.REFERENCE:
                self._store_weights(parameters)
            elif not self._journal.is_natural:
                # Adam turns a gradient's rounding error into a whole step if the gradient is near zero.
                self._set_weights(parameters, self._reference_weights(f"weights-{num_updates}.pt"))
            elif self._plan.setback_after is not None and num_updates >= self._plan.setback_after:
                self._set_weights(parameters, self._worse_weights(parameters))
        self._journal.num_updates += 1

    def _number_of(self, parameters: Sequence[torch.Tensor]) -> int:
        if not any(first is parameters[0] for first in self._first_parameters):
            self._first_parameters.append(parameters[0])
        return next(number for number, first in enumerate(self._first_parameters) if first is parameters[0])

    def _begin_update(self, parameters: Sequence[torch.Tensor]) -> None:
        """Count the step, and end the program if that is one too many."""
        self._note_progress()
        self._files.note_writes()
        journal = self._journal
        journal.has_begun_training = True
        restarted_from_nothing = self._plan.restart_from is not None and not self._checkpoints.has_loaded
        if journal.num_updates == self._plan.max_updates or restarted_from_nothing:
            raise Enough
        number = self._number_of(parameters)
        if journal.step == 0 or number in self._optimizers_in_step:
            if self._plan.role is Role.REFERENCE and (journal.step == self._plan.steps or self._is_out_of_space):
                raise Enough
            journal.step += 1
            self._optimizers_in_step.clear()
        self._optimizers_in_step.add(number)

    def _record_update(self, parameters: list[torch.Tensor], optimizer: Optimizer | None) -> None:
        journal = self._journal
        number = self._number_of(parameters)
        with compat.disable_torch_function():
            settings, state = _settings_of(optimizer) if optimizer else {}, []
            if optimizer is not None and journal.is_natural:
                state = self._sketch(_state_of(optimizer))
                if number not in self._optimizers_with_forecast and journal.context.rank == 0:
                    self._optimizers_with_forecast.add(number)
                    settings |= self._schedulers.describe(optimizer)
            update = Update(
                step=journal.step,
                line=user_line(),
                parameter_names=self._name(parameters),
                optimizer=number,
                resolution=max(torch.finfo(p.dtype).eps for p in parameters if p.is_floating_point() or p.is_complex()),
                settings=settings,
                weights=self._sketch(parameters),
                gradients=self._sketch([parameter.grad for parameter in parameters]),
                optimizer_state=state,
                generators=_hash_generators() if journal.is_natural else 0,
                batches=self._batches,
                inputs=self._inputs,
                outputs=self._outputs,
                clipping=self._clipping,
                reductions=self._reductions,
            )
        journal.write(update)
        self._forget_last_update()

    def _sketch(self, tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        copies = iter(self._journal.download([tensor for tensor in tensors if tensor is not None]))
        return [sketch(None if tensor is None else next(copies)) for tensor in tensors]

    def _name(self, parameters: Sequence[torch.Tensor]) -> list[str]:
        names: dict[int, str] = {}
        for model in self._models.values():
            root = getattr(model, compat.COMPILED_MODULE_ATTRIBUTE, model)
            for name, parameter in root.named_parameters():
                names.setdefault(id(parameter), f"{type(root).__name__}.{name}")
        return [names.get(id(p), f"the parameter of shape {tuple(p.shape)}") for p in parameters]

    def _store_weights(self, parameters: list[torch.Tensor]) -> None:
        path = self._plan.folder / f"weights-{self._journal.num_updates}.pt"
        weights = self._journal.download(parameters)
        torch.save([None if not p.requires_grad else w for p, w in zip(parameters, weights)], path)
        first, last = (self._plan.folder / name for name in _names_of_first_and_last(parameters))
        if not first.exists():
            first.symlink_to(path)
        last.unlink(missing_ok=True)
        last.symlink_to(path)
        size = path.stat().st_size
        self._stored_bytes += size
        self._is_out_of_space = self._stored_bytes > _MAX_STORED_BYTES or shutil.disk_usage(path).free < 20 * size

    def _reference_weights(self, file_name: str) -> list[torch.Tensor | None]:
        path = self._plan.reference_folder / file_name
        return list(torch.load(path, weights_only=True)) if path.exists() else []

    def _worse_weights(self, parameters: list[torch.Tensor]) -> list[torch.Tensor | None]:
        """Undo the reference's training twice over. Once isn't enough if the checkpoint is no better than the start."""
        pairs = zip(*map(self._reference_weights, _names_of_first_and_last(parameters)))
        return [first if first is None or last is None else 2 * first - last for first, last in pairs]

    def _set_weights(self, parameters: list[torch.Tensor], weights: list[torch.Tensor | None]) -> None:
        if len(weights) != len(parameters):
            return  # The runs have parted, which the comparison will report.
        for parameter, weight in zip(parameters, weights):
            if weight is None or weight.shape != parameter.shape:
                continue
            if self._plan.role is Role.CONTROL:
                weight = self._disturb(weight)
            weight = weight.to(parameter.device, parameter.dtype)
            parameter.copy_(spread_like(weight, parameter) if is_spread(parameter) else weight)

    def _disturb(self, weight: torch.Tensor) -> torch.Tensor:
        return weight * (1 + _CONTROL_NOISE * torch.randn(weight.shape, generator=self._noise_generator, device="cpu"))


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names_of_first_and_last(parameters: Sequence[torch.Tensor]) -> tuple[str, str]:
    """A resumed run may meet the optimizers in another order, so their weights are known by their shapes."""
    key = derive_seed([tuple(parameter.shape) for parameter in parameters])
    return f"first-weights-{key}.pt", f"last-weights-{key}.pt"


def _state_of(optimizer: Optimizer) -> list[torch.Tensor | None]:
    states = [optimizer.state.get(parameter, {}) for parameter in _parameters_of(optimizer)]
    # The keys are sorted, since a state that was loaded may have them in another order.
    return [state[key] for state in states for key in sorted(state) if isinstance(state[key], torch.Tensor)]


def _settings_of(optimizer: Optimizer) -> dict[str, float]:
    settings = {}
    for index, group in enumerate(optimizer.param_groups):
        suffix = f" of parameter group {index}" if len(optimizer.param_groups) > 1 else ""
        for key in ("lr", "momentum", "betas", "weight_decay", "eps"):
            value = group[key][0] if isinstance(group.get(key), tuple | list) else group.get(key)
            if isinstance(value, numbers.Real | torch.Tensor):
                settings[("learning rate" if key == "lr" else key) + suffix] = float(value)
    return settings


def _hash_generators() -> int:
    numpy = get_numpy()
    numpy_state = numpy and (numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2])
    return derive_seed(torch.get_rng_state().tolist(), random.getstate(), numpy_state)


def _call_after_first(closure: Callable[[], Any], record: Callable[[], None]) -> Callable[[], Any]:
    is_first = True

    def watched_closure() -> Any:
        nonlocal is_first
        loss = closure()
        if is_first:
            is_first = False
            record()
        return loss

    return watched_closure


def _find_leaves(roots: Sequence[Any]) -> list[torch.Tensor]:
    """Return the tensors that a backward pass from `roots` gives gradients to."""
    nodes = [root.grad_fn for root in roots if isinstance(root, torch.Tensor)]
    seen = set()
    leaves = []
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [next_node for next_node, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves
