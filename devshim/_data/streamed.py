"""Reads data that has no indices. To split it, every rank reads all of it and keeps its own part of each step."""

import contextlib
import itertools
import pickle
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from .._runtime import Call
from .._runtime.control import ControlChannel
from .._utils import pytree
from .._utils.pickling import dumps
from .._utils.rng import ForkedRNG
from . import splitting
from .collated import CollatedBatch
from .iteration import iterate_with_rng
from .plan import EpochPlan, LocalBatch, TooFewSamples
from .source import DataSource


class StreamReader:
    """Yields this rank's batches, for a `DataSource` that is not indexed."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._data = source.data
        if source.is_split and source.is_sample_stream:
            # Samples are split before they are collated, so this copy of the DataLoader leaves them as a list.
            collate_fn = _pickle_samples if source.num_workers else list
            self._data = source.copy_data_loader(collate_fn=collate_fn, pin_memory=False)

    def count_steps(self, plan: EpochPlan) -> int:
        if not isinstance(self._source.data, Sequence):
            raise TypeError("A split stream has no len(): a short batch joins its neighbour. Count its steps instead.")
        batches = map(CollatedBatch, self._source.data)
        return sum(1 for _ in splitting.group_into_steps(batches, plan.num_shards, self._source.per_rank))

    def read(self, plan: EpochPlan, channel: ControlChannel) -> Generator[LocalBatch, None, None]:
        return self._read_and_split(plan, channel) if self._source.is_split else self._read_unsplit(plan)

    def _read_unsplit(self, plan: EpochPlan) -> Generator[LocalBatch, None, None]:
        with self._open_stream(plan) as stream:
            for batch in itertools.islice(stream, plan.skip_steps, None):
                yield LocalBatch(batch, num_samples=0)  # The position in such data is counted in steps.

    def _read_and_split(self, plan: EpochPlan, channel: ControlChannel) -> Generator[LocalBatch, None, None]:
        source = self._source
        # For a stream of samples, `per_rank` is already in the global batch size.
        batch_per_rank = source.per_rank and not source.is_sample_stream
        leftover = []
        if plan.leftover:
            with self._open_stream(plan.leftover) as stream:
                leftover = list(self._sliceable_batches(stream, plan.leftover))
        rng = ForkedRNG()
        with self._open_stream(plan) as stream:
            steps = splitting.group_into_steps(self._sliceable_batches(stream, plan), plan.num_shards, batch_per_rank)
            for step_number, step in enumerate(steps, plan.first_step):
                num_samples = splitting.count_samples(step)
                channel.barrier(Call("the loader's stream", (f"step {step_number} has {num_samples} samples",)))
                if num_samples < plan.num_shards:
                    raise TooFewSamples(num_samples, plan.num_shards)
                local_part = splitting.take_local_batch(leftover + step, channel.rank, plan.num_shards, batch_per_rank)
                leftover = []
                if source.is_sample_stream:
                    with rng.reseeded(plan.batch_seed(step_number)):
                        batch = source.data.collate_fn(local_part)
                else:
                    batch = local_part.batch
                yield LocalBatch(batch, num_samples)
            channel.barrier(Call("the loader's stream", ("it has ended",)))

    def _open_stream(self, plan: EpochPlan) -> contextlib.closing[Generator[Any, None, None]]:
        return contextlib.closing(iterate_with_rng(self._data, self._source.prepare_order(plan)))

    def _sliceable_batches(self, stream: Iterator[Any], plan: EpochPlan) -> Iterator[Any]:
        """Return the stream's batches as lists of samples or as `CollatedBatch`es, without the skipped samples."""
        source = self._source
        if not source.is_sample_stream:
            return splitting.skip_samples(map(CollatedBatch.copy_of, stream), plan.skip_samples)
        sample_lists = map(pickle.loads, stream) if source.num_workers else stream
        batches = splitting.skip_samples(sample_lists, plan.skip_samples)
        if plan.num_shards == 1 or not source.per_rank:
            return batches
        # Workers take turns by batch, so asking them for larger batches would change the order with the world size.
        samples = itertools.chain.from_iterable(batches)
        return splitting.make_batches(samples, source.global_batch_size(plan.num_shards), source.data.drop_last)


def _pickle_samples(samples: list[Any]) -> bytes:
    """Pack a batch in a worker, which would otherwise send each tensor as an open file, and run out of those."""
    # Tensors are cloned, because pickling a view would send its whole storage.
    return dumps(pytree.map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, samples), "A sample")
