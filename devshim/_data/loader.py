"""`loader`, and the iterable that it returns.

A *global batch* is all the samples of one step, and a *local batch* is one rank's part of it. A *pass* is one iteration
over the loader, and a *sweep* is one trip through the data. A batch gets to the training loop like this:

1. `Batches.__iter__` makes a `Pass` (`passes.py`). `tracker.py` gives it the `Position` to start from.
2. `sweep.py` turns that position into a `SweepPlan`: the seed, the sweep's number, and what to skip.
3. A reader yields this rank's local batches on the CPU. For a dataset with indices that is `indexed.py`, where rank 0
   runs the sampler and scatters the indices. For anything else it is `streamed.py`.
4. `padding.py` pads the batch, if that was asked for, and `prefetch.py` moves it to the device.
5. The `Pass` advances the position, gives the loop the batch, and ends the step when the loop asks for the next.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from .._runtime import Call, RankContext, current_context
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loaders import SavedLoader
from .._utils import compat
from .._utils.arguments import check_int
from .._utils.frames import warn
from . import seeding
from .call_site import CallSite
from .padding import Padding
from .passes import BatchIterator, LoaderState, Pass
from .position import Phase, Position
from .sweep import SweepOpener
from .tracker import PositionTracker


def loader(
    data: Iterable[Any],
    *,
    per_rank: bool = False,
    shard: bool | None = None,
    steps: int | None = None,
    pad: Any = None,
    buckets: Iterable[int] | None = None,
) -> "Batches":
    """Wrap a DataLoader, so that it yields this rank's part of each batch, on this rank's device.

    The DataLoader's `batch_size` is the global batch size, which is split over the ranks in order. Then each sample
    comes exactly once in an epoch, and all ranks take the same number of steps. `mark_step` is called between batches.

    Args:
        data: A DataLoader, or any other iterable of batches.
        per_rank: Take `batch_size` as each rank's batch size, not the global one.
        shard: True to split each batch over the ranks, and False if `data` is already this rank's own. By default a
            DataLoader is split, unless it has a `DistributedSampler`. On several ranks, anything but a DataLoader over
            a dataset with indices needs an explicit value.
        steps: Make each pass this many steps long. The data goes on where the last pass stopped, and starts over in a
            new order when it runs out. Unlike `islice` and `cycle`, this resumes exactly.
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
    if steps is not None:
        steps = check_int(steps, "steps", 1)
    if TOOL_HOOKS.on_loader:
        TOOL_HOOKS.on_loader(data, per_rank, shard)
    return Batches(_Arguments(data, per_rank, shard, steps, padding))


@dataclasses.dataclass(frozen=True)
class _Arguments:
    data: Any
    per_rank: bool
    shard: bool | None
    steps: int | None
    padding: Padding | None


