"""What is known of the passes over one rank's loaders. It is all observed: calls, and the program's training."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from .._runtime.training_calls import Training
from .position import Position


class Owner(Protocol):
    def on_training(self) -> None:
        """The program has trained since the loader's passes last changed."""

    def finish(self, current: "Pass") -> None:
        """The pass is over, although it was never asked for its end."""


@dataclasses.dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    owner: Owner | None  # None once it is over.
    position: Position
    line: str  # The user's, for errors.
    passes_before: tuple[int, int]  # The loader's earlier passes that took one batch, and those that took more.
    number: int = 0  # Among the passes over all of this rank's loaders.
    unstarted: frozenset[int] = frozenset()  # The passes that were open when it began, and had given no batch.
    is_at_end: Callable[[], bool | None] = lambda: None  # None if only reading on would tell.
    num_batches: int = 0  # Those that it gave in this run.
    counts: bool = False
    is_trained_on: bool = False
    was_saved: bool = False
    is_held: bool = True  # The program still has its iterator.
    follows_a_dropped_pass: bool = False  # The last one's iterator was gone when it began, as after a `for` loop.
    is_outermost: bool = False  # No other loader's training pass was around it.
    has_zip_ended: bool = False
    is_resumed: bool = False  # It has the rest of a saved pass.
    is_expected_idle: bool = False  # The saved run's pass in its place didn't count.
    thread: int = 0  # The one that took its latest batch.
    weights: object = None  # The model's, at its first batch, if only they can show that the program trains.
    first_batches: list[Any] = dataclasses.field(default_factory=list)  # Weak references.

    @property
    def is_open(self) -> bool:
        return self.owner is not None

    def is_zipped_with(self, other: "Pass") -> bool:
        """`zip` makes all its iterators before it asks any."""
        return self.number in other.unstarted or other.number in self.unstarted


class AllPasses:
    """One rank's passes."""

    def __init__(self) -> None:
        self.open: list[Pass] = []  # Those that have given a batch come in the order of their first ones.
        self.num_begun = 0
        self.last_counted = -1  # A pass's number.
        self.num_run_out = 0  # Those that counted, and gave a batch.
        self._training_seen = 0

    def counted(self) -> list[Pass]:
        return [each for each in self.open if each.counts]

    def add(self, new: Pass) -> None:
        new.number = self.num_begun
        new.unstarted = frozenset(other.number for other in self.open if other.num_batches == 0)
        self.num_begun += 1
        self.open.append(new)

    def on_first_batch(self, current: Pass) -> None:
        self.open.remove(current)
        self.open.append(current)

    def remove(self, current: Pass) -> None:
        self.open.remove(current)
        current.owner = None
        current.is_at_end = lambda: None

    def note_training(self, training: Training) -> None:
        """Call this before anything changes, since training belongs to the passes as they were."""
        if (count := training.count()) != self._training_seen:
            self._training_seen = count
            for each in list(self.open):
                if each.owner is not None and each.num_batches:
                    each.owner.on_training()

    def end_zip(self, ended: Pass) -> None:
        """Once one iterator has run out, `zip` asks none again. Those before that one have given one batch more."""
        for other in list(self.open):
            if other.owner is None or not other.is_zipped_with(ended):
                continue
            if other.num_batches == ended.num_batches + (other.number < ended.number):
                other.has_zip_ended = True
                if other.is_at_end():  # Otherwise the program may yet go on with it.
                    other.owner.finish(other)
            elif other.num_batches == ended.num_batches == 0:
                other.has_zip_ended = bool(other.is_at_end())
