"""The loops that a saved position can't resume exactly, and how they are noticed."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .._runtime import RankContext
from .._runtime.loaders import LiveLoaders
from .._runtime.training_calls import Training
from .._utils import pytree
from .._utils.errors import CheckpointError
from .passes import AllPasses, Pass

# A backward pass and a step may follow a pass, to use up its gradients.
_CALLS_AFTER_A_PASS = 3

_USE_STEPS = "Pass steps= to loader(), in place of islice, cycle or break."
_OWN_LOADER = "Give the passes that don't train a loader of their own."
_LEFT_EARLY = (
    "This loader is saved, but the program left one training pass early and began another. A resumed run would carry "
    f"on with the pass that was saved, to its end, and so take other steps. {_USE_STEPS} For a trial step, make "
    "another loader. After an interruption, call load() before the loop starts again."
)
_TWO_AT_ONCE = (
    "This loader is saved, but the program trains on two passes over it at once, and it has one position. Make a "
    "second loader for the other pass, and save both."
)
_READ_IN_THREAD = (
    "This loader is saved while another thread reads it, so a resumed run would skip the batches that were read ahead. "
    "Save between passes, or let the loader prefetch: give the DataLoader num_workers=."
)
_TRAINS_EARLY = (
    "The saved run made more passes over this loader before it began to train, so this pass did not get the rest of "
    f"the saved one. Make the same passes as that run did, also after a resume. {_OWN_LOADER}"
)
RESUMED_PASS_TRAINED_NOTHING = (
    "This pass got only the rest of the pass that was saved, and trained nothing. The saved run made no such pass "
    f"before it began to train. {_OWN_LOADER}"
)
RESUMED_LATE = (
    "This loader was saved inside a pass, but the resumed run has trained through a pass of another loader before it "
    "got there. If an epoch has several training loops, save only between epochs, or also save which loop it is in."
)
_SECOND_LOOP = (
    "This loader is saved inside the second training loop of an epoch, which the first loop's loader has counted as "
    "over. A resumed run would skip the rest of it. Save only between epochs."
)
_NEVER_USED = (
    "A loader was loaded inside a pass, and then replaced by a new one, so the samples that were seen would come "
    "again. Make the loader once, before load(), and iterate over it in each epoch."
)
_REPLAYED = (
    "This loader is saved, but the program trains on batches that it keeps from a pass that has ended, as with "
    "itertools.cycle or list(). A resumed run would have other ones. Train inside `for batch in batches:`. "
    + _USE_STEPS
)
_TWO_LOOPS = (
    "This loader is saved, but two training loops take turns over it, at {} and {}. Each pass is an epoch to it, and "
    "a resumed run would give the first loop the rest of the second. Make a loader for each loop, or save only between "
    "epochs and count those yourself."
)


def watch_batch(batch: Any, is_lazy: bool) -> tuple[Any, "weakref.ref[torch.Tensor] | None"]:
    """Return the batch, and a reference that lives as long as the program keeps it."""
    first = next((leaf for leaf in pytree.leaves(batch) if type(leaf) is torch.Tensor), None)
    if first is None or first.requires_grad:
        return batch, None
    if is_lazy and not first.is_cpu:
        return batch, weakref.ref(first)
    alias = first.detach()  # The data itself may keep the tensor, as a list of batches does.
    return pytree.map_leaves(lambda leaf: alias if leaf is first else leaf, batch), weakref.ref(alias)


class Resume(Protocol):
    @property
    def is_awaited(self) -> bool: ...

    @property
    def has_trained_since(self) -> bool: ...


class _AllWatches(weakref.WeakSet["LoopWatch"]):
    """Those of one rank's loaders."""


