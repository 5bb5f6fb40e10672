"""Recognises parameters whose gradients torch's DDP or FSDP averages, so that they aren't reduced twice."""

import threading
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_lock = threading.Lock()  # Replica threads share the set below.
_ddp_wrappers: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def note_ddp_wrapper(module: nn.Module, *_: object) -> None:
    if isinstance(module, DistributedDataParallel):
        with _lock:
            _ddp_wrappers.add(module)


def ddp_parameter_ids() -> set[int]:
    if not _ddp_wrappers:
        return set()
    with _lock:
        return {id(parameter) for wrapper in _ddp_wrappers for parameter in wrapper.parameters()}


# DDP leaves no mark on its parameters, and may wrap a model before any call to devshim. It is seen when it adopts
# its module.
register_module_module_registration_hook(note_ddp_wrapper)
