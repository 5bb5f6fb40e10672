"""The arithmetic of splitting batches over ranks.

A batch here is anything with a length, slicing and `+`: a list of indices, a list of samples, or a `CollatedBatch`.
A *step* is a list of the batches that make up one global batch. Usually that is one batch. It is more if a short
batch has joined its neighbour, or if each rank gets a whole batch of its own.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# How far back a remainder can reach, through steps whose every rank has a batch of its own.
_MAX_HELD_STEPS = 1024


class Failure(NamedTuple):
    """Stands in a stream for a batch that could not be read."""

    error: Exception


class Grouping(NamedTuple):
    batch_per_rank: bool = False  # A step is one batch for each rank.
    # No rank gets samples of two batches, unless the sweep has too few samples for that. A batch sampler may have
    # chosen them to fit in memory together.
    keeps_batches_apart: bool = False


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
    batches: Iterable[Any], num_shards: int, grouping: Grouping, num_certain_steps: int = 0
) -> Iterator[list[Any]]:
    """Yield steps that have at least one sample for each rank.

    Only if the whole sweep has fewer samples than there are ranks is the one step smaller. The first
    `num_certain_steps` batches are known to be steps by themselves, so they are yielded with no look ahead.
    """
    if num_shards == 1:
        yield from ([batch] for batch in batches)
        return
    batches = iter(batches)
    yield from ([batch] for batch in itertools.islice(batches, num_certain_steps))
    held: list[list[Any]] = []  # Complete steps that a short remainder may yet change.
    incomplete: list[Any] = []
    for batch in batches:
        incomplete.append(batch)
        if (len(incomplete) if grouping.batch_per_rank else count_samples(incomplete)) < num_shards:
            continue
        held.append(incomplete)
        has_room = (
            not grouping.keeps_batches_apart or len(incomplete) == 1 or count_samples(incomplete) >= 2 * num_shards
        )
        while len(held) > (1 if has_room else _MAX_HELD_STEPS):
            yield held.pop(0)
        incomplete = []
    yield from _end_with(held, incomplete, num_shards, grouping)


def _end_with(steps: list[list[Any]], remainder: list[Any], num_shards: int, grouping: Grouping) -> list[list[Any]]:
    """Return a sweep's last steps. A short remainder joins the step before it.

    If a rank would then get samples of two batches, the remainder takes just the samples that it lacks from that step.
    """
    later: list[list[Any]] = []
    while steps and 0 < count_samples(remainder) < num_shards:
        remainder = steps.pop() + remainder
        num_kept = count_samples(remainder) - num_shards
        if grouping.keeps_batches_apart and len(remainder) > num_shards and (steps or num_kept >= num_shards):
            later.insert(0, list(skip_samples(remainder, num_kept)))
            remainder = _first_samples(remainder, num_kept)
    return [step for step in (*steps, remainder, *later) if step]


def _first_samples(batches: list[Any], num_samples: int) -> list[Any]:
    starts = itertools.accumulate(map(len, batches), initial=0)
    return [batch[: num_samples - start] for batch, start in zip(batches, starts) if start < num_samples]


def skip_steps_of(steps: Iterator[list[Any]], num_samples: int, num_shards: int, grouping: Grouping) -> Iterator[Any]:
    """Return the steps after the first `num_samples` samples. They are grouped anew only if that cuts a step."""
    while num_samples and (step := next(steps, None)) is not None:
        if num_samples < count_samples(step):
            batches = itertools.chain(step, itertools.chain.from_iterable(steps))
            return group_into_steps(skip_samples(batches, num_samples), num_shards, grouping)
        num_samples -= count_samples(step)
    return steps


def count_samples(step: list[Any]) -> int:
    return sum(map(len, step))


def share_out(step: list[Any], num_shards: int, grouping: Grouping) -> list[Any]:
    """Return each rank's part of a step. The parts are in rank order, and the first ranks get any extra samples."""
    if len(step) == num_shards and (grouping.batch_per_rank or num_shards == 1):
        return step
    if not grouping.keeps_batches_apart or len(step) > num_shards:
        step = [functools.reduce(operator.add, step)]
    num_ranks = [1] * len(step)
    for _ in range(num_shards - len(step)):
        fullest = max(range(len(step)), key=lambda index: len(step[index]) / num_ranks[index])
        num_ranks[fullest] += 1
    return [
        batch if count == 1 else batch[share_of(len(batch), index, count)]
        for batch, count in zip(step, num_ranks)
        for index in range(count)
    ]


def share_of(num_samples: int, shard_index: int, num_shards: int) -> slice:
    size, num_extra = divmod(num_samples, num_shards)
    start = shard_index * size + min(shard_index, num_extra)
    if shard_index < num_extra:
        size += 1
    return slice(start, start + size)
