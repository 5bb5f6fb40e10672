"""Starts or resumes one sweep through the data, and gives its local batches on this rank's device."""

import contextlib
import dataclasses
import weakref
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch

from .._ops.to_device import choose_target
from .._runtime import Call, RankContext
from .._runtime.control import SingleRankChannel
from .._runtime.control.messages import START_OF_PASS
from .._runtime.hooks import TOOL_HOOKS
from .._utils import compat
from .._utils.rng import derive_seed
from .generators import GLOBAL_NAMES, DrawRecord, GeneratorSet, States, select
from .indexed import IndexedData
from .padding import Padding
from .plan import LocalBatch, SweepPlan, SweepReader, cannot_carry_on
from .position import Position, SweepProgress
from .prefetch import move_to_device
from .set_epoch import SetEpochCaller
from .source import DataSource
from .streamed import StreamedData


class Options(NamedTuple):
    """The arguments of `loader`."""

    data: Any
    per_rank: bool
    shard: bool | None
    steps: int | None
    padding: Padding | None
    device: torch.device | str | int | None


@dataclasses.dataclass
class _History:
    """What loaders have done with one DataLoader. A loop may wrap it anew for each epoch."""

    first_seed: int
    has_begun_a_pass: bool = False
    sweeps: int = 0  # As in `Position`.
    last_epoch_set: int = 0


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


class Sweep:
    """An open sweep. `progress` covers the batches that it has given."""

    def __init__(
        self, reader: SweepReader, progress: SweepProgress, batches: Generator[LocalBatch, None, None]
    ) -> None:
        self.progress = progress
        self._reader = reader
        self._batches = batches
        self._first_step = progress.steps

    def next_batch(self) -> LocalBatch | None:
        progress = self.progress
        self._reader.prepare(progress.steps - self._first_step + 1)
        if (local := next(self._batches, None)) is not None:
            samples = progress.samples + local.advance
            self.progress = progress._replace(steps=progress.steps + 1, samples=samples, check=local.check)
        return local

    def is_at_end(self) -> bool | None:
        return self._reader.is_at_end(self.progress)

    def close(self) -> None:
        self._batches.close()


