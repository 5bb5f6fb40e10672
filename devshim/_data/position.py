"""Where a loader is in its data, and the saved form of that. `docs/data.md` describes the format.

A *pass* is one iteration over the loader, such as one `for` loop. A *sweep* is one trip through the data, in one order.
They are the same thing unless `steps=` is given: then a pass has that many steps, and a sweep runs on across passes.

A pass moves the position through these phases:

    BETWEEN --a batch--> INSIDE --the last batch--> LAST_BATCH --the loop ends--> BETWEEN, one epoch later
                           |
                           +--the loop ends early--> LEFT

A position that is loaded in any phase but BETWEEN carries on with its pass. Otherwise, a new pass starts afresh.
"""

import enum
from typing import Any, NamedTuple

from .._utils.versions import check_state_header

STATE_VERSION = 2


class Phase(enum.Enum):
    BETWEEN = "between passes"
    INSIDE = "inside a pass"
    LAST_BATCH = "in the last batch"
    LEFT = "left early"


class SweepProgress(NamedTuple):
    """How far one sweep has got."""

    number: int  # With the seed, this decides the order. It is negative for a side pass's sweep.
    steps: int
    samples: int  # Over all ranks if the data is split, and otherwise on this rank.
    world_size: int
    calls_set_epoch: bool  # Whether devshim, and not the user, called the sampler's `set_epoch` for this sweep.
    dataset_length: int | None
    # Version 1 read every DataLoader subclass as a stream, in another order. Its sweep must end as it began.
    began_in_version_1: bool = False


class Position(NamedTuple):
    """All that a loader needs to carry on. Each transition returns a new position."""

    seed: int
    sweeps_started: int = 0  # This includes those that the loop left early. Each has an order of its own.
    epochs_finished: int = 0
    phase: Phase = Phase.BETWEEN
    steps_in_pass: int = 0
    sweep: SweepProgress | None = None
    leftover: SweepProgress | None = None  # A sweep that ended with fewer samples left than there are ranks.
    is_trained_on: bool = False  # Whether the loop has ever trained during a pass.
    # A DataLoader draws one random number for each sweep. A look that was undone has drawn the next sweep's already.
    has_drawn: bool = False

    def at_start_of_pass(self, *, keeps_sweep: bool) -> "Position":
        return self._replace(phase=Phase.BETWEEN, steps_in_pass=0, sweep=self.sweep if keeps_sweep else None)

    def after_batch(self, num_samples: int, *, is_last: bool) -> "Position":
        assert self.sweep is not None
        return self._replace(
            phase=Phase.LAST_BATCH if is_last else Phase.INSIDE,
            steps_in_pass=self.steps_in_pass + 1,
            sweep=self.sweep._replace(steps=self.sweep.steps + 1, samples=self.sweep.samples + num_samples),
            leftover=None,  # The sweep's first step has taken it.
        )

    def after_finishing(self, *, keeps_sweep: bool) -> "Position":
        return self.at_start_of_pass(keeps_sweep=keeps_sweep)._replace(epochs_finished=self.epochs_finished + 1)

    def after_leaving(self) -> "Position":
        return self._replace(phase=Phase.LEFT)

    def to_state(self) -> dict[str, Any]:
        return {
            "kind": "loader",
            "version": STATE_VERSION,
            "seed": self.seed,
            "sweeps_started": self.sweeps_started,
            "epoch": self.epochs_finished,
            "phase": self.phase.value,
            "steps_in_pass": self.steps_in_pass,
            "sweep": None if self.sweep is None else self.sweep._asdict(),
            "leftover": None if self.leftover is None else self.leftover._asdict(),
            "is_trained_on": self.is_trained_on,
            "has_drawn": self.has_drawn,
        }

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Position":
        check_state_header(state, "loader", STATE_VERSION)
        if state["version"] == 1:
            return _from_version_1(state)
        return Position(
            seed=state["seed"],
            sweeps_started=state["sweeps_started"],
            epochs_finished=state["epoch"],
            phase=Phase(state["phase"]),
            steps_in_pass=state["steps_in_pass"],
            sweep=None if state["sweep"] is None else SweepProgress(**state["sweep"]),
            leftover=None if state["leftover"] is None else SweepProgress(**state["leftover"]),
            is_trained_on=state["is_trained_on"],
            has_drawn=state["has_drawn"],
        )


def _from_version_1(state: dict[str, Any]) -> Position:
    sweep = _sweep_from_version_1(state["inside"])
    return Position(
        seed=state["seed"],
        sweeps_started=state["begun"],
        epochs_finished=state["epoch"],
        phase=Phase.BETWEEN if sweep is None else Phase.INSIDE,
        steps_in_pass=0 if sweep is None else sweep.steps,
        sweep=sweep,
        leftover=_sweep_from_version_1(state["owed"]),
    )


def _sweep_from_version_1(state: dict[str, int] | None) -> SweepProgress | None:
    if state is None:
        return None
    return SweepProgress(
        number=state["number"],
        steps=state["steps"],
        samples=state["samples"],
        world_size=state["ranks"],
        calls_set_epoch=bool(state.get("sets_epoch")),
        dataset_length=None,
        began_in_version_1=True,
    )
