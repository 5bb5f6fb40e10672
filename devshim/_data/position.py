"""Where a loader is in its data, and the saved form of that. `docs/checkpoints.md` describes the format."""

import dataclasses
from typing import Any, NamedTuple

from .._utils.versions import check_state_header

STATE_VERSION = 1


class EpochProgress(NamedTuple):
    """How far one epoch has got."""

    number: int  # With the seed, this decides the epoch's order.
    steps: int
    samples: int  # Over all ranks if the data is split, and otherwise on this rank.
    world_size: int
    calls_set_epoch: bool  # Whether devshim, and not the user, called the sampler's `set_epoch` for this epoch.

    def after_step(self, num_samples: int) -> "EpochProgress":
        return self._replace(steps=self.steps + 1, samples=self.samples + num_samples)


@dataclasses.dataclass
class Position:
    """All that a loader needs to carry on."""

    seed: int
    epochs_started: int = 0  # This includes those that the loop left early. Each has an order of its own.
    epochs_finished: int = 0
    current_epoch: EpochProgress | None = None  # The last epoch to yield a batch, unless it has finished.
    leftover: EpochProgress | None = None  # An epoch that finished with fewer samples left than there are ranks.

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": "loader",
            "version": STATE_VERSION,
            "seed": self.seed,
            "begun": self.epochs_started,
            "epoch": self.epochs_finished,
            "inside": _progress_to_state(self.current_epoch),
            "owed": _progress_to_state(self.leftover),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_state_header(state, "loader", STATE_VERSION)
        # All of it is read first, so that a missing key changes nothing.
        loaded = Position(
            seed=state["seed"],
            epochs_started=state["begun"],
            epochs_finished=state["epoch"],
            current_epoch=_progress_from_state(state["inside"]),
            leftover=_progress_from_state(state["owed"]),
        )
        vars(self).update(vars(loaded))


def _progress_to_state(progress: EpochProgress | None) -> dict[str, int] | None:
    if progress is None:
        return None
    return {
        "number": progress.number,
        "steps": progress.steps,
        "samples": progress.samples,
        "ranks": progress.world_size,
        "sets_epoch": progress.calls_set_epoch,
    }


def _progress_from_state(state: dict[str, int] | None) -> EpochProgress | None:
    if state is None:
        return None
    return EpochProgress(
        number=state["number"],
        steps=state["steps"],
        samples=state["samples"],
        world_size=state["ranks"],
        calls_set_epoch=bool(state.get("sets_epoch")),
    )