class LoopWatch:
    """Collects the reasons to refuse one loader. They are raised only if it is ever saved or loaded."""

    def __init__(self, context: RankContext) -> None:
        self.is_saved = False
        self.was_epoch_read = False
        self.resume: Resume | None = None
        self.last_epoch: tuple[int, int] | None = None  # Its latest training pass's number, and the epochs by its end.
        self._training = context.state(Training)
        self._passes = context.state(AllPasses)
        self._loaders = context.state(LiveLoaders)
        self._watches = context.state(_AllWatches)
        self._problem: str | None = None
        self._is_saving = False
        self._is_replaying: Callable[[], bool] | None = None

        self._lines: list[str] = []  # Those of the training loops, with the latest last.
        self._loops_in_turns: tuple[str, str] | None = None
        self._has_two_loops_in_an_epoch = False
        self._was_saved_since_training = False
        self._was_saved_inside_a_pass = False

        # This loader may be about to replace one that has just been loaded.
        just_loaded = (other for other in self._watches if other.resume and not other.resume.has_trained_since)
        self._just_loaded = [(weakref.ref(other), other.resume) for other in just_loaded]
        self._num_loads = self._loaders.num_loads
        self._watches.add(self)
        self._training.check_next_calls(None)

    def problem(self) -> str | None:
        if self._is_replaying is not None and self._is_replaying():
            self._refuse(_REPLAYED)
        does_it_matter = self._was_saved_inside_a_pass or self.was_epoch_read
        if self._loops_in_turns and self._has_two_loops_in_an_epoch and does_it_matter:
            self._refuse(_TWO_LOOPS.format(*self._loops_in_turns))
        return self._problem

    @property
    def is_watching_batches(self) -> bool:
        return self._is_replaying is not None

    def refuse_if_inexact(self) -> None:
        if (problem := self.problem()) and self.is_saved:
            raise CheckpointError(problem)

    def _refuse(self, problem: str) -> None:
        self._problem = self._problem or problem

    def on_begin(self, new: Pass, last_counted: Pass | None) -> None:
        self._is_replaying = None
        new.follows_a_dropped_pass = last_counted is None or not last_counted.is_held

    def on_training(self, current: Pass) -> None:
        """The program has trained for the first time during this pass."""
        if current.is_expected_idle:
            self._refuse(_TRAINS_EARLY)
        twins = (other for other in self._passes.open if other.owner is current.owner and other.is_zipped_with(current))
        if any(twin.num_batches == current.num_batches for twin in twins):
            self._refuse(_TWO_AT_ONCE)
        is_replacement = any(other() is None and resume and resume.is_awaited for other, resume in self._just_loaded)
        if is_replacement and self._loaders.num_loads == self._num_loads:
            self.is_saved = True
            self._refuse(_NEVER_USED)
        self._just_loaded.clear()
        current.is_outermost = self._passes.counted()[0] is current
        if current.follows_a_dropped_pass and current.is_outermost:
            self._note_training_loop(current.line)

    def _note_training_loop(self, line: str) -> None:
        """Two loops that take turns are two epochs only if a save between passes shows that."""
        if self._lines and line != self._lines[-1]:
            self._has_two_loops_in_an_epoch |= not self._was_saved_since_training
            if line in self._lines:
                self._loops_in_turns = line, self._lines[-1]
                self._lines.remove(line)
        if line not in self._lines:
            self._lines.append(line)
        self._was_saved_since_training = False

    def on_pass_after_one_left_early(self, left: Pass, is_loader_trained_on: bool) -> None:
        """A pass that counted only because it was saved may be left early, if its loader is one for evaluation."""
        is_training_unseen = left.num_batches > 1 and self._training.count() == 0
        came_between_epochs = is_loader_trained_on and left.passes_before != (0, 0)
        if left.is_trained_on or is_training_unseen or came_between_epochs:
            self._refuse(_LEFT_EARLY)

    def on_finish(self, ended: Pass, num_epochs: int) -> None:
        """Watch for training on batches that the program has kept. A last step on accumulated gradients is none."""
        if ended.is_trained_on:
            self.last_epoch = ended.number, num_epochs
        kept = ended.first_batches[: ended.num_batches - 1]  # The loop's variable keeps the last one.
        passes, training = self._passes, self._training
        count_at_end, is_nested = training.count(), bool(passes.counted())

        def are_kept() -> bool:
            return bool(kept) and all(batch() is not None for batch in kept)

        def is_replaying() -> bool:
            num_calls = training.count() - count_at_end
            if ended.counts:
                return num_calls >= (1 if is_nested else _CALLS_AFTER_A_PASS) and are_kept()
            # Such a pass is no epoch, and a save among its batches has no position. A save after them is exact.
            passes.note_training(training)
            does_it_matter = self.was_epoch_read or self._is_saving
            return (
                does_it_matter and num_calls > 0 and not is_nested and passes.last_counted < ended.number and are_kept()
            )

        if are_kept():
            self._is_replaying = is_replaying
            training.check_next_calls(self)  # The program may never call the loader again, nor `save`.

    def on_save(self, inside: Pass | None) -> None:
        self.is_saved = self._is_saving = True
        self.problem()
        self._is_saving = False
        self._was_saved_inside_a_pass |= inside is not None
        self._was_saved_since_training |= inside is None
        if inside is not None and inside.num_batches and inside.thread != threading.get_ident():
            self._refuse(_READ_IN_THREAD)
        is_in_outer_loop = inside is not None and inside.is_outermost
        if is_in_outer_loop and not self.was_epoch_read and self._has_another_loader_moved_on():
            self._refuse(_SECOND_LOOP)

    def _has_another_loader_moved_on(self) -> bool:
        """Whether one whose `epoch` the program uses has finished the next epoch since this one's last pass."""
        if self.last_epoch is None:
            return False
        number, epoch = self.last_epoch
        ends = (other.last_epoch for other in self._watches if other.was_epoch_read and other.last_epoch)
        return any(other_number > number and other_epoch == epoch + 1 for other_number, other_epoch in ends)

    def on_load(self, resume: Resume) -> None:
        """What the program did before no longer matters."""
        self.resume = resume
        self._problem = self._is_replaying = self._loops_in_turns = None
        self._was_saved_inside_a_pass = resume.is_awaited
        self._lines.clear()
        self._just_loaded.clear()
