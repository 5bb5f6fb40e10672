"""`loader`, and the iterable that it returns.

A *global batch* is all the samples of one step, and a *local batch* is one rank's part of it. An *epoch* is one
iteration over the loader. A batch gets to the training loop like this:

1. `Batches.__iter__` makes an `EpochPlan` from the saved `Position`: the seed, the epoch's number, and what to skip.
2. A reader yields this rank's local batches on the CPU. `indexed.py` does that for a dataset with indices, and
   `streamed.py` for anything else. Both cut global batches with `splitting.py`.
3. `padding.py` pads the batch, if that was asked for, and `prefetch.py` moves it to the device.
4. `Batches.__iter__` advances the `Position`, yields the batch, and ends the step when the loop asks for the next.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from .._ops.mark_step import end_step
from .._runtime import Call, RankContext, current_context
from .._runtime.control import ControlChannel, SingleRankChannel
from . import seeding
from .indexed import IndexedReader
from .padding import Padding
from .plan import EpochPlan, LocalBatch, TooFewSamples
from .position import EpochProgress, Position
from .prefetch import move_to_device
from .source import DataSource
from .streamed import StreamReader


def loader(
    data: Iterable[Any],
    *,
    per_rank: bool = False,
    shard: bool | None = None,
    pad: Any = None,
    buckets: Iterable[int] | None = None,
) -> "Batches":
    """Wrap a DataLoader, so that it yields this rank's part of each batch, on this rank's device.

    The DataLoader's `batch_size` is the global batch size, which is split over the ranks in order. Each sample comes
    exactly once in an epoch, and all ranks take the same number of steps. `mark_step` is called between batches.

    Args:
        data: A DataLoader, or any other iterable of batches.
        per_rank: Take `batch_size` as each rank's batch size, not the global one.
        shard: True to split each batch over the ranks, and False if `data` is already this rank's own. By default a
            DataLoader is split, unless it has a `DistributedSampler`. On several ranks, anything but a plain
            DataLoader over a dataset with indices needs an explicit value.
        pad: The value to pad each field of a batch with, such as `{"input_ids": 0, "labels": -100}`. Padding lengths
            to a few sizes lets XLA compile few graphs.
        buckets: The lengths to pad to. The default is the powers of two from 8.

    Returns:
        A `Batches`. Iterate over it once for each epoch, on all ranks together.

    Example:
        >>> batches = devshim.loader(torch.utils.data.DataLoader(range(6), batch_size=4))
        >>> [batch.tolist() for batch in batches]
        [[0, 1, 2, 3], [4, 5]]
    """
    is_bare_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if is_bare_dataset or isinstance(data, Batches | str | bytes | dict) or not isinstance(data, Iterable):
        raise TypeError(f"data is a {type(data).__name__}. Pass a DataLoader, or another iterable of batches.")
    if per_rank not in (True, False) or shard not in (None, True, False):
        raise TypeError(f"per_rank is {per_rank!r} and shard is {shard!r}. Pass True or False.")
    if pad is None and buckets is not None:
        raise ValueError("buckets= needs pad=, which gives each field's fill value: pad={'input_ids': 0}.")
    padding = None if pad is None else Padding(pad, buckets)
    return Batches(DataSource(data, per_rank, shard), padding)


class Batches:
    """An iterable of this rank's batches, which can save and restore its position. `loader()` returns it.

    It has a `len()`, which is the number of steps in an epoch, and the DataLoader's `dataset`, `sampler`,
    `batch_sampler` and `batch_size`.
    """

    __module__ = "devshim"

    def __init__(self, source: DataSource, padding: Padding | None) -> None:
        context = current_context()
        source.check_world_size(context.world_size)
        self._source = source
        self._padding = padding
        self._reader = IndexedReader(source) if source.is_indexed else StreamReader(source)
        self._was_made_in_solo = context.parent is not None
        self._position = seeding.initial_position(context, source)
        # An epoch inside `solo()` happens on some ranks only, so it must not move the position that all ranks share.
        self._solo_position = Position(self._position.seed)
        # A checkpoint holds rank 0's seed. Another rank with data of its own keeps the seed that the user gave it.
        self._keeps_own_seed = (
            context.rank != 0 and not source.is_split and not seeding.was_drawn_by_spawn(context, self._position.seed)
        )
        self._should_resume = False

    def __getattr__(self, name: str) -> Any:
        if name in ("dataset", "sampler", "batch_sampler", "batch_size"):
            return getattr(self._source.data, name)
        raise AttributeError(f"The loader has no attribute {name!r}. Ask the DataLoader that it was given.")

    @property
    def epoch(self) -> int:
        """The number of epochs that ran to their end. After a resume, loop over `range(batches.epoch, epochs)`."""
        return self._position.epochs_finished

    def state_dict(self) -> dict[str, Any]:
        """Get the position in the data.

        Returns:
            A small dict of plain values.
        """
        return self._position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position. The next epoch carries on at the next unseen sample.

        Args:
            state: What `state_dict()` returned, on any world size.
        """
        own_seed = self._position.seed
        self._position.load_state_dict(state)
        if self._keeps_own_seed:
            self._position.seed = own_seed
        self._should_resume = self._position.current_epoch is not None

    def __len__(self) -> int:
        context = current_context()
        num_shards = context.world_size if self._source.is_split else 1
        if num_shards == 1:
            return len(self._source.data)
        if (num_steps := self._source.num_steps_if_fixed_size(num_shards)) is not None:
            return num_steps
        position = self._position
        number = position.current_epoch.number if position.current_epoch else position.epochs_started
        return self._reader.count_steps(EpochPlan(position.seed, number, context.rank, num_shards))

    def __iter__(self) -> Iterator[Any]:
        context = current_context()
        self._source.check_world_size(context.world_size)
        is_visiting_solo = context.parent is not None and not self._was_made_in_solo
        position = self._solo_position if is_visiting_solo else self._position
        # Ranks that each have their own data don't need to talk about it.
        channel = context.channel if self._source.is_split else SingleRankChannel()
        plan, progress = self._start_epoch(context, channel, position)

        with contextlib.closing(self._reader.read(plan, channel)) as cpu_batches:
            try:
                for batch, num_samples in move_to_device(self._pad(cpu_batches), context):
                    # This comes before the yield, so that a checkpoint saved during the step counts its batch.
                    progress = progress.after_step(num_samples)
                    position.current_epoch = progress
                    position.leftover = None  # The first step has taken it.
                    yield batch
                    end_step(context)
            except TooFewSamples as too_few:
                if plan.skip_samples == 0:
                    raise too_few.as_value_error() from None
                # A resumed epoch has fewer samples left than there are ranks. They join the next epoch's first step.
                position.leftover = progress
        position.current_epoch = None
        position.epochs_finished += 1

    def _pad(self, batches: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
        if self._padding is None:
            return batches
        return (LocalBatch(self._padding(batch), num_samples) for batch, num_samples in batches)

    def _start_epoch(
        self, context: RankContext, channel: ControlChannel, position: Position
    ) -> tuple[EpochPlan, EpochProgress]:
        """Resume the epoch that a checkpoint was saved in, or start a new one. Return its plan and its progress."""
        source = self._source
        resumed = position.current_epoch if self._should_resume and position is self._position else None
        prefetch_steps = _agree_on_epoch(channel, source, position, resumed)
        if resumed is None:
            progress = _start_new_epoch(context, source, position)
        else:
            self._should_resume = False
            progress = resumed
        plan = EpochPlan(
            seed=position.seed,
            number=progress.number,
            rank=context.rank,
            num_shards=channel.world_size,
            prefetch_steps=prefetch_steps,
            calls_set_epoch=progress.calls_set_epoch,
            first_step=progress.steps,
        )
        if source.is_split:
            if position.leftover is not None:
                leftover = position.leftover
                leftover_plan = dataclasses.replace(plan, number=leftover.number, skip_samples=leftover.samples)
                plan = dataclasses.replace(plan, leftover=leftover_plan)
            return dataclasses.replace(plan, skip_samples=progress.samples), progress
        if source.has_distributed_sampler and source.is_indexed and source.fixed_batching:
            # That sampler's ranks take turns over one order, so the count converts to any other world size.
            samples = progress.samples * progress.world_size // context.world_size
            progress = progress._replace(samples=samples, world_size=context.world_size)
            return dataclasses.replace(plan, skip_samples=samples), progress
        return dataclasses.replace(plan, skip_steps=progress.steps), progress


def _agree_on_epoch(
    channel: ControlChannel, source: DataSource, position: Position, resumed: EpochProgress | None
) -> int:
    """Check that the ranks have the same data, and give `position` rank 0's seed and epoch number.

    Return the most steps that any rank's workers prefetch.
    """
    if channel.world_size == 1:
        return source.prefetch_steps

    def combine(values: list[tuple[int, int, int]]) -> tuple[int, int, int]:
        seeds, epochs_started, prefetch_steps = zip(*values)
        return seeds[0], epochs_started[0], max(prefetch_steps)

    start = "starting afresh" if resumed is None else f"resuming after {resumed.samples} samples"
    call = Call("the start of a loader's pass", (*source.describe(), start))
    local_values = (position.seed, position.epochs_started, source.prefetch_steps)
    position.seed, position.epochs_started, prefetch_steps = channel.all_reduce(call, local_values, combine)
    return prefetch_steps


def _start_new_epoch(context: RankContext, source: DataSource, position: Position) -> EpochProgress:
    progress = EpochProgress(
        number=position.epochs_started,
        steps=0,
        samples=0,
        world_size=context.world_size,
        calls_set_epoch=source.set_epoch.is_left_to_devshim(),
    )
    position.epochs_started += 1
    if source.is_data_loader:
        # A plain DataLoader draws one number here. Doing so too keeps later draws, such as dropout's, equal to its.
        torch.empty((), dtype=torch.int64).random_(generator=source.data.generator)
    return progress
