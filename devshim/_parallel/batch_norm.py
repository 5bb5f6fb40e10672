"""Makes a model's batch normalisation use the samples of all ranks.

torch's `SyncBatchNorm` needs CUDA, and replaces the module. Here the module stays, and its own `forward` runs, so
subclasses keep working. Only its call of `F.batch_norm` is taken over.
"""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._runtime import RankContext, current_context
from .._runtime.hooks import TOOL_HOOKS
from .._utils import compat
from .batch_statistics import Layer, batch_norm
from .graph import Graph
from .layer_order import LayerOrder
from .registry import Registry


def set_synchronized(context: RankContext, model: nn.Module, is_on: bool) -> None:
    registry = context.state(Registry)
    model_number = context.state(LayerOrder).add_model()
    weights = []
    for path, module in model.named_modules(prefix=type(model).__name__):
        if is_synchronized(module):
            del module.forward
        if compat.is_batch_norm(module) and is_on:
            module.forward = SynchronizedForward(module, f"the batch normalisation {path}", model_number)
        if compat.is_batch_norm(module) or "BatchNorm" in getattr(module, "original_name", ""):  # It is scripted.
            weights += module.parameters(recurse=False)
    if weights and not is_on and TOOL_HOOKS.on_own_batch_statistics:
        TOOL_HOOKS.on_own_batch_statistics()
    indices = {index for index in registry.indices_of(weights) if index is not None}
    registry.synchronized = registry.synchronized | indices if is_on else registry.synchronized - indices


def is_synchronized(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), SynchronizedForward)


def find_unsynchronized_layer(graph: Graph, registry: Registry) -> str | None:
    """Return an error's message if a layer that should be synchronised has trained on this rank's share alone."""
    for node in graph.batch_norms if registry.synchronized else ():
        leaves = [child.variable for child, _ in node.next_functions if hasattr(child, "variable")]
        index = next((each for each in registry.indices_of(leaves) if each in registry.synchronized), None)
        if index is not None and compat.saved_argument(node, "training") is not False:
            return (
                f"The batch normalisation of {registry.name_of(index)} has used the statistics of one rank's share, "
                "since it ran in TorchScript or outside its module's forward(). Train the Python module, or pass "
                "sync_batchnorm=False to replicate()."
            )
    return None


class SynchronizedForward:
    """Stands in for one module's `forward`. A deep copy stays synchronised, and a pickle or a script is ordinary."""

    def __init__(self, module: nn.Module, name: str, model_number: int) -> None:
        self._module = module
        self._name = name
        self._model_number = model_number
        self.has_run_alone = False  # Its running statistics are then this rank's own.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if not module.training and module.running_mean is not None:
            return type(module).forward(module, *args, **kwargs)
        # `torch.compile` can't trace the communication. Asking only now spares other programs its slow import.
        forward = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return forward(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        context = current_context()
        # SyncBatchNorm's own forward would communicate by itself.
        forward: Any = nn.BatchNorm1d.forward if isinstance(module, nn.SyncBatchNorm) else type(module).forward
        if context.world_size == 1 or torch.jit.is_tracing():
            self.has_run_alone = True
            return forward(module, *args, **kwargs)
        with _TakeOverBatchNorm(Layer(context, self._name, self._model_number)):
            return forward(module, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SynchronizedForward":
        # The ranks may not all make this copy, so it can't get a new number.
        return SynchronizedForward(copy.deepcopy(self._module, memo), self._name, -self._model_number)

    def __reduce__(self) -> Any:
        return getattr, (self._module, "forward")  # The module is still empty when this is unpickled.

    # TorchScript reads the source of a module's `forward`. To it, this must look like the method that it replaces.

    # `torch.compile` must not believe that: torch 2.8 and 2.9 would trace that method in place of this.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return SynchronizedForward if compat.is_compiler_at_work() else types.MethodType

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            raise AttributeError(name)
        return getattr(types.MethodType(type(self._module).forward, self._module), name)


class _TakeOverBatchNorm(TorchFunctionMode):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs and kwargs.get("training"):
            x, *running = args
            return batch_norm(
                self._layer, x, kwargs["weight"], kwargs["bias"], kwargs["eps"], kwargs["momentum"], running
            )
        return func(*args, **(kwargs or {}))
