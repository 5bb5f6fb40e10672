"""Runs the sampler of a dataset with indices, and decides which indices each rank reads at each step."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from . import splitting
from .iteration import iterate_with_rng
from .plan import EpochPlan
from .set_epoch import get_epoch
from .source import DataSource, FixedBatching

# The sampler is run this many steps at a time, and indices are sent to the other ranks as many at a time.
STEPS_PER_CHUNK = 32


class StepIndices(NamedTuple):
    """One step of an epoch."""

    num_samples: int  # As in `LocalBatch`.
    indices_per_rank: list[list[Any]]


class _SampledEpoch(NamedTuple):
    """A batch sampler's output for one epoch."""

    key: object  # The seed and the samplers' epochs, which decide the output.
    batches: list[list[Any]]
    later_batches: Iterator[list[Any]]  # Those of a sampler that goes on well past its `len()`.


class EpochOrder:
    """The order of the samples, for any epoch."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._last_sampled: _SampledEpoch | None = None

    def steps(self, plan: EpochPlan) -> Iterator[StepIndices]:
        """Yield the steps that are left of the planned epoch."""
        num_shards = plan.num_shards
        # With fixed batching, `per_rank` is already in the global batch size.
        batch_per_rank = self._source.per_rank and not self._source.fixed_batching
        leftover = list(self._index_batches(plan.leftover)) if plan.leftover else []
        all_steps = splitting.group_into_steps(self._index_batches(plan), num_shards, batch_per_rank)
        for step in itertools.islice(all_steps, plan.skip_steps, None):
            indices_per_rank = [
                splitting.take_local_batch(leftover + step, rank, num_shards, batch_per_rank)
                for rank in range(num_shards)
            ]
            yield StepIndices(splitting.count_samples(step), indices_per_rank)
            leftover = []

    def count_steps(self, plan: EpochPlan) -> int:
        """Count the steps of a batch sampler whose batches may have any size, and so may have to be joined."""
        declared_length = len(self._source.samplers[0])
        sampled = self._sample_whole_epoch(plan)
        if len(sampled.batches) > 2 * declared_length:  # It is endless, whatever its length says.
            return declared_length
        batches = (batch for batch in sampled.batches if batch)
        return sum(1 for _ in splitting.group_into_steps(batches, plan.num_shards, self._source.per_rank))

    def _index_batches(self, plan: EpochPlan) -> Iterator[list[Any]]:
        """Yield the sampler's batches of indices, without the samples that the plan skips."""
        source = self._source
        if source.fixed_batching:
            batches = _rebatch(source.fixed_batching, source.global_batch_size(plan.num_shards), plan.skip_samples)
            return iterate_with_rng(batches, source.prepare_order(plan), STEPS_PER_CHUNK)
        if plan.num_shards > 1 and isinstance(source.samplers[0], Sized):
            sampled = self._sample_whole_epoch(plan)
            batches = itertools.chain(sampled.batches, sampled.later_batches)
        else:
            batches = iterate_with_rng(_as_lists(source.samplers[0]), source.prepare_order(plan), STEPS_PER_CHUNK)
        return splitting.skip_samples(batches, plan.skip_samples)

    def _sample_whole_epoch(self, plan: EpochPlan) -> _SampledEpoch:
        """Run the batch sampler and keep the result, so that `len()` and the epoch itself see the same batches."""
        batch_sampler = self._source.samplers[0]
        rng = self._source.prepare_order(plan)
        key = (plan.order_seed(), [get_epoch(sampler) for sampler in self._source.samplers])
        if self._last_sampled is None or self._last_sampled.key != key:
            batches = iterate_with_rng(_as_lists(batch_sampler), rng, STEPS_PER_CHUNK)
            first_batches = list(itertools.islice(batches, 2 * len(batch_sampler) + 1))
            self._last_sampled = _SampledEpoch(key, first_batches, batches)
        return self._last_sampled


def _rebatch(batching: FixedBatching, global_batch_size: int, skip_samples: int) -> Iterator[list[Any]]:
    # As a generator, this starts the sampler only at the first `next()`, which is under the epoch's generators.
    indices = itertools.islice(batching.sampler, skip_samples, None)
    yield from splitting.make_batches(indices, global_batch_size, batching.drop_last)


def _as_lists(batch_sampler: Any) -> Iterator[list[Any]]:
    """Copy each batch, since a sampler may reuse its list, or yield tensors and arrays."""
    for batch in batch_sampler:
        yield batch.tolist() if hasattr(batch, "tolist") else list(batch)
