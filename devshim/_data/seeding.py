"""Chooses a new loader's seed and first epoch."""

import dataclasses
import weakref
from typing import Any, NamedTuple

import torch

from .._ops.seed import SeedCall, SeedHistory, guess_rank_zero_seed
from .._runtime import RankContext
from .position import Position
from .source import DataSource


class _Wrapping(NamedTuple):
    """An earlier call of `loader` on a DataLoader."""

    seed_call: SeedCall | None
    seed: int
    generator_state: torch.Tensor  # When it was first wrapped after that seeding.
    position: Position
    last_epochs_set: dict[int, int]


@dataclasses.dataclass
class _Wrappings:
    """One rank's latest wrapping of each DataLoader."""

    by_data_loader: "weakref.WeakKeyDictionary[Any, _Wrapping]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


def initial_position(context: RankContext, source: DataSource) -> Position:
    """Return a new loader's position. Its seed is the DataLoader's generator's, or else rank 0's torch seed."""
    seed = source.generators[0].initial_seed() if source.generators else guess_rank_zero_seed(context)
    position = Position(seed)
    if source.is_data_loader:
        _continue_from_earlier_wrapping(context, source, position)
    return position


def was_drawn_by_spawn(context: RankContext, seed: int) -> bool:
    """Whether `seed` is the one that `spawn` drew for this run, and so not the user's choice."""
    last_call = context.state(SeedHistory).last_call
    return last_call is not None and last_call.was_drawn_by_spawn and last_call.shared_seed == seed


def _continue_from_earlier_wrapping(context: RankContext, source: DataSource, position: Position) -> None:
    """Keep `for batch in devshim.loader(data)`, written inside the epoch loop, from repeating epoch 0's order.

    The new loader carries on with the earlier one's epoch number, unless the program has seeded again since.
    """
    wrappings = context.state(_Wrappings).by_data_loader
    seed_call = context.state(SeedHistory).last_call
    generator = source.generators[0] if source.generators else torch.default_generator
    generator_state = generator.get_state()
    if earlier := wrappings.get(source.data):
        source.set_epoch.last_epochs_set = earlier.last_epochs_set
        # Every epoch draws from the generator, so finding it in its old state means that it was seeded again.
        was_seeded_again = (
            seed_call is not earlier.seed_call
            or position.seed != earlier.seed
            or torch.equal(generator_state, earlier.generator_state)
        )
        if not was_seeded_again:
            position.epochs_started = earlier.position.epochs_started
            generator_state = earlier.generator_state
    wrappings[source.data] = _Wrapping(
        seed_call, position.seed, generator_state, position, source.set_epoch.last_epochs_set
    )
