"""What the ranks of one run are told to do."""

import dataclasses
import enum
from pathlib import Path
from typing import NamedTuple


class Role(enum.Enum):
    """What a run is for. All but the last make the program comparable: no dropout, and full precision."""

    REFERENCE = "it stores its weights and random draws for the others"
    FOLLOWER = "it takes those from the reference, so that rounding doesn't add up"
    CONTROL = "it follows with slightly wrong weights, which shows what rounding can change"
    NATURAL = "it has its own weights and random numbers"


class SavePoint(NamedTuple):
    """The first `save` on this line once this many updates are made."""

    line: str
    num_updates: int


class Trial(NamedTuple):
    """A cure to try: the `backward` and `reduce_gradients` on these lines get this `op`, and no `weight`."""

    lines: frozenset[str]
    op: str | None


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """One run. A checkpoint's path here is the user's: a URL, or an absolute path outside the sandbox."""

    role: Role = Role.REFERENCE
    backend: str = "cpu"
    nprocs: int = 1
    sharded: bool = False
    steps: int = 20  # The reference's limit.
    max_updates: int | None = None  # The other runs' limit.
    seconds_without_progress: float | None = None  # After this long, the run counts as hanging.
    folder: Path = Path()  # Where this run's records go.
    reference_folder: Path = Path()

    steps_per_pass: int | None = None
    imitated_ranks: int = 1  # One rank makes the steps of this many, where those depend on their number.
    calls_spawn: bool = False  # If so, only rank 0 runs the code around the `spawn`.
    updates_by_hand: bool = False
    constant_draws: dict[str, float] = dataclasses.field(default_factory=dict)  # By the draw's site.
    trial: Trial | None = None
    is_slowed: bool = False  # Every duration that the program measures then differs from the other run's.

    hidden_paths: frozenset[str] = frozenset()  # The user's checkpoints, which the program doesn't get.
    input_paths: frozenset[str] = frozenset()  # The program can't run without these, so it gets them.
    save_points: tuple[SavePoint, ...] = ()  # The files that the run has written are copied after each of these.
    restart_from: Path | None = None  # Such a copy.
    # Each update after this many sets the weights back, so that the program's metrics get worse.
    setback_after: int | None = None
