"""Chooses a new loader's seed and first sweep."""

import dataclasses
import weakref
import zlib
from typing import Any, NamedTuple

import torch

from .._ops.seed import SeedHistory, guess_rank_zero_seed
from .._runtime import RankContext
from .._utils import compat
from .._utils.rng import derive_seed
from .._utils.tensors import as_pickle_buffer
from .position import Position
from .set_epoch import SetEpochCaller
from .source import DataSource


class _Wrapping(NamedTuple):
    """The calls of `loader` on one DataLoader since the program was last seeded."""

    first_seed: int
    last_epochs_set: dict[int, int]


@dataclasses.dataclass
class _Wrappings:
    by_data_loader: "weakref.WeakKeyDictionary[Any, _Wrapping]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


def initial_position(context: RankContext, source: DataSource, set_epoch: SetEpochCaller) -> Position:
    seed = _draw_seed(source.generators[0]) if source.generators else _draw_from_default_generator(context)
    if not source.is_data_loader:
        return Position(seed)
    # A DistributedSampler's order depends on its epoch alone. With `for batch in devshim.loader(data)` inside the
    # epoch loop, each new loader must therefore carry on with the last one's number.
    wrappings = context.state(_Wrappings).by_data_loader
    earlier = wrappings.get(source.data)
    if earlier is not None:
        set_epoch.last_epochs_set = earlier.last_epochs_set
    if earlier is None or earlier.first_seed == seed:  # The same seed means that the program was seeded again.
        wrappings[source.data] = _Wrapping(seed, set_epoch.last_epochs_set)
        return Position(seed)
    return Position(seed, sweeps_started=max(earlier.last_epochs_set.values(), default=-1) + 1)


def was_drawn_by_spawn(context: RankContext) -> bool:
    """Whether this rank's generators are as `spawn` seeded them, so that the next run may have other seeds."""
    last_call = context.state(SeedHistory).last_call
    if last_call is None or not last_call.was_drawn_by_spawn:
        return False
    return last_call.shared_seed == guess_rank_zero_seed(context)


def _draw_from_default_generator(context: RankContext) -> int:
    """The loaders that a program makes at its start get seeds that every rank can work out, on any world size."""
    last_call = context.state(SeedHistory).last_call
    if last_call is None or last_call.has_run_since or last_call.shared_seed != guess_rank_zero_seed(context):
        return _draw_seed(torch.default_generator)
    last_call.num_loaders += 1
    compat.mark_generator(torch.default_generator)
    if last_call.num_loaders == 1:
        return last_call.shared_seed
    return derive_seed(last_call.shared_seed, "loader", last_call.num_loaders)


def _draw_seed(generator: torch.Generator) -> int:
    """Return a seed that follows from the generator's state, and that the next call won't return again.

    It takes no number from the generator, since a plain DataLoader takes none when it is made. So weights and dropout
    masks stay those of the plain program.
    """
    if generator.device.type != "cpu":
        return int(torch.randint(2**62, (), generator=generator, device=generator.device))
    state = generator.get_state()
    compat.mark_generator(generator)
    if torch.equal(state, torch.Generator().manual_seed(generator.initial_seed()).get_state()):
        return generator.initial_seed()
    return derive_seed(generator.initial_seed(), zlib.crc32(as_pickle_buffer(state)))
