"""Runs the sampler of a dataset with indices, and decides which indices each rank reads at each step."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from .._utils.rng import ForkedRNG
from . import splitting
from .iteration import iterate_sampler
from .plan import SweepPlan
from .set_epoch import get_epoch
from .source import DataSource, FixedBatching

# Unless the loop may steer it, the sampler is run and its indices are sent this many steps at a time.
STEPS_PER_CHUNK = 32


class StepIndices(NamedTuple):
    """One step of a sweep."""

    advance: int  # As in `LocalBatch`.
    indices_per_rank: list[list[Any]]

    def global_batch(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self.indices_per_rank))


class _SampledSweep(NamedTuple):
    """A batch sampler's output for one sweep."""

    key: object  # The seed and the samplers' epochs, which decide the output.
    batches: list[list[Any]]
    later_batches: Iterator[list[Any]]  # Those of a sampler that goes on well past its `len()`.


class SweepOrder:
    """The order of the samples, for any sweep."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._last_sampled: _SampledSweep | None = None

    def steps(self, plan: SweepPlan) -> Iterator[StepIndices]:
        """Yield the steps that are left of the planned sweep."""
        num_shards = plan.num_shards
        # With fixed batching, `per_rank` is already in the global batch size.
        batch_per_rank = self._source.per_rank and not self._source.fixed_batching
        leftover = list(self._index_batches(plan.leftover)) if plan.leftover else []
        batches = self._index_batches(plan)
        min_size = self._source.min_step_size(num_shards)
        all_steps = splitting.group_into_steps(batches, min_size, batch_per_rank, self._count_certain_steps(plan))
        for step in itertools.islice(all_steps, plan.skip_steps, None):
            indices_per_rank = [
                splitting.take_local_batch(leftover + step, rank, num_shards, batch_per_rank)
                for rank in range(num_shards)
            ]
            yield StepIndices(splitting.count_samples(step), indices_per_rank)
            leftover = []

    def _count_certain_steps(self, plan: SweepPlan) -> int:
        """Count the full batches that another full batch follows, so that no remainder can join them."""
        num_samples = self._source.num_samples()
        if not self._source.fixed_batching or num_samples is None:
            return 0
        return max((num_samples - plan.skip_samples) // self._source.global_batch_size(plan.num_shards) - 1, 0)

    def must_sample_ahead(self, plan: SweepPlan) -> bool:
        """Whether only later batches can tell if a short one has to join its neighbour."""
        return plan.num_shards > 1 and not (self._source.fixed_batching and self._source.num_samples() is not None)

    def count_steps(self, plan: SweepPlan) -> int:
        """Count the steps of a batch sampler whose batches may have any size, and so may have to be joined."""
        declared_length = len(self._source.samplers[0])
        sampled = self._sample_whole_sweep(plan)
        if len(sampled.batches) > 2 * declared_length:  # It is endless, whatever its length says.
            return declared_length
        batches = (batch for batch in sampled.batches if batch)
        return sum(1 for _ in splitting.group_into_steps(batches, plan.num_shards, self._source.per_rank))

    def _index_batches(self, plan: SweepPlan) -> Iterator[list[Any]]:
        """Yield the sampler's batches of indices, without the samples that the plan skips."""
        source = self._source
        if source.fixed_batching:
            batches = _rebatch(source.fixed_batching, source.global_batch_size(plan.num_shards), plan.skip_samples)
            return self._iterate(batches, source.prepare_order(plan))
        if plan.num_shards > 1 and isinstance(source.samplers[0], Sized):
            sampled = self._sample_whole_sweep(plan)
            batches = itertools.chain(sampled.batches, sampled.later_batches)
        else:
            batches = self._iterate(_as_lists(source.samplers[0]), source.prepare_order(plan))
        return splitting.skip_samples(batches, plan.skip_samples)

    def _iterate(self, batches: Iterator[list[Any]], rng: ForkedRNG) -> Iterator[list[Any]]:
        chunk_size = 1 if self._source.follows_loop else STEPS_PER_CHUNK
        return iterate_sampler(batches, rng, self._source.generators, chunk_size)

    def _sample_whole_sweep(self, plan: SweepPlan) -> _SampledSweep:
        """Run the batch sampler and keep the result, so that `len()` and the sweep itself see the same batches."""
        batch_sampler = self._source.samplers[0]
        rng = self._source.prepare_order(plan)
        key = (plan.order_seed(), [get_epoch(sampler) for sampler in self._source.samplers])
        if self._last_sampled is None or self._last_sampled.key != key:
            batches = self._iterate(_as_lists(batch_sampler), rng)
            first_batches = list(itertools.islice(batches, 2 * len(batch_sampler) + 1))
            self._last_sampled = _SampledSweep(key, first_batches, batches)
        return self._last_sampled


def _rebatch(batching: FixedBatching, global_batch_size: int, skip_samples: int) -> Iterator[list[Any]]:
    # As a generator, this starts the sampler only at the first `next()`, which is under the sweep's generators.
    indices = itertools.islice(batching.sampler, skip_samples, None)
    yield from splitting.make_batches(indices, global_batch_size, batching.drop_last)


def _as_lists(batch_sampler: Any) -> Iterator[list[Any]]:
    """Copy each batch, since a sampler may reuse its list, or yield tensors and arrays."""
    for batch in batch_sampler:
        yield batch.tolist() if hasattr(batch, "tolist") else list(batch)
