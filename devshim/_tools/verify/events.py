"""What a rank records. Each event goes to a file as it happens, so a rank that is killed loses none.

An *update* is one call of an optimizer's `step`. A *step* is one round of the training loop, in which each optimizer
makes at most one. An event's `num_updates` is the number of updates that came before it.
"""

import dataclasses
import enum
import functools
import io
import pickle
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from .summaries import Summary

Event = TypeVar("Event")


class Batch(NamedTuple):
    """A batch that `loader` or `split` gave to the loop."""

    line: str
    tensors: list[Summary]
    number_in_pass: int | None  # None for `split`.
    size: int | None  # That of the whole batch, if the ranks share one.
    is_own: bool  # It is this rank's own, and not its share of a batch of the size that the program asked for.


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
    op: str | None
    has_weight: bool


class Update(NamedTuple):
    """An update, as it was about to be made. Each list of tensors has a sketch for each parameter."""

    step: int
    line: str
    parameter_names: list[str]
    optimizer: int  # The optimizers are numbered in the order of their first updates.
    resolution: float  # That of the least precise parameter's dtype.
    settings: dict[str, float]  # Such as the learning rate.
    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    optimizer_state: list[torch.Tensor]  # Only a natural run records this and the next.
    generators: int  # A hash of their states.
    # What has happened with gradients enabled since the last update.
    batches: list[Batch]
    inputs: list[Summary]  # Those of models.
    outputs: list[Summary]
    clipping: Clipping | None
    reductions: list[Reduction]


@dataclasses.dataclass
class Draws:
    """All random draws at one site, which is a function's name and the user's line."""

    site: str
    first_state: int  # A hash of this rank's generator, before the first of them.
    constant: float = 0  # A value that could stand for all of them.
    count: int = 0
    is_in_loop: bool = False
    is_per_sample: bool = False  # This rank draws fewer values than the reference, which has more samples.
    is_doubtful: bool = False  # The reference's values didn't fit, or may be those of other samples.
    ranges: tuple[int, int] | None = None  # This rank's range of random indices and the reference's, if they differ.


class Printed(NamedTuple):
    num_updates: int
    line: str
    text: str


class Save(NamedTuple):
    num_updates: int
    line: str
    path: str
    is_timed: bool  # It is a `save(every=)` that was told not to write.


class SavedFile(NamedTuple):
    line: str
    checksum: bytes | None
    num_updates: int


class FilesCopied(NamedTuple):
    save_point: int
    folder: Path
    saved: list[SavedFile]  # The last checkpoint that was written to each path.


class Load(NamedTuple):
    num_updates: int
    path: str
    checksum: bytes | None  # None if there is no such file.


class Wrote(NamedTuple):
    """The files that changed between two updates."""

    num_updates: int
    paths: frozenset[str]


class FinalFile(NamedTuple):
    """A file that the program wrote, as it was at the run's end."""

    path: str
    lines: list[str]  # A text's lines, less those from before the first update. For a checkpoint, its numbers.
    tensors: dict[str, tuple[tuple[int, ...], torch.Tensor]]  # Each one's shape and sketch.
    checksum: int | None  # Only for a file whose format is unknown.
    is_appended: bool | None = None  # Whether it begins with the text that a resumed run found there, if it found one.


class Observed(NamedTuple):
    """Something that the program does. Only its first time is recorded."""

    fact: "Fact"
    line: str


class Fact(enum.Enum):
    DROPOUT = enum.auto()
    AUTOCAST = enum.auto()
    COMPILE = enum.auto()
    WORKERS = enum.auto()
    OWN_BATCH_STATISTICS = enum.auto()  # It passes sync_batchnorm=False.
    OWN_GENERATOR = enum.auto()  # A dataset has one.
    SCRIPTED_DRAWS = enum.auto()
    PROGRESS_BAR = enum.auto()
    BACKWARD = enum.auto()
    SPAWN = enum.auto()
    SHARDED_SPAWN = enum.auto()
    PLAIN_DATA_LOADER = enum.auto()  # It doesn't go through `loader`.
    DISTRIBUTED_SAMPLER = enum.auto()
    LOADER = enum.auto()
    CUT_PASS = enum.auto()
    TOO_MANY_FILES = enum.auto()
    STUCK = enum.auto()


class Ended(NamedTuple):
    was_stopped: bool  # It reached the plan's limit, and so not its own end.
    longest_pause: float  # The most seconds between two batches or steps.
    idle_optimizers: list[str]  # Where those that never stepped were made.
    slow_imports: list[str]


@dataclasses.dataclass
class Trace:
    """One rank's events, in order."""

    events: list[Any]

    @staticmethod
    def read(folder: Path, rank: int) -> "Trace":
        events = []
        try:
            with events_file(folder, rank).open("rb") as file:
                while True:
                    events.append(pickle.load(file))
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):  # A rank can be killed at any moment.
            return Trace(events)

    def all(self, kind: type[Event]) -> list[Event]:
        return [event for event in self.events if isinstance(event, kind)]

    def line_of(self, fact: Fact) -> str | None:
        """Return where the program first did this, or None if it never did."""
        return next((event.line for event in self.all(Observed) if event.fact is fact), None)

    @functools.cached_property
    def updates(self) -> list[Update]:
        return self.all(Update)

    def step_after(self, num_updates: int) -> int:
        return self.updates[:num_updates][-1].step if num_updates and self.updates else 0

    @property
    def num_steps(self) -> int:
        return self.step_after(len(self.updates))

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
    pickler.dispatch_table = {torch.Tensor: lambda sketch: (_rebuild_sketch, (sketch.tolist(),))}
    pickler.dump(event)
    return buffer.getvalue()


def _rebuild_sketch(values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def events_file(folder: Path, rank: int) -> Path:
    return folder / f"events-{rank}.pickle"


def output_file(folder: Path, rank: int) -> Path:
    return folder / f"output-{rank}.txt"
