"""Decides which passes move a loader's position.

A pass *counts* if the program trains, or saves the loader, while it is open. Each pass has a position of its own, which
becomes the loader's once it counts. So nothing has to be known when a pass begins, and any other pass leaves no trace.
`resuming.py` has what a loaded position adds to that, and `refusals.py` the loops that can't be resumed.
"""

import threading

from .._runtime import RankContext
from .._runtime.training_calls import Training, watch_steps_while_alive
from .._utils.errors import CheckpointError
from .._utils.frames import user_line
from . import refusals
from .passes import AllPasses, Pass
from .position import LoopFacts, Phase, Position, SavedState
from .resuming import RepeatedPasses, Resume


class Tracker:
    """One loader's position, and the passes over it.

    Args:
        context: This rank's context.
        position: Where the loader starts.
        keeps_sweep: Whether a new pass goes on with the last one's sweep, as with `steps=`.
        can_go_back: Whether the data can be read again, as an iterator can't.
    """

    def __init__(self, context: RankContext, position: Position, keeps_sweep: bool, can_go_back: bool) -> None:
        self.step = 0
        self.epochs_finished = 0
        self.resume: Resume | None = None  # From a load until a pass counts.
        self.watch = refusals.LoopWatch(context)
        self._context = context
        self._keeps_sweep = keeps_sweep
        self._can_go_back = can_go_back
        self._training = context.state(Training)
        self._all = context.state(AllPasses)
        watch_steps_while_alive(self)

        self._counted: Pass | None = None  # The last pass that counted.
        self._position = position  # While `_counted` is open, that has the loader's position instead.
        self._phase = Phase.BETWEEN
        self._candidates: list[Pass] = []  # The open passes that may count. The last of them gave a batch last.
        self._has_untrained_steps = False  # As accumulation with a plain `loss.backward()` has.

        # What a resumed run will be told.
        self._facts = LoopFacts()
        self._has_counted = False
        self._num_peeks = 0
        self._num_longer_passes = 0
        self._first_number = self._number_at_last_end = self._all.num_begun
        self._passes_between_epochs = 0

    @property
    def _open_counted(self) -> Pass | None:
        return self._counted if self._counted is not None and self._counted.is_open else None

    def has_open_pass(self) -> bool:
        return any(each.owner is self for each in self._all.open)

    def is_inside_counted_pass(self) -> bool:
        self._all.note_training(self._training)
        return (counted := self._open_counted) is not None and not counted.is_at_end()

    def current(self) -> tuple[int, Phase, Position]:
        """Return the loader's epoch and position."""
        self._all.note_training(self._training)
        if (counted := self._open_counted) is None:
            return self.epochs_finished, self._phase, self._position
        if not (is_at_end := counted.is_at_end()):
            return (
                self.epochs_finished,
                Phase.INSIDE_UNKNOWN_LENGTH if is_at_end is None else Phase.INSIDE,
                counted.position,
            )
        if self._facts.counts_its_steps:
            return self.epochs_finished + 1, Phase.BETWEEN, self._next_start(counted.position)
        return self.epochs_finished, Phase.LAST_BATCH, counted.position

    def correct_length(self, expected: int) -> int:
        """Return the length of a pass whose steps depend on its order, so that its last step is known as that."""
        if not self._candidates or (is_at_end := self._candidates[-1].is_at_end()) is None:
            return expected
        step = self._candidates[-1].position.step
        return step if is_at_end else max(expected, step + 1)

    def _next_start(self, position: Position) -> Position:
        return position.at_start_of_pass(keeps_sweep=self._keeps_sweep)

    def begin(self) -> Pass:
        """Make a pass. Its position has no sweep if it should start a new one."""
        _, _, position = self.current()
        self.watch.refuse_if_inexact()
        new = Pass(self, self._next_start(position), user_line(), (self._num_peeks, self._num_longer_passes))
        if self.resume is not None and self.resume.has_rest:
            self.resume.offer_rest(new)
            if not self.resume.has_rest:
                self._position, self._phase = new.position, Phase.BETWEEN
        self._all.add(new)
        self.watch.on_begin(new, self._counted)
        return new

    def is_first_to_resume(self, current: Pass) -> bool:
        """Whether the program has only now got back to where it was saved."""
        if not current.is_resumed or self.resume is None or self.resume.has_trained_since:
            return False
        others = (other.owner for other in self._all.open if other.owner is not self and not other.is_expected_idle)
        return not any(isinstance(other, Tracker) and other.is_trained_on for other in others)

    @property
    def is_trained_on(self) -> bool:
        return self._facts.trains

    def before_batch(self) -> None:
        self._all.note_training(self._training)
        self.watch.refuse_if_inexact()

    def after_batch(self, current: Pass) -> None:
        """Note that `current.position` has moved on by one batch, which the loop is about to get."""
        current.num_batches += 1
        current.has_zip_ended = False
        current.thread = threading.get_ident()
        self.step = current.position.step - 1
        if not self._candidates or self._candidates[-1] is not current:
            self._candidates = [*(other for other in self._candidates if other is not current), current]
        if current.num_batches == 1:
            self._num_peeks += 1
            self._all.on_first_batch(current)
            current.weights = self._training.describe_weights()
        elif current.num_batches == 2:
            self._num_peeks -= 1
            self._num_longer_passes += 1
            if current.was_saved and not current.counts:
                self._count(current)

    def on_training(self) -> None:
        """Training belongs to the open pass that gave a batch last. A peek is no rival to a pass that counts."""
        if self._candidates:
            counted, latest = self._open_counted, self._candidates[-1]
            self._count_as_trained(counted if counted is not None and latest.num_batches < 2 else latest)

    def _count_as_trained(self, current: Pass) -> None:
        if current.is_trained_on:
            return
        current.is_trained_on = True
        self._has_untrained_steps |= current.num_batches > 1
        self._facts = self._facts._replace(trains=True)
        if not current.counts:
            self._count(current)
        self.watch.on_training(current)

    def _count(self, current: Pass) -> None:
        if (counted := self._open_counted) is not None:
            self.close(counted, is_still_held=True)
        if self._counted is not None and self._phase is Phase.LEFT:
            self.watch.on_pass_after_one_left_early(self._counted, self._facts.trains)
        if not self._has_counted:
            peeks, longer_passes = current.passes_before
            is_first_anywhere = self._all.last_counted < self._first_number
            repeated_passes = current.number - self._first_number if is_first_anywhere else 0
            self._facts = self._facts._replace(
                peeks_before=peeks, longer_passes_before=longer_passes, repeated_passes=repeated_passes
            )
        elif self._counted is not None:
            self._passes_between_epochs = current.number - self._number_at_last_end
        current.counts = self._has_counted = True
        self._all.last_counted = max(self._all.last_counted, current.number)
        self._counted = current
        self._candidates = [current]
        self._phase = Phase.BETWEEN
        if self.resume is not None:
            self.resume.has_rest = False
        self.resume = None

    def run_out(self, current: Pass) -> None:
        """Note that the loop has asked a pass for more than it has."""
        if not current.counts and self._training.have_weights_changed(current.weights):
            self._count_as_trained(current)
        if self._has_rest(current) and current.num_batches == 0:
            self.step = current.position.step - 1
        elif self._has_rest(current) and self._facts.trains and not self._training.has_unused_gradients():
            self.close(current)
            raise CheckpointError(refusals.RESUMED_PASS_TRAINED_NOTHING)
        self.finish(current)
        self._all.num_run_out += current.counts and current.num_batches > 0
        self._all.end_zip(current)
        self.watch.refuse_if_inexact()

    def _has_rest(self, current: Pass) -> bool:
        return current.is_resumed and self.resume is not None and self.resume.has_rest

    def finish(self, current: Pass) -> None:
        if self._has_rest(current):
            self._count(current)
        if current is self._counted:
            self.epochs_finished += 1
            self._position, self._phase = self._next_start(current.position), Phase.BETWEEN
        self._remove(current)
        self.watch.on_finish(current, self.epochs_finished)

    def close(self, current: Pass, *, is_still_held: bool = False) -> None:
        """Note that the loop has given a pass up. This may run in a finalizer, so it never communicates or raises."""
        current.is_held = is_still_held
        if current.is_open:
            self._all.note_training(self._training)
        if not current.is_open:
            return
        if current.has_zip_ended:
            self.finish(current)
        elif current is self._counted and current.is_at_end():
            later = (other for other in self._all.open if other.owner is self and other.number > current.number)
            if is_still_held or any(other.num_batches == 0 for other in later):
                self._facts = self._facts._replace(counts_its_steps=True)
            self.finish(current)
        else:
            if current is self._counted:
                self._position, self._phase = current.position, Phase.LEFT
            self._remove(current)

    def _remove(self, current: Pass) -> None:
        self._all.remove(current)
        if current in self._candidates:
            self._candidates.remove(current)
        if current is self._counted:
            self._number_at_last_end = self._all.num_begun
            return
        if self._keeps_sweep and not self._can_go_back and current.num_batches:  # What it has read is gone.
            self._position = self._position._replace(sweep=current.position.sweep)
        if current.num_batches:
            self.step = self._position.step if self._counted is None else self._counted.position.step - 1

    def may_count_a_save(self) -> bool:
        """Whether a `save` that doesn't write would change anything, so that it is worth looking for this loader."""
        self._all.note_training(self._training)
        is_undecided = bool(self._candidates) and not self._candidates[-1].counts
        return (
            is_undecided or self.watch.is_watching_batches or (not self.watch.is_saved and bool(self.watch.problem()))
        )

    def note_save(self) -> None:
        self._all.note_training(self._training)
        if self._candidates and self._open_counted is None and not (latest := self._candidates[-1]).is_expected_idle:
            latest.was_saved = True
            # Where each step trains, one untrained batch is a peek's whose iterator was kept, until another follows.
            if latest.num_batches > 1 or self._has_untrained_steps or not self._facts.trains:
                self._count(latest)
        self.watch.on_save(None if self.current()[1] is Phase.BETWEEN else self._open_counted)

    def describe(self, state: SavedState) -> SavedState:
        """Return `state` with this tracker's part of it."""
        epoch, phase, position = self.current()
        facts = self._facts
        if phase is Phase.BETWEEN and self.resume is None:  # Those with which each epoch begins are made again anyway.
            num_to_come = self._passes_between_epochs - (self._all.num_begun - self._number_at_last_end)
            facts = facts._replace(repeated_passes=max(facts.repeated_passes - max(num_to_come, 0), 0))
        return state._replace(epoch=epoch, phase=phase, position=position, loop=facts, refusal=self.watch.problem())

    def restore(self, state: SavedState) -> None:
        self._all.note_training(self._training)
        self.epochs_finished, self._phase, self._position = state.epoch, state.phase, state.position
        self.step = state.position.step
        self._facts = state.loop
        self._counted = None
        self._candidates = []
        self.resume = Resume(self._context, state, self._can_go_back)
        self.watch.on_load(self.resume)
        last_repeated = self._first_number + state.loop.repeated_passes - 1
        self._context.state(RepeatedPasses).expect_up_to(last_repeated, self.resume)
