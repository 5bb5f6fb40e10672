"""Iterates over the user's samplers and streams, and cleans up after them."""

import itertools
from collections.abc import Generator, Iterable
from typing import Any

from .._utils import compat
from .._utils.rng import ForkedRNG


def iterate_with_rng(items: Iterable[Any], rng: ForkedRNG, chunk_size: int = 1) -> Generator[Any, None, None]:
    """Yield `items`, whose random draws come from `rng`. Switching generators costs time, so read in chunks."""
    with rng:
        iterator = iter(items)
    is_exhausted = False
    try:
        while not is_exhausted:
            with rng:
                chunk = list(itertools.islice(iterator, chunk_size))
            is_exhausted = len(chunk) < chunk_size
            yield from chunk
    finally:
        stop_workers(items, iterator, is_exhausted)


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
