"""`loader`, and the iterable that it returns.

A *global batch* is all the samples of one step, and a *local batch* is one rank's part of it. A *pass* is one iteration
over the loader, and a *sweep* is one trip through the data. A batch gets to the training loop like this:

1. `Batches.__iter__` makes a `PassReader` (`pass_reader.py`). `tracker.py` gives it the `Position` to start from.
2. `sweep.py` starts a new sweep, or repeats the order of a saved one and skips what was seen.
3. A reader yields this rank's local batches on the CPU. For a dataset with indices that is `indexed.py`, where rank 0
   runs the sampler and scatters the indices. For anything else it is `streamed.py`.
4. `padding.py` pads the batch, if that was asked for, and `prefetch.py` moves it to the device.
5. The `PassReader` advances its position, gives the loop the batch, and ends the step when the loop asks for the next.
"""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from .._ops.seed import own_torch_seed
from .._ops.to_device import choose_target
from .._runtime import Call, RankContext, current_context
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loader_workers import follow_new_workers
from .._runtime.loaders import LiveLoaders, SavedLoader
from .._utils.arguments import check_int
from .._utils.errors import CheckpointError
from .._utils.rng import derive_seed
from .._utils.versions import check_state_header
from .generators import GLOBAL_NAMES, select, state_bytes
from .old_states import convert_old_state
from .padding import Padding
from .pass_reader import BatchIterator, LoaderState, PassReader
from .passes import AllPasses
from .plan import cannot_carry_on
from .position import STATE_VERSION, Phase, Position, SavedState
from .source import DataSource
from .sweep import Options, SweepOpener
from .tracker import Tracker