class SweepOpener:
    """Opens the sweeps of one loader."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.source = DataSource(options.data, options.per_rank, options.shard)
        self.generators = GeneratorSet(self.source.generators)
        self.drawn: set[str] = set()  # The global generators that its orders have drawn from.
        self.history = _History(first_seed=0)
        self._set_epoch = SetEpochCaller(self.source.set_epoch_targets)
        self._data = self._prepare_data()
        self._num_steps: int | None = None

    def adopt_history(self, seed: int) -> None:
        """Carry on from the last loader of this DataLoader, unless the same seed shows that the program starts over."""
        if not self.source.is_data_loader:
            return
        earlier = _histories.get(self.source.data)
        self.history = _History(seed, compat.has_persistent_workers(self.source.data))
        if earlier is not None and earlier.first_seed != seed:
            self.history = earlier
        elif earlier is not None:
            self.history.last_epoch_set = earlier.last_epoch_set
        _histories[self.source.data] = self.history
        self._set_epoch.expect(self.history.last_epoch_set)

    def _prepare_data(self) -> IndexedData | StreamedData:
        return (IndexedData if self.source.is_indexed else StreamedData)(self.source, self.generators, self._set_epoch)

    def refresh(self, *, subclass_as_stream: bool = False) -> DataSource:
        """Look at the data again, since its settings may have changed. Persistent workers stay if they haven't."""
        options = self.options
        new = DataSource(options.data, options.per_rank, options.shard, subclass_as_stream)
        if not new.has_settings_of(self.source):
            self.source = new
            self.generators = GeneratorSet(new.generators)
            if not self._set_epoch.has_targets(new.set_epoch_targets):
                self._set_epoch = SetEpochCaller(new.set_epoch_targets)
            self._data = self._prepare_data()
            self._num_steps = None
        return self.source

    def generator_states(self) -> States:
        """Return the states of the generators that decide the next orders."""
        return select(self.generators.get_states(), [*sorted(self.drawn), *self.generators.other_names])

    def count_steps(self, context: RankContext, *, is_in_pass: bool) -> int:
        """Return the length of a sweep. For a batch sampler on several ranks, that takes a trial run."""
        source = self.source if is_in_pass else self.refresh()
        num_shards = context.world_size if source.is_split else 1
        if source.min_step_size(num_shards) == 1:
            return len(source.data)
        if (num_steps := source.num_steps_if_fixed_size(num_shards)) is not None:
            return num_steps
        if self._num_steps is None or not is_in_pass:
            self._num_steps = self._data.count_steps(num_shards)
        return self._num_steps

    def start(self, context: RankContext, position: Position, seed: int, *, sets_epoch: bool) -> Sweep:
        """Start a new sweep, as `iter` does on the plain DataLoader. All ranks must call this."""
        source = self.refresh()
        keeps_workers = source.is_data_loader and source.data.persistent_workers and self.history.has_begun_a_pass
        self.history.has_begun_a_pass = True
        if sets_epoch:
            self.history.last_epoch_set = position.sweeps
        progress = SweepProgress(
            seed=seed if source.is_split else derive_seed(seed, context.rank),
            draws=DrawRecord(),
            epochs=self._set_epoch.start_sweep(position.sweeps if sets_epoch else None),
            dataset_length=source.dataset_length(),
            world_size=context.world_size,
            draws_worker_seed=not keeps_workers,
        )
        return self._open(context, progress, position.leftover, is_new=True)

    def resume(self, context: RankContext, position: Position) -> Sweep:
        """Repeat the order of `position.sweep`, and go on where it was. All ranks must call this."""
        progress = position.sweep
        assert progress is not None
        source = self.refresh(subclass_as_stream=progress.began_in_version_1)
        if progress.dataset_length not in (None, length := source.dataset_length()):
            raise cannot_carry_on(f"its dataset had {progress.dataset_length} samples, and now has {length}")
        return self._open(context, progress.detached(), position.leftover, is_new=False)

    def _open(
        self, context: RankContext, progress: SweepProgress, leftover: SweepProgress | None, is_new: bool
    ) -> Sweep:
        source = self.source
        source.check_world_size(context.world_size)
        # Ranks that each have their own data don't need to talk about it.
        channel = context.channel if source.is_split else SingleRankChannel()
        plan = self._agree(context, SweepPlan(progress, is_new, context.rank, channel, source.prefetch_steps))
        if source.is_split:
            last_step = None if self.options.steps else TOOL_HOOKS.max_steps_per_pass
            plan = dataclasses.replace(plan, skip_samples=progress.samples, leftover=leftover, last_step=last_step)
        elif source.is_indexed:
            plan = _plan_for_own_indices(context, source, plan)
        else:
            plan = dataclasses.replace(plan, skip_steps=progress.steps)
        reader = self._data.open(plan, self.drawn)
        reader.prepare(0)
        return Sweep(reader, plan.progress, _read(context, source, reader, self.options))

    def _agree(self, context: RankContext, plan: SweepPlan) -> SweepPlan:
        """Check that the ranks have the same data and settings, and take rank 0's seed."""
        channel = plan.channel
        if channel.world_size == 1:
            return plan
        start = "starting afresh" if plan.is_new else f"resuming after {plan.progress.samples} samples"
        digests = {name: derive_seed(state) for name, state in self.generators.get_states().items()}
        call = Call(START_OF_PASS, (*self.source.describe(), start))
        seed, digests_of_rank_0, prefetch_steps = channel.all_reduce(
            call, (plan.progress.seed, digests, plan.prefetch_steps), _first_and_most
        )
        shared = frozenset(name for name, _ in digests.items() & digests_of_rank_0.items())
        if context.rank_info.shares_process:  # Setting these would undo what another replica thread has drawn since.
            shared = shared.difference(GLOBAL_NAMES)
        progress = plan.progress._replace(seed=seed)
        return dataclasses.replace(plan, progress=progress, prefetch_steps=prefetch_steps, shared_generators=shared)


def _first_and_most(values: list[tuple[int, dict[str, int], int]]) -> tuple[int, dict[str, int], int]:
    seeds, digests, prefetch_steps = zip(*values)
    return seeds[0], digests[0], max(prefetch_steps)


def _plan_for_own_indices(context: RankContext, source: DataSource, plan: SweepPlan) -> SweepPlan:
    progress = plan.progress
    if source.has_distributed_sampler and source.fixed_batching and progress.world_size != context.world_size:
        # That sampler's ranks take turns over one order, so the count converts to any other world size.
        samples = progress.samples * progress.world_size // context.world_size
        progress = progress._replace(samples=samples, world_size=context.world_size, check=None)
    return dataclasses.replace(plan, progress=progress, skip_samples=progress.samples)


def _read(
    context: RankContext, source: DataSource, reader: SweepReader, options: Options
) -> Generator[LocalBatch, None, None]:
    cpu_batches: Any = reader.batches()
    with contextlib.closing(cpu_batches):
        padded = cpu_batches if options.padding is None else _pad(cpu_batches, options.padding)
        target = choose_target(context, options.device)
        # A batch is read early only if the workers have it in hand anyway, and another behind it.
        reads_ahead = source.prefetch_steps > 1
        yield from move_to_device(
            padded, target, reads_ahead=reads_ahead, are_freshly_pinned=source.pins_each_batch_anew()
        )


def _pad(batches: Iterator[LocalBatch], padding: Padding) -> Iterator[LocalBatch]:
    for local in batches:
        yield local if local.error is not None else local._replace(batch=padding(local.batch))
