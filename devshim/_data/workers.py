"""Starts and stops a DataLoader's workers, as the DataLoader itself would."""

import multiprocessing
from typing import Any

import torch

from .._runtime import current_context
from .._utils import compat
from .._utils.rng import ForkedRNG


def settings_for_spawned_workers(data_loader: Any) -> dict[str, Any]:
    """Return the attributes that a launched rank's DataLoader needs if its workers are not forked."""
    if not data_loader.num_workers or not current_context().outside_solo.was_launched:
        return {}
    if data_loader.multiprocessing_context is not None:
        start_method = data_loader.multiprocessing_context.get_start_method()
    else:
        start_method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if start_method == "fork":
        return {}
    from .spawned_workers import stand_ins_for  # It needs cloudpickle, which is slow to import.

    return stand_ins_for(data_loader)


def draw_worker_seed(data_loader: Any) -> None:
    """Draw the number with which a DataLoader begins a pass, even if it has no workers."""
    generator = data_loader.generator
    with ForkedRNG.lock:
        torch.empty((), dtype=torch.int64, device="cpu" if generator is None else generator.device).random_(
            generator=generator
        )


def stop_workers(data_loader: Any, iterator: Any, is_exhausted: bool) -> None:
    """End an iterator's workers, unless they are persistent and have finished their epoch.

    This isn't left to the garbage collector, because a traceback can keep the iterator alive.
    """
    is_persistent = compat.has_persistent_iterator(data_loader, iterator)
    if is_persistent and is_exhausted:
        return
    compat.shut_down_workers(iterator)
    if is_persistent:
        compat.forget_persistent_iterator(data_loader)