def loader(
    data: Iterable[Any],
    *,
    per_rank: bool = False,
    shard: bool | None = None,
    steps: int | None = None,
    pad: Any = None,
    buckets: Iterable[int] | None = None,
    pad_left: bool = False,
    device: torch.device | str | int | None = None,
) -> "Batches":
    """Wrap a DataLoader, so that it yields this rank's part of each batch, on this rank's device.

    The batches are the DataLoader's own, in its order. Its `batch_size` is the global batch size, which is split over
    the ranks in order. Then each sample comes exactly once in an epoch, and all ranks take the same number of steps.
    `mark_step` is called between batches.

    Args:
        data: A DataLoader, or any other iterable of batches.
        per_rank: Take `batch_size` as each rank's batch size, not the global one.
        shard: True to split each batch over the ranks, and False if `data` is already this rank's own. By default a
            DataLoader is split, unless it has a `DistributedSampler`. On several ranks, anything but a DataLoader over
            a dataset with indices needs an explicit value.
        steps: Make each pass this many steps long. The data goes on where the last training pass stopped, and starts
            over in a new order when it runs out. Unlike `islice` and `cycle`, this resumes exactly.
        pad: The value to pad each field of a batch with, such as `{"input_ids": 0, "labels": -100}`. Padding lengths
            to a few sizes lets XLA compile few graphs.
        buckets: The lengths to pad to. The default is the powers of two from 8.
        pad_left: Pad on the left, as the prompts of a language model's `generate` need.
        device: Where to put the batches, for a library whose users name a device. The default is this rank's.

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
    if pad is None and (buckets is not None or pad_left):
        name = "pad_left" if pad_left else "buckets"
        raise ValueError(f"{name}= needs pad=, which gives each field's fill value: pad={{'input_ids': 0}}.")
    padding = None if pad is None else Padding(pad, buckets, bool(pad_left))
    if device is not None:
        choose_target(current_context(), device)
    if steps is not None:
        steps = check_int(steps, "steps", 1)
    if TOOL_HOOKS.on_loader:
        TOOL_HOOKS.on_loader(data, per_rank, shard)
    return Batches(Options(data, per_rank, shard, steps, padding, device))


class Batches(SavedLoader):
    """An iterable of this rank's batches, which can save and restore its position. `loader()` returns it.

    It has a `len()`, which is the number of steps in a pass. The DataLoader's attributes, such as `dataset` and
    `collate_fn`, can be read and set through it.
    """

    __module__ = "devshim"

    def __init__(self, options: Options, copied: SavedState | None = None) -> None:
        context = current_context()
        opener = SweepOpener(options)
        opener.source.check_world_size(context.world_size)
        if opener.source.num_workers or not opener.source.is_data_loader:
            follow_new_workers()
        seed = _choose_seed(context, opener.source)
        opener.adopt_history(seed)

        def make_state(position: Position) -> LoaderState:
            tracker = Tracker(context, position, options.steps is not None, not opener.source.is_iterator)
            return LoaderState(opener, tracker, seed)

        self._options = options
        self._state = make_state(Position(sweeps=opener.history.sweeps))
        # A pass inside `solo()` happens on some ranks only, so it must not move the position that all ranks share.
        self._solo_state = self._state if context.parent is not None else make_state(Position())
        context.state(LiveLoaders).loaders.add(self)
        if copied is not None:
            self._take_position(copied._replace(generators=None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._options.data, name):
            raise AttributeError(f"Neither the loader nor the data that it was given has an attribute {name!r}.")
        return getattr(self._options.data, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = not name.startswith("_") and not hasattr(Batches, name) and hasattr(self._options.data, name)
        if is_setting:
            setattr(self._options.data, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        state = self._describe()
        return Batches, (self._options, state if state.orders_drawn else None)

    def _state_for(self, context: RankContext) -> LoaderState:
        return self._state if context.parent is None else self._solo_state

    @property
    def epoch(self) -> int:
        """The number of training passes that are over. After a resume, loop over `range(batches.epoch, epochs)`."""
        self._state.tracker.watch.was_epoch_read = True
        return self._state.tracker.current()[0]

    @property
    def step(self) -> int:
        """The number of the current batch in its pass, from 0. Unlike `enumerate`'s, it is right after a resume."""
        return self._state_for(current_context()).tracker.step

    def __len__(self) -> int:
        num_steps = self._options.steps
        if num_steps is None:
            context = current_context()
            state = self._state_for(context)
            num_steps = state.opener.count_steps(context, is_in_pass=state.tracker.has_open_pass())
            if context.world_size > 1:
                num_steps = state.tracker.correct_length(num_steps)
        return min(num_steps, TOOL_HOOKS.max_steps_per_pass or num_steps)

    def __bool__(self) -> bool:
        """Unlike `len()`, this works for a stream."""
        return self._state.opener.source.num_batches() != 0

    def __iter__(self) -> Iterator[Any]:
        context = current_context()
        return BatchIterator(PassReader(context, self._state_for(context)), self.__len__)

    def state_dict(self) -> dict[str, Any]:
        """Get the position in the data.

        Returns:
            A small dict of plain values.

        Raises:
            CheckpointError: The program uses this loader in a way that could not be resumed exactly.
        """
        self._state.tracker.note_save()
        self._state.tracker.watch.refuse_if_inexact()
        return self._describe().to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position, and the generators that shuffle. Training carries on at the next unseen sample.

        Args:
            state: What `state_dict()` returned, on any world size.
        """
        saved = self._read_state(state)
        self._state.tracker.watch.is_saved = True
        self._state.opener.generators.set_states(saved.generators or {})
        self._take_position(saved)

    def _describe(self) -> SavedState:
        state = self._state
        saved = SavedState(state.seed, state.orders_drawn, generators=state.opener.generator_states())
        return state.tracker.describe(saved._replace(rank=current_context().rank))

    def _read_state(self, state: dict[str, Any]) -> SavedState:
        """Return this rank's part of a saved state, or raise if it can't be used."""
        check_state_header(state, "loader", STATE_VERSION)
        context = current_context()
        source = self._state.opener.source
        is_own = len(state.get("ranks", ())) == context.world_size
        state = state["ranks"][context.rank] if is_own else state
        if state["version"] < STATE_VERSION:
            if source.is_split or context.rank == 0:
                return convert_old_state(state, 0, None)
            own_seeds = [*(generator.initial_seed() for generator in source.torch_generators), own_torch_seed(context)]
            return convert_old_state(state, context.rank, None if is_own else own_seeds[0])

        saved = SavedState.from_dict(state)
        if saved.refusal is not None:
            raise CheckpointError(f"{saved.refusal} To load the rest, leave the loader out of what you pass to load().")
        if saved.rank == context.rank:
            return saved
        sweep = saved.position.sweep
        if sweep is not None and not (source.is_split or source.has_distributed_sampler):
            if sweep.world_size == context.world_size:
                raise cannot_carry_on(
                    f"rank {context.rank} has data of its own, and this is the position of rank {saved.rank}. Pass the "
                    "loader itself to save(), and not its state_dict()"
                )
        elif sweep is not None and not source.is_split:
            saved = saved._replace(position=saved.position._replace(sweep=sweep._replace(check=None)))
        states = saved.generators or {}
        shared = state.get("shared_generators", states.keys() - {"torch"})
        return saved._replace(generators=select(states, shared))

    def _take_position(self, saved: SavedState) -> None:
        state = self._state
        state.paused = None
        state.seed, state.orders_drawn = saved.seed, saved.orders_drawn
        state.opener.drawn.update((saved.generators or {}).keys() & GLOBAL_NAMES)
        state.opener.history.has_begun_a_pass |= saved.orders_drawn > 0
        state.tracker.restore(saved)

    def _may_count_a_save(self) -> bool:
        return self._state.tracker.may_count_a_save()

    def _note_save(self) -> None:
        self._state.tracker.note_save()

    def _is_awaited(self) -> bool:
        resume = self._state.tracker.resume
        return resume is not None and resume.is_awaited and not resume.has_trained_since

    def _is_in_last_batch(self) -> bool:
        return self._state.tracker.current()[1] is Phase.LAST_BATCH

    def _state_dict_of_all_ranks(self) -> dict[str, Any]:
        context = current_context()
        self._note_save()
        states = context.channel.all_gather(Call("the loader's state, for save()"), self._describe().to_dict())
        first = states[0]
        if context.world_size == 1:
            return first
        if not self._state.opener.source.is_split:
            return first | {"ranks": states}
        generators = first["generators"].items()
        shared = [name for name, value in generators if all(each["generators"].get(name) == value for each in states)]
        return first | {"shared_generators": shared}

    def _streams_to_skip(self, state: dict[str, Any]) -> list[Any]:
        sweep = self._read_state(state).position.sweep
        return self._state.opener.source.streams() if sweep is not None and sweep.steps else []

    def _back_up(self) -> Callable[[], None]:
        state = self._state
        parts = [(part, dict(vars(part))) for part in (state, state.tracker, state.tracker.watch)]
        rewind = state.rewinder()

        def undo() -> None:
            for part, attributes in parts:
                vars(part).update(attributes)
            rewind()

        return undo


@dataclasses.dataclass
class _LatestSeed:
    key: object = None
    num_uses: int = 0


def _choose_seed(context: RankContext, source: DataSource) -> int:
    """Return a seed for a dataset's draws. It follows from the generator's state, but takes no number from it."""
    state = zlib.crc32(state_bytes([*source.torch_generators, torch.default_generator][0]))
    # Loaders that are made one after the other find the same state, and must not draw the same numbers.
    key = state, context.state(AllPasses).num_begun
    latest = context.state(_LatestSeed)
    latest.num_uses = latest.num_uses + 1 if latest.key == key else 0
    latest.key = key
    return derive_seed(state, latest.num_uses)
