"""Recognises the parameters whose gradients torch's DDP averages, so that they aren't reduced twice.

DDP leaves no mark on them. So from the moment that one of several ranks has its device, a hook notes each new wrapper.
An older one, or its module, has to be passed to `replicate`, and an optimizer's step says so.
"""

import functools
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

# The ids of each wrapper's parameters. DDP fixes those when it is built, so they are looked up once, on first use.
_wrappers: "weakref.WeakKeyDictionary[nn.Module, set[int]]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_for_wrappers() -> None:
    register_module_module_registration_hook(note_if_wrapper)


def note_if_wrapper(module: nn.Module, *_: object) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        _wrappers[module] = set()


def parameter_ids() -> set[int]:
    all_ids: set[int] = set()
    for wrapper, ids in _wrappers.items():
        if not ids:
            ids.update(map(id, wrapper.parameters()))
        all_ids |= ids
    return all_ids
