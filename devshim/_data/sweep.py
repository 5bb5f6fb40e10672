"""Starts or resumes one sweep through the data, and yields its local batches on this rank's device."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from .._runtime import Call, RankContext
from .._runtime.control import ControlChannel, SingleRankChannel
from .._runtime.control.messages import PEEKING
from .._utils.rng import ForkedRNG
from .indexed import IndexedReader
from .padding import Padding
from .plan import LocalBatch, SweepPlan
from .position import Position, SweepProgress
from .prefetch import move_to_device
from .set_epoch import SetEpochCaller
from .source import DataSource
from .streamed import StreamReader

Sweep = Generator[LocalBatch, None, None]


class SweepOpener:
    """Opens the sweeps of one loader. The arguments are those of `loader`, and `warn` shows a warning once."""

    def __init__(
        self, data: Any, per_rank: bool, shard: bool | None, padding: Padding | None, warn: Callable[[str], None]
    ) -> None:
        self.set_epoch = SetEpochCaller()
        self._shard = shard
        self._padding = padding
        self._warn = warn
        self.source = DataSource(data, per_rank, shard, self.set_epoch)
        self._reader = self._make_reader(self.source)

    def _make_reader(self, source: DataSource) -> IndexedReader | StreamReader:
        return IndexedReader(source, self._warn) if source.is_indexed else StreamReader(source, self._warn)

    def refresh(self, *, subclass_as_stream: bool = False) -> DataSource:
        """Look at the data again, since its settings may have changed. Persistent workers stay if they haven't."""
        old = self.source
        new = DataSource(old.data, old.per_rank, self._shard, self.set_epoch, subclass_as_stream=subclass_as_stream)
        if not new.has_settings_of(old):
            self.source = new
            self._reader = self._make_reader(new)
        return self.source

    def count_steps(self, context: RankContext, seed: int, number: int) -> int:
        """Return the length of the sweep with this seed and number."""
        source = self.source
        num_shards = context.world_size if source.is_split else 1
        if source.min_step_size(num_shards) == 1:
            return len(source.data)
        if (num_steps := source.num_steps_if_fixed_size(num_shards)) is not None:
            return num_steps
        return self._reader.count_steps(SweepPlan(seed, number, context.rank, num_shards))

    def open(self, context: RankContext, position: Position, *, always_sets_epoch: bool) -> tuple[Position, Sweep]:
        """Carry on with `position.sweep`, or start a new sweep if it has none. All ranks must call this.

        Args:
            context: This rank's context.
            position: Where to start.
            always_sets_epoch: Whether a new sweep calls the sampler's `set_epoch` even if the user has.

        Returns:
            The position with its sweep, and that sweep's remaining batches.
        """
        source = self.refresh(subclass_as_stream=position.sweep is not None and position.sweep.began_in_version_1)
        source.check_world_size(context.world_size)
        # Ranks that each have their own data don't need to talk about it.
        channel = context.channel if source.is_split else SingleRankChannel()
        position, prefetch_steps = _agree_on_sweep(channel, source, position)
        if position.sweep is None:
            is_side_pass = position.sweeps_started < 0
            if source.is_data_loader and not position.has_drawn and not is_side_pass:
                _draw_like_data_loader(source.data.generator)
            position = _start_sweep(context, source, position, always_sets_epoch)
        position, plan = _plan_sweep(context, channel, source, position, prefetch_steps)
        return position, _read(context, source, self._reader.read(plan, channel), self._padding)


def _agree_on_sweep(channel: ControlChannel, source: DataSource, position: Position) -> tuple[Position, int]:
    """Check that the ranks have the same data and settings.

    Return the position with rank 0's seed and number, and the most steps that any rank's workers prefetch.
    """
    if channel.world_size == 1:
        return position, source.prefetch_steps

    def combine(values: list[tuple[int, int, int]]) -> tuple[int, int, int]:
        seeds, sweeps_started, prefetch_steps = zip(*values)
        return seeds[0], sweeps_started[0], max(prefetch_steps)

    if position.sweep is not None:
        start = f"resuming after {position.sweep.samples} samples"
    elif position.sweeps_started < 0:
        start = PEEKING
    else:
        start = "starting afresh"
    call = Call("the start of a loader's pass", (*source.describe(), start))
    local_values = (position.seed, position.sweeps_started, source.prefetch_steps)
    seed, sweeps_started, prefetch_steps = channel.all_reduce(call, local_values, combine)
    return position._replace(seed=seed, sweeps_started=sweeps_started), prefetch_steps


def _start_sweep(context: RankContext, source: DataSource, position: Position, always_sets_epoch: bool) -> Position:
    progress = SweepProgress(
        number=position.sweeps_started,
        steps=0,
        samples=0,
        world_size=context.world_size,
        calls_set_epoch=always_sets_epoch or source.is_set_epoch_left_to_devshim(),
        dataset_length=source.dataset_length(),
    )
    return position._replace(sweep=progress, sweeps_started=position.sweeps_started + 1, has_drawn=False)


def _draw_like_data_loader(generator: torch.Generator | None) -> None:
    """A plain DataLoader draws one number for each pass. Doing so too keeps later draws, such as dropout's, equal."""
    device = "cpu" if generator is None else generator.device
    with ForkedRNG.lock:
        torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)


def _plan_sweep(
    context: RankContext, channel: ControlChannel, source: DataSource, position: Position, prefetch_steps: int
) -> tuple[Position, SweepPlan]:
    progress = position.sweep
    assert progress is not None
    plan = SweepPlan(
        seed=position.seed,
        number=progress.number,
        rank=context.rank,
        num_shards=channel.world_size,
        prefetch_steps=prefetch_steps,
        calls_set_epoch=progress.calls_set_epoch,
        first_step=progress.steps,
    )
    if source.is_split:
        if (leftover := position.leftover) is not None:
            leftover_plan = dataclasses.replace(
                plan, number=leftover.number, calls_set_epoch=leftover.calls_set_epoch, skip_samples=leftover.samples
            )
            plan = dataclasses.replace(plan, leftover=leftover_plan)
        return position, dataclasses.replace(plan, skip_samples=progress.samples)
    if source.has_distributed_sampler and source.is_indexed and source.fixed_batching:
        # That sampler's ranks take turns over one order, so the count converts to any other world size.
        samples = progress.samples * progress.world_size // context.world_size
        progress = progress._replace(samples=samples, world_size=context.world_size)
        return position._replace(sweep=progress), dataclasses.replace(plan, skip_samples=samples)
    return position, dataclasses.replace(plan, skip_steps=progress.steps)


def _read(context: RankContext, source: DataSource, cpu_batches: Sweep, padding: Padding | None) -> Sweep:
    with contextlib.closing(cpu_batches):
        padded = cpu_batches if padding is None else _pad(cpu_batches, padding)
        # Without workers, the loop may steer what is read next, so nothing is read before the loop asks for it.
        yield from move_to_device(
            padded, context, reads_ahead=source.num_workers > 0, are_freshly_pinned=source.pins_each_batch_anew()
        )


def _pad(batches: Iterator[LocalBatch], padding: Padding) -> Iterator[LocalBatch]:
    for local in batches:
        yield local if local.error is not None else local._replace(batch=padding(local.batch))
