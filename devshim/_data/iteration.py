"""Iterates over the user's samplers and streams, and cleans up after them."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._utils import compat
from .._utils.rng import ForkedRNG


class Failure(NamedTuple):
    """Stands in a stream for a batch that could not be read."""

    error: Exception


def iterate_sampler(
    sampler: Iterable[Any], rng: ForkedRNG, generators: Sequence[torch.Generator], chunk_size: int
) -> Generator[Any, None, None]:
    """Yield a sampler's items, whose random draws come from `rng`. Switching generators costs time, hence chunks."""
    # torch's samplers make tensors on the default device, and fail unless their generator is there too.
    device = generators[0].device if generators else torch.device("cpu")
    default_device = contextlib.nullcontext() if torch.get_default_device() == device else device
    iterator = itertools.chain(sampler)  # This calls `iter` only at the first `next`.
    while True:
        with rng, default_device:
            chunk = list(itertools.islice(iterator, chunk_size))
        yield from chunk
        if len(chunk) < chunk_size:
            return


def iterate_stream(stream: Iterable[Any], rng: ForkedRNG) -> Generator[Any, None, None]:
    """Yield a stream's batches, whose random draws come from `rng`, and a `Failure` for each error that it raises."""
    with rng:
        iterator = iter(stream)
    is_exhausted = False
    try:
        while True:
            try:
                with rng:
                    batch = next(iterator)
            except StopIteration:
                is_exhausted = True
                return
            except Exception as error:
                batch = Failure(error)
            yield batch
    finally:
        stop_workers(stream, iterator, is_exhausted)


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
