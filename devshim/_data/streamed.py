"""Reads data that has no indices. To split it, every rank reads all of it and keeps its own part of each step."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from .._runtime import Call
from .._runtime.control import ControlChannel
from .._utils import pytree
from .._utils.pickling import dumps
from .._utils.rng import ForkedRNG
from . import splitting
from .collated import CollatedBatch, refuse_list_of_samples
from .iteration import Failure, iterate_stream
from .plan import LocalBatch, SweepPlan, TooFewSamples
from .same_data import check_same_stream
from .source import DataSource
from .spawned_workers import settings_for_spawned_workers


class StreamReader:
    """Yields this rank's batches, for a `DataSource` that is not indexed."""

    def __init__(self, source: DataSource, warn: Callable[[str], None]) -> None:
        self._source = source
        self._warn = warn
        self._has_compared_ranks = False
        self._settings: dict[str, Any] = {}
        if source.is_split and source.is_sample_stream:
            # Samples are split before they are collated, so a copy of the DataLoader leaves them as a list.
            self._settings = {"collate_fn": _pickle_samples if source.num_workers else list, "pin_memory": False}
        needs_copy = self._settings or (source.is_sample_stream and settings_for_spawned_workers(source.data))
        self._data = source.copy_data_loader(**self._settings) if needs_copy else source.data

    def count_steps(self, plan: SweepPlan) -> int:
        if not isinstance(self._source.data, Sequence):
            raise TypeError("A split stream has no len(): a short batch joins its neighbour. Count its steps instead.")
        batches = map(CollatedBatch, self._source.data)
        return sum(1 for _ in splitting.group_into_steps(batches, plan.num_shards, self._source.per_rank))

    def read(self, plan: SweepPlan, channel: ControlChannel) -> Generator[LocalBatch, None, None]:
        batches = self._read_and_split(plan, channel) if self._source.is_split else self._read_unsplit(plan)
        num_steps = self._declared_steps(plan)
        with contextlib.closing(batches):
            for steps_taken, local in enumerate(batches, plan.first_step + 1):
                yield local if num_steps is None else local._replace(is_last=steps_taken == num_steps)

    def _declared_steps(self, plan: SweepPlan) -> int | None:
        if plan.num_shards == 1:
            return self._source.num_batches()
        if isinstance(self._source.data, Sequence):
            return self.count_steps(plan)
        return self._source.num_steps_if_fixed_size(plan.num_shards)

    def _read_unsplit(self, plan: SweepPlan) -> Generator[LocalBatch, None, None]:
        with self._open_stream(plan) as stream:
            for batch in itertools.islice(stream, plan.skip_steps, None):
                # The position in such data is counted in steps.
                if type(batch) is Failure:
                    yield LocalBatch(None, advance=0, error=batch.error)
                else:
                    yield LocalBatch(batch, advance=0)

    def _read_and_split(self, plan: SweepPlan, channel: ControlChannel) -> Generator[LocalBatch, None, None]:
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
                if type(step[0]) is Failure:
                    yield LocalBatch(None, advance=0, error=step[0].error)
                    continue
                advance = splitting.count_samples(step)
                channel.barrier(Call("the loader's stream", (f"step {step_number} has {advance} samples",)))
                if advance < plan.num_shards:
                    raise TooFewSamples(advance, plan.num_shards)
                if plan.num_shards > 1 and not self._has_compared_ranks:
                    self._has_compared_ranks = True
                    check_same_stream(source, channel, getattr(step[0], "batch", step[0]), self._warn)
                part = splitting.take_local_batch(leftover + step, channel.rank, plan.num_shards, batch_per_rank)
                local = LocalBatch(part, advance, len(part), advance + splitting.count_samples(leftover))
                leftover = []
                yield self._collate(local, rng.reseeded(plan.batch_seed(step_number)))
            channel.barrier(Call("the loader's stream", ("it has ended",)))

    def _collate(self, local: LocalBatch, rng: ForkedRNG) -> LocalBatch:
        if not self._source.is_sample_stream:
            return local._replace(batch=local.batch.batch)
        try:
            with rng:
                return local._replace(batch=self._source.data.collate_fn(local.batch))
        except Exception as error:
            return local._replace(batch=None, error=error)

    def _open_stream(self, plan: SweepPlan) -> contextlib.closing[Generator[Any, None, None]]:
        data = self._data
        if plan.number < 0 and self._source.is_sample_stream and data.persistent_workers:
            # A side pass would otherwise restart the workers of the pass around it.
            data = self._source.copy_data_loader(**self._settings, persistent_workers=False)
        return contextlib.closing(iterate_stream(data, self._source.prepare_order(plan)))

    def _sliceable_batches(self, stream: Iterator[Any], plan: SweepPlan) -> Iterator[Any]:
        """Return the stream's batches as lists of samples or as `CollatedBatch`es, without the skipped samples."""
        source = self._source
        batches = splitting.skip_samples((self._make_sliceable(batch, plan) for batch in stream), plan.skip_samples)
        if plan.num_shards == 1 or not (source.is_sample_stream and source.per_rank):
            return batches
        # Workers take turns by batch, so asking them for larger batches would change the order with the world size.
        samples = itertools.chain.from_iterable(batches)
        return splitting.make_batches(samples, source.global_batch_size(plan.num_shards), source.data.drop_last)

    def _make_sliceable(self, batch: Any, plan: SweepPlan) -> Any:
        if type(batch) is Failure:
            if plan.num_shards > 1:  # The ranks could no longer tell which samples belong together.
                raise batch.error
            return batch
        if self._source.is_sample_stream:
            return pickle.loads(batch) if self._source.num_workers else batch
        if plan.num_shards > 1:
            refuse_list_of_samples(batch)
        return CollatedBatch.copy_of(batch)


def _pickle_samples(samples: list[Any]) -> bytes:
    """Pack a batch in a worker, which would otherwise send each tensor as an open file, and run out of those."""
    # Tensors are cloned, because pickling a view would send its whole storage.
    return dumps(pytree.map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, samples), "A sample")
