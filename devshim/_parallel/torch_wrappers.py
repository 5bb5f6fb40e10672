"""Recognises parameters whose gradients torch's DDP or FSDP averages, so that they aren't reduced twice."""

import functools
import gc
import threading
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_lock = threading.Lock()  # Replica threads share the dictionary below.
# The ids of each wrapper's parameters. DDP fixes those when it is built, so they are looked up once, on first use.
_ddp_wrappers: "weakref.WeakKeyDictionary[nn.Module, set[int]]" = weakref.WeakKeyDictionary()


def _note_ddp_wrapper(module: nn.Module, *_: object) -> None:
    if isinstance(module, DistributedDataParallel):
        with _lock:
            _ddp_wrappers[module] = set()


@functools.cache
def _watch_for_wrappers() -> None:
    """DDP leaves no mark on its parameters. A new one is seen when it adopts its module, and older ones by class."""
    register_module_module_registration_hook(_note_ddp_wrapper)
    for referrer in gc.get_referrers(DistributedDataParallel, *DistributedDataParallel.__subclasses__()):
        if issubclass(type(referrer), nn.Module):
            _note_ddp_wrapper(referrer)


def ddp_parameter_ids() -> set[int]:
    """Only several ranks call this."""
    _watch_for_wrappers()
    if not _ddp_wrappers:
        return set()
    with _lock:
        all_ids: set[int] = set()
        for wrapper, ids in _ddp_wrappers.items():
            if not ids:
                ids.update(map(id, wrapper.parameters()))
            all_ids |= ids
        return all_ids