class _WarnOnce:
    """Shows each of one loader's warnings once, on rank 0."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._shown and current_context().outside_solo.rank == 0:
            self._shown.add(message)
            warn(message)


class Batches(SavedLoader):
    """An iterable of this rank's batches, which can save and restore its position. `loader()` returns it.

    It has a `len()`, which is the number of steps in a pass. The DataLoader's attributes, such as `dataset` and
    `collate_fn`, can be read and set through it.
    """

    __module__ = "devshim"

    def __init__(self, arguments: _Arguments, position: Position | None = None) -> None:
        context = current_context()
        warn_once = _WarnOnce()
        opener = SweepOpener(arguments.data, arguments.per_rank, arguments.shard, arguments.padding, warn_once)
        opener.source.check_world_size(context.world_size)
        position = position or seeding.initial_position(context, opener.source, opener.set_epoch)

        def make_state(position: Position) -> LoaderState:
            keeps_sweep = arguments.steps is not None
            tracker = PositionTracker(position, keeps_sweep, not opener.source.is_iterator, warn_once)
            return LoaderState(opener, tracker, arguments.steps, warn_once)

        self._arguments = arguments
        self._state = make_state(position)
        # A pass inside `solo()` happens on some ranks only, so it must not move the position that all ranks share.
        self._solo_state = self._state if context.parent is not None else make_state(Position(position.seed))
        # Given only rank 0's state, another rank with data of its own keeps the seed that the user gave it.
        self._has_own_data = context.rank != 0 and not opener.source.is_split
        self._has_own_seed = bool(opener.source.generators) or not seeding.was_drawn_by_spawn(context)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._arguments.data, name):
            raise AttributeError(f"Neither the loader nor the data that it was given has an attribute {name!r}.")
        return getattr(self._arguments.data, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = not name.startswith("_") and not hasattr(Batches, name) and hasattr(self._arguments.data, name)
        if is_setting:
            setattr(self._arguments.data, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        tracker = self._state.tracker
        return _rebuild, (self._arguments, tracker.position_without_look(), tracker.is_resuming)

    def _state_for(self, context: RankContext) -> LoaderState:
        return self._state if context.parent is None else self._solo_state

    @property
    def epoch(self) -> int:
        """The number of passes that ran to their end. After a resume, loop over `range(batches.epoch, epochs)`."""
        return self._state.tracker.read_epoch()

    @property
    def step(self) -> int:
        """The number of the current batch in its pass, from 0. Unlike `enumerate`'s, it is right after a resume."""
        return self._state_for(current_context()).tracker.step

    def state_dict(self) -> dict[str, Any]:
        """Get the position in the data.

        Returns:
            A small dict of plain values.
        """
        return self._state.tracker.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position. The next pass carries on at the next unseen sample.

        Args:
            state: What `state_dict()` returned, on any world size.
        """
        position = Position.from_state(state)
        context = current_context()
        if len(state.get("ranks", ())) == context.world_size:
            state = state["ranks"][context.rank]
            position = Position.from_state(state)
        elif self._has_own_data:
            position = self._adapt_position_of_rank_zero(position)
        self._state.load(position, state.get("side_passes", 0))

    def _adapt_position_of_rank_zero(self, position: Position) -> Position:
        if self._has_own_seed:
            position = position._replace(seed=self._state.tracker.position.seed)
        if position.sweep is not None:
            position = position._replace(sweep=position.sweep._replace(dataset_length=None))
        return position

    def _is_in_last_batch(self) -> bool:
        return self._state.tracker.position_without_look().phase is Phase.LAST_BATCH

    def _state_dict_of_all_ranks(self) -> dict[str, Any]:
        context = current_context()
        states = context.channel.all_gather(Call("the loader's state, for save()"), self.state_dict())
        if context.world_size == 1 or self._state.opener.source.is_split:
            return states[0]
        return states[0] | {"ranks": states}

    def _streams_to_skip(self, state: dict[str, Any]) -> list[Any]:
        sweep = Position.from_state(state).sweep
        return self._state.opener.source.streams() if sweep is not None and sweep.steps else []

    def __len__(self) -> int:
        num_steps = self._count_steps()
        return min(num_steps, TOOL_HOOKS.max_steps_per_pass or num_steps)

    def _count_steps(self) -> int:
        if self._arguments.steps is not None:
            return self._arguments.steps
        context = current_context()
        state = self._state_for(context)
        if not state.tracker.has_open_pass:
            state.opener.refresh()
        return state.opener.count_steps(context, state.tracker.position.seed, state.tracker.upcoming_sweep_number())

    def __bool__(self) -> bool:
        """Unlike `len()`, this works for a stream."""
        return self._state.opener.source.num_batches() != 0

    def __iter__(self) -> Iterator[Any]:
        context = current_context()
        current_pass = Pass(context, self._state_for(context), CallSite.of(compat.caller_frame()))
        return BatchIterator(current_pass, self.__len__)


def _rebuild(arguments: _Arguments, position: Position, is_resuming: bool) -> Batches:
    batches = Batches(arguments, position)
    if is_resuming:
        batches.load_state_dict(position.to_state() | {"side_passes": 0})
    return batches
