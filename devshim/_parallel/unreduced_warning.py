"""Warns when an optimizer steps a replicated model whose gradients were never reduced.

Each optimizer is looked at once, at its first step with gradients, through torch's global step hook.
"""

import functools
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime import current_context
from .._utils.tensors import is_sharded

_lock = threading.RLock()  # Replica threads share the collections below.
# From a replicated module to the ids of its parameters that were never reduced. A weak reference to each parameter
# would make `torch.utils.swap_tensors` refuse it.
_unreduced_ids = WeakIdKeyDictionary()
_ddp_wrappers: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_checked_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def watch(model: nn.Module) -> None:
    """Start watching a model that was just replicated."""
    with _lock:
        _install_hooks()
        _unreduced_ids[model] = {id(parameter) for parameter in model.parameters()}
        for module in model.modules():
            _note_ddp_wrapper(module)


def mark_reduced(parameters: Iterable[torch.Tensor]) -> None:
    if not _unreduced_ids:
        return
    reduced_ids = set(map(id, parameters))
    with _lock:
        for model, ids in list(_unreduced_ids.items()):
            ids -= reduced_ids
            if not ids:
                del _unreduced_ids[model]


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    # DDP reduces gradients itself, and leaves no mark on the parameters. It is seen when it adopts its module.
    register_module_module_registration_hook(_note_ddp_wrapper)


def _note_ddp_wrapper(module: nn.Module, *_: object) -> None:
    if isinstance(module, DistributedDataParallel):
        with _lock:
            _ddp_wrappers.add(module)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if optimizer in _checked_optimizers:
        return
    stepped_ids = {
        id(parameter) for group in optimizer.param_groups for parameter in group["params"] if parameter.grad is not None
    }
    if not stepped_ids:
        return
    _checked_optimizers.add(optimizer)
    if stepped_ids & _ids_that_nothing_reduces() and current_context().world_size > 1:
        current_context().warn_once(
            "unreduced",
            f"{type(optimizer).__name__} is stepping a replicated model with gradients that were never reduced, so "
            "the replicas will drift apart. Call devshim.reduce_gradients(model) between backward() and step().",
        )


def _ids_that_nothing_reduces() -> set[int]:
    with _lock:
        # The ids are checked against the live parameters, since an old one's id may have been reused.
        unreduced = {
            id(parameter)
            for model, ids in _unreduced_ids.items()
            for parameter in model.parameters()
            if id(parameter) in ids and not is_sharded(parameter)
        }
        return unreduced - {id(parameter) for wrapper in _ddp_wrappers for parameter in wrapper.parameters()}
