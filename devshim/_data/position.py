"""Where a loader is in its data, and the saved form of that. `docs/data.md` describes the format.

A *pass* is one iteration over the loader, such as one `for` loop. A *sweep* is one trip through the data, in one order.
They are the same thing unless `steps=` is given: then a pass has that many steps, and a sweep runs on across passes.
"""

import enum
import operator
from typing import Any, NamedTuple

from .._utils import pytree
from .generators import DrawRecord, States

STATE_VERSION = 3


class Phase(enum.Enum):
    BETWEEN = "between passes"
    INSIDE = "inside a pass"
    INSIDE_UNKNOWN_LENGTH = "inside a pass of unknown length"
    LAST_BATCH = "in the last batch"
    LEFT = "left early"


class SweepProgress(NamedTuple):
    """What it takes to repeat a sweep's order, and how far it has got."""

    seed: int  # For the dataset's draws.
    # For the sampler's draws. If it is None, as in a state of version 1 or 2, they too follow from the seed.
    draws: DrawRecord | None
    epochs: list[int | None]  # What each `set_epoch` got for this sweep.
    dataset_length: int | None
    world_size: int
    draws_worker_seed: bool = False  # A DataLoader begins so, unless its persistent workers are running.
    steps: int = 0
    samples: int = 0  # Over all ranks if the data is split, and otherwise on this rank.
    # What the repeated order must show too: the latest indices, or the number and a checksum of a stream's batch.
    check: list[Any] | None = None
    # Version 1 read every DataLoader subclass as a stream, in another order. Its sweep must end as it began.
    began_in_version_1: bool = False

    def detached(self) -> "SweepProgress":
        """Return a copy whose record of draws stays as it is while the sweep is read on."""
        return self._replace(draws=self.draws and DrawRecord(self.draws.states_by_call, self.draws.num_calls))


class Position(NamedTuple):
    """How far a pass has got."""

    step: int = 0  # The number of batches that it has given.
    sweeps: int = 0  # How many have been started, in passes that counted. `set_epoch` gets this number.
    sweep: SweepProgress | None = None
    leftover: SweepProgress | None = None  # A sweep that ended with fewer samples left than there are ranks.

    def at_start_of_pass(self, *, keeps_sweep: bool) -> "Position":
        return self._replace(step=0, sweep=self.sweep if keeps_sweep else None)


class LoopFacts(NamedTuple):
    """What the saved run was seen to do, and a resumed run is expected to do again."""

    trains: bool = False  # It has trained during a pass over this loader.
    # The passes over this loader before the first that counted: those that took one batch, and the others.
    peeks_before: int = 0
    longer_passes_before: int = 0
    # The passes over any loader with which a resumed run begins, and that the unbroken run won't make after the save.
    repeated_passes: int = 0
    counts_its_steps: bool = False  # It keeps each iterator, and never asks it for more than its last batch.


class SavedState(NamedTuple):
    """A loader's `state_dict()`."""

    seed: int  # With `orders_drawn`, this gives each sweep's seed.
    orders_drawn: int = 0  # The sweeps of all passes, also of those that didn't count.
    epoch: int = 0
    phase: Phase = Phase.BETWEEN
    position: Position = Position()
    loop: LoopFacts = LoopFacts()
    generators: States | None = None  # Those that decide the next orders.
    rank: int = 0
    refusal: str | None = None  # Why a resumed run would not be exact.

    def to_dict(self) -> dict[str, Any]:
        position = self.position
        sweeps = {"sweep": _sweep_to_dict(position.sweep), "leftover": _sweep_to_dict(position.leftover)}
        plain = {"phase": self.phase.value, "position": position._asdict() | sweeps, "loop": self.loop._asdict()}
        return {"kind": "loader", "version": STATE_VERSION} | self._asdict() | plain

    @staticmethod
    def from_dict(state: dict[str, Any]) -> "SavedState":
        position = state["position"]
        sweeps = {name: _sweep_from_dict(position[name]) for name in ("sweep", "leftover")}
        saved = SavedState(*(state[name] for name in SavedState._fields))
        return saved._replace(
            phase=Phase(state["phase"]), position=Position(**position | sweeps), loop=LoopFacts(**state["loop"])
        )


def plain_indices(indices: list[Any]) -> list[int | str]:
    """Return the integers and strings in a sampler's indices, which may also be tuples or other objects."""
    leaves = (leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in pytree.leaves(indices))
    return [leaf if type(leaf) is str else operator.index(leaf) for leaf in leaves if type(leaf) in (int, str)]


def _sweep_to_dict(sweep: SweepProgress | None) -> dict[str, Any] | None:
    if sweep is None:
        return None
    draws = sweep.draws and {"states": list(sweep.draws.states_by_call.items()), "calls": sweep.draws.num_calls}
    return sweep._asdict() | {"draws": draws, "check": sweep.check and plain_indices(sweep.check)}


def _sweep_from_dict(state: dict[str, Any] | None) -> SweepProgress | None:
    if state is None:
        return None
    draws = state["draws"] and DrawRecord(dict(state["draws"]["states"]), state["draws"]["calls"])
    return SweepProgress(**state)._replace(draws=draws)
