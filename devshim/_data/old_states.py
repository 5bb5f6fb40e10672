"""Converts the loader states of devshim 0.1.0 and 0.2.0, whose order followed from a seed and the sweep's number."""

from typing import Any

from .._utils.rng import derive_seed
from .position import LoopFacts, Phase, Position, SavedState, SweepProgress


def convert_old_state(state: dict[str, Any], rank: int, own_seed: int | None) -> SavedState:
    """Return a state of version 1 or 2 as one whose pass goes on with the samples that were left.

    Args:
        state: The old state.
        rank: This rank if it has data of its own, and otherwise 0.
        own_seed: If the state is another rank's, the seed that the user gave this rank's sampler.
    """
    is_version_1 = state["version"] == 1
    seed = state["seed"] if own_seed is None else own_seed

    def convert(sweep: dict[str, Any] | None) -> SweepProgress | None:
        if sweep is None:
            return None
        calls_set_epoch = sweep.get("sets_epoch" if is_version_1 else "calls_set_epoch")
        return SweepProgress(
            seed=derive_seed(seed, sweep["number"], rank),
            draws=None,
            epochs=[sweep["number"]] if calls_set_epoch else [],
            dataset_length=None if rank else sweep.get("dataset_length"),
            world_size=sweep["ranks" if is_version_1 else "world_size"],
            steps=sweep["steps"],
            samples=sweep["samples"],
            began_in_version_1=is_version_1 or sweep["began_in_version_1"],
        )

    if is_version_1:
        sweep = convert(state["inside"])
        position = Position(0 if sweep is None else sweep.steps, state["begun"], sweep, convert(state["owed"]))
        phase = Phase.BETWEEN if sweep is None else Phase.INSIDE_UNKNOWN_LENGTH
    else:
        position = Position(
            state["steps_in_pass"], state["sweeps_started"], convert(state["sweep"]), convert(state["leftover"])
        )
        phase = Phase(state["phase"])
    loop = LoopFacts(trains=state.get("is_trained_on", False))
    return SavedState(seed, position.sweeps, state["epoch"], phase, position, loop, rank=rank)
