"""What the ranks of one run are told to do."""

import dataclasses
import enum
from pathlib import Path
from typing import NamedTuple


class Role(enum.Enum):
    """What a run is for. All but the last make the program comparable: no dropout, and full precision."""

    REFERENCE = "it stores its weights, random draws and batch statistics for the others"
    FOLLOWER = "it takes those from the reference, so that rounding doesn't add up"
    CONTROL = "it follows with slightly wrong weights and a fast clock, which shows what rounding and time can change"
    NATURAL = "it runs the program as it is"


class SavePoint(NamedTuple):
    """The first `save` on this line once this many steps are taken."""

    line: str
    step: int


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """One run. A checkpoint's path here is the user's: a URL, or an absolute path outside the sandbox."""

    role: Role = Role.REFERENCE
    backend: str = "cpu"
    nprocs: int = 1
    sharded: bool = False
    steps: int = 20
    max_optimizer_calls: int | None = None  # Another limit, which counts each optimizer's step by itself.
    seconds_without_progress: float | None = None  # After this long, the run counts as hanging.
    folder: Path = Path()  # Where this run's records go.
    reference_folder: Path = Path()

    steps_per_pass: int | None = None
    seeds_each_sample: bool = True
    min_batch_size: int = 1  # On one rank, a smaller batch joins its neighbour, as it would on this many ranks.
    own_batch_factor: int = 1  # A batch that is one rank's own is made this many times as large.

    calls_spawn: bool = False  # If so, only rank 0 runs the code around the `spawn`.
    updates_by_hand: bool = False
    constant_draws: dict[str, float] = dataclasses.field(default_factory=dict)  # By the draw's site.

    hidden_paths: frozenset[str] = frozenset()  # The user's checkpoints, which the program doesn't get.
    input_paths: frozenset[str] = frozenset()  # The program can't run without these, so it gets them.
    save_points: tuple[SavePoint, ...] = ()  # The files that the run has written are copied after each of these.
    restart_from: Path | None = None  # Such a copy.
