"""What a DataLoader does at the start and at the end of a pass."""

from typing import Any, NamedTuple

import torch

from .._utils import compat
from .._utils.rng import ForkedRNG


class Failure(NamedTuple):
    """Stands in a stream for a batch that could not be read."""

    error: Exception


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
