"""What a rank records. Each event goes to a file as it happens, so a rank that is killed loses none.

A *step* is one round of the training loop, in which each optimizer steps at most once. An event's `step` is the number
of steps that had begun to update weights when it happened.
"""

import dataclasses
import io
import pickle
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from .summaries import Summary

Event = TypeVar("Event")


class Batch(NamedTuple):
    """A batch that `loader` or `split` gave to the loop, outside `no_grad`."""

    step: int
    line: str
    tensors: list[Summary]
    number_in_pass: int | None  # None for `split`.
    is_own: bool  # It is this rank's own, and not its share of a batch of the size that the program asked for.
    whole: list[Summary]  # What `split` was given.


class OwnData(NamedTuple):
    """A loader whose batches may be each rank's own."""

    fingerprint: int | None  # That of the dataset, if this rank reads all of it.


class Clipping(NamedTuple):
    line: str
    gradient_norms: list[float]  # Before clipping.


class Reduction(NamedTuple):
    """A call of `backward` or `reduce_gradients`."""

    name: str
    line: str
    op: str


class Update(NamedTuple):
    """One optimizer's step, as it was about to be taken. Each list of tensors has a sketch for each parameter."""

    step: int
    line: str
    optimizer: int  # The optimizers are numbered in the order of their first steps.
    parameter_names: list[str]
    resolution: float  # That of the least precise parameter's dtype.
    settings: dict[str, float]  # Such as the learning rate.
    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    # What has happened since the last update.
    batches: list[Batch]
    inputs: list[Summary]  # The tensors that models were called with.
    clipping: Clipping | None
    reductions: list[Reduction]
    # Only a natural run records the rest.
    optimizer_state: list[torch.Tensor]
    generators: int  # A hash of their states.
    # These two are recorded only after a save or a start.
    schedules: dict[str, list[float]] | None  # What each scheduler will do.
    models: dict[str, list[int]] | None  # For each class, a hash of each instance's parameters.


class Draws(NamedTuple):
    """One site's random draws in one step. A site is a function's name and the user's line."""

    step: int
    site: str
    num_draws: int
    digest: int  # A hash of the values that this rank's own generator gave.
    was_sliced: bool  # This rank took its share of the reference's values.
    is_doubtful: bool  # The reference's values didn't fit, or may be those of other samples.
    constant: float  # A value that could stand for all of them.
    bounds: tuple[int, ...]  # For random indices, their range.


class Printed(NamedTuple):
    step: int
    line: str
    text: str


class Decision(NamedTuple):
    """Numbers that steer the training, and so must be the same on all ranks."""

    step: int
    line: str
    subject: str  # What follows them, such as "ReduceLROnPlateau".
    values: tuple[float, ...]


class Save(NamedTuple):
    step: int
    line: str
    path: str
    is_timed: bool  # It is a `save(every=)` that was told not to write.


class SavedFile(NamedTuple):
    checksum: bytes | None
    num_updates: int  # How many had been made when it was written.


class FilesCopied(NamedTuple):
    save_point: int
    folder: Path
    saved: dict[str, SavedFile]  # The last checkpoint that was written to each path.


class Load(NamedTuple):
    step: int
    line: str
    path: str
    checksum: bytes | None  # None if there is no such file.


class Warned(NamedTuple):
    """One of devshim's own warnings."""

    line: str
    message: str


class Observed(NamedTuple):
    """Something that the program does. Only its first time is recorded."""

    fact: str  # One of the constants below.
    line: str


DROPOUT = "dropout"
BATCH_NORM = "batch normalisation"
AUTOCAST = "autocast"
OWN_GENERATOR = "a dataset with a random generator of its own"
HIDDEN_DRAWS = "random draws in TorchScript"
BACKWARD = "a backward pass"
SPAWN = "a call of spawn"
SHARDED_SPAWN = "a call of spawn with sharded=True"
PLAIN_DATA_LOADER = "a DataLoader that doesn't go through devshim.loader"
DISTRIBUTED_SAMPLER = "a DistributedSampler"
LOADER = "a call of loader"
CUT_PASS = "a pass that reached the limit"
STUCK = "no progress"


class Ended(NamedTuple):
    was_stopped: bool  # It reached the plan's limit, and so not its own end.
    longest_pause: float  # The most seconds between two batches or steps.
    idle_optimizers: list[str]  # Where those that never stepped were made.


@dataclasses.dataclass
class Trace:
    """One rank's events, in order."""

    events: list[object]

    @staticmethod
    def read(folder: Path, rank: int) -> "Trace":
        events: list[object] = []
        try:
            with events_file(folder, rank).open("rb") as file:
                while True:
                    events.append(pickle.load(file))
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):  # A rank can be killed at any moment.
            return Trace(events)

    def all(self, kind: type[Event]) -> list[Event]:
        return [event for event in self.events if isinstance(event, kind)]

    def line_of(self, fact: str) -> str | None:
        """Return where the program first did this, or None if it never did."""
        return next((event.line for event in self.all(Observed) if event.fact == fact), None)

    @property
    def updates(self) -> list[Update]:
        return self.all(Update)

    @property
    def num_steps(self) -> int:
        return max((update.step for update in self.updates), default=0)

    @property
    def end(self) -> Ended | None:
        return next(iter(self.all(Ended)), None)

    @property
    def has_finished(self) -> bool:
        """Whether the program came to its own end."""
        return self.end is not None and not self.end.was_stopped


def serialize(event: object) -> bytes:
    """Every tensor in an event is a sketch. torch's own way to pickle one takes as long as a small model's step."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = {torch.Tensor: _reduce_sketch}
    pickler.dump(event)
    return buffer.getvalue()


def _reduce_sketch(sketch: torch.Tensor) -> tuple[Any, ...]:
    return _rebuild_sketch, (sketch.tolist(),)


def _rebuild_sketch(values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def events_file(folder: Path, rank: int) -> Path:
    return folder / f"events-{rank}.pickle"


def output_file(folder: Path, rank: int) -> Path:
    return folder / f"output-{rank}.txt"
