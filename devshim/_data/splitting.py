"""The arithmetic of splitting batches over ranks.

A batch here is anything with a length, slicing and `+`: a list of indices, a list of samples, or a `CollatedBatch`.
A *step* is a list of the batches that make up one global batch. Usually that is one batch. It is more if a short
batch has joined its neighbour, or if each rank gets a whole batch of its own.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from .iteration import Failure


def make_batches(samples: Iterator[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    while batch := list(itertools.islice(samples, batch_size)):
        if drop_last and len(batch) < batch_size:
            return
        yield batch


def skip_samples(batches: Iterable[Any], num_samples: int) -> Iterator[Any]:
    """Yield what comes after the first `num_samples` samples. Empty batches are left out."""
    for batch in batches:
        if type(batch) is Failure:
            if num_samples == 0:  # An earlier one was raised before the checkpoint.
                yield batch
            continue
        if num_samples < len(batch):
            yield batch[num_samples:] if num_samples else batch
        num_samples = max(num_samples - len(batch), 0)


def group_into_steps(
    batches: Iterable[Any], num_shards: int, batch_per_rank: bool, num_certain_steps: int = 0
) -> Iterator[list[Any]]:
    """Yield steps that have at least one sample for each rank, or with `batch_per_rank` one batch for each.

    Only if the whole sweep has fewer samples than there are ranks is the one step smaller. The first
    `num_certain_steps` batches are known to be steps by themselves, so they are yielded with no look ahead.
    """
    if num_shards == 1:
        yield from ([batch] for batch in batches)
        return
    batches = iter(batches)
    yield from ([batch] for batch in itertools.islice(batches, num_certain_steps))
    # A complete step is held back until the next is complete too, since a short remainder may have to join it.
    complete: list[Any] = []
    incomplete: list[Any] = []
    for batch in batches:
        incomplete.append(batch)
        size = len(incomplete) if batch_per_rank else count_samples(incomplete)
        if size >= num_shards:
            if complete:
                yield complete
            complete = incomplete
            incomplete = []
    last_steps = [complete, incomplete] if count_samples(incomplete) >= num_shards else [complete + incomplete]
    yield from (step for step in last_steps if step)


def count_samples(step: list[Any]) -> int:
    return sum(map(len, step))


def take_local_batch(step: list[Any], shard_index: int, num_shards: int, batch_per_rank: bool) -> Any:
    """Return one rank's part of a step. The parts are in rank order, and the first ranks get any extra samples."""
    if len(step) == num_shards and (batch_per_rank or num_shards == 1):
        return step[shard_index]
    global_batch = functools.reduce(operator.add, step)
    return global_batch[share_of(len(global_batch), shard_index, num_shards)]


def share_of(num_samples: int, shard_index: int, num_shards: int) -> slice:
    size, num_extra = divmod(num_samples, num_shards)
    start = shard_index * size + min(shard_index, num_extra)
    if shard_index < num_extra:
        size += 1
    return slice(start, start + size)
