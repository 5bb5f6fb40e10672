"""Decides which pass moves a loader's position, and warns where a saved position would not resume exactly.

One pass at a time is the *main pass*, whose position is the loader's. Any other is a *side pass*, which has an order of
its own and leaves no trace: a peek, a pass inside another, or an evaluation on a loader that is also trained on.

A *look* is a pass that began as the main one and turned out to be no training, such as `for x in batches: break`. The
next pass takes the position back to where it was before the look.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._runtime.optimizer_steps import count_optimizer_steps
from .._utils.rng import derive_seed
from .call_site import CallSite, Consumer
from .position import Phase, Position

_USE_STEPS = "Pass steps= to loader(), in place of islice, cycle, break or a zip of unequal loaders."
_LEFT_EARLY = (
    "This loader is being saved, but a pass was left early and another was started. A resumed run carries on with "
    f"the pass that was saved, to its end, so it would take other steps than this one. {_USE_STEPS}"
)
_CYCLED = (
    "This loader is being saved, but itertools.cycle replays its first pass from memory. A resumed run would repeat "
    f"only the batches that were left of that pass. {_USE_STEPS}"
)
_TWO_PASSES = (
    "This loader is being saved while the loop trains on two passes over it at once. Only the first one's position "
    "is saved. Make a second loader for the other, and save both."
)


@dataclasses.dataclass(eq=False)
class PassState:
    """What the tracker knows of one pass."""

    site: CallSite
    consumer: Consumer
    position: Position
    position_before: Position  # The loader's, before this pass began.
    optimizer_steps_at_start: int
    is_resumed: bool = False
    # A plain DataLoader draws one number for each pass. One that only a resumed run makes would shift later draws.
    draws_like_data_loader: bool = True
    is_open: bool = True
    num_batches: int = 0  # Those that it gave in this run.
    is_trained_on: bool = False
    was_taken_for_a_look: bool = False

    def note_training(self) -> None:
        if not self.is_trained_on and count_optimizer_steps() > self.optimizer_steps_at_start:
            self.is_trained_on = True
            self.position = self.position._replace(is_trained_on=True)


class PositionTracker:
    """One loader's position, and the passes over it.

    Args:
        position: Where the loader starts.
        keeps_sweep: Whether a new pass goes on with the last one's sweep, as with `steps=`.
        can_go_back: Whether the data can be read again, as an iterator can't.
        warn: Shows a warning, once for each message.
    """

    def __init__(self, position: Position, keeps_sweep: bool, can_go_back: bool, warn: Callable[[str], None]) -> None:
        self.position = position
        self.step = 0
        self.is_resuming = False  # Whether the next pass carries on with a loaded one.
        self._keeps_sweep = keeps_sweep
        self._can_go_back = can_go_back
        self._warn = warn
        self._main: PassState | None = None
        self._open_passes: list[PassState] = []
        self._was_just_loaded = False
        self._locations_of_looks: set[object] = set()
        # Side passes since the position last moved. The count gives each its own order.
        self._num_side_passes = 0
        self._optimizer_steps_at_first_side_pass = 0
        # What would make a saved position resume inexactly. Nothing is said unless the loader is saved or loaded.
        self._is_being_saved = False
        self._was_cycled = False
        self._has_left_trained_pass = False
        self._has_left_untrained_pass = False

    @property
    def has_open_pass(self) -> bool:
        return bool(self._open_passes)

    def upcoming_sweep_number(self) -> int:
        """Return the number of the sweep that is being read, or else of the one that the next pass will read."""
        is_going_on = self.is_resuming or (self._main is not None and self._main.is_open)
        if is_going_on and self.position.sweep is not None:
            return self.position.sweep.number
        return self.position.sweeps_started

    def is_main(self, state: PassState) -> bool:
        return state is self._main

    def begin(self, site: CallSite, consumer: Consumer) -> PassState:
        """Start a pass. Its position has no sweep if it should start a new one."""
        state = PassState(site, consumer, self.position, self.position, count_optimizer_steps())
        if self._is_side_pass(site, consumer):
            self._begin_side_pass(state)
        else:
            self._begin_main_pass(state)
        self._open_passes.append(state)
        self._was_cycled |= site.is_cycled
        self._warn_if_inexact()
        return state

    def _is_side_pass(self, site: CallSite, consumer: Consumer) -> bool:
        if site.is_peek or (consumer.is_evaluation and self.position.is_trained_on):
            return True
        main = self._main
        if main is None or not main.is_open:
            return False
        if main.consumer.is_for_loop or consumer.is_evaluation:
            return True
        # An iterator in a variable stays open for good, even if nobody will use it again.
        return not (main.position.phase is Phase.LAST_BATCH or (main.num_batches <= 1 and not main.is_trained_on))

    def _begin_side_pass(self, state: PassState) -> None:
        position = self.position
        if self._num_side_passes == 0:
            self._optimizer_steps_at_first_side_pass = count_optimizer_steps()
        self._num_side_passes += 1
        order = derive_seed(position.sweeps_started, position.epochs_finished, self.step, self._num_side_passes)
        state.position = Position(position.seed, sweeps_started=-order, epochs_finished=position.epochs_finished)
        is_nested = self._main is not None and self._main.is_open
        state.draws_like_data_loader = not state.site.is_peek and (is_nested or not self._was_just_loaded)

    def _begin_main_pass(self, state: PassState) -> None:
        previous = self._main
        if previous is not None and previous.is_open and previous.position.phase is Phase.LAST_BATCH:
            self.finish(previous)
        elif previous is not None and previous.position.phase is not Phase.BETWEEN:
            self._settle_unfinished(previous, state)
        state.position_before = self.position
        state.is_resumed = self.is_resuming
        if self.is_resuming:
            state.position = self.position
        else:
            state.position = self.position.at_start_of_pass(keeps_sweep=self._keeps_sweep)
        self.is_resuming = False
        self._main = state

    def _settle_unfinished(self, previous: PassState, following: PassState) -> None:
        """Undo the main pass if it was only a look. Otherwise note that it was left early."""
        is_untrained = not previous.is_trained_on
        is_look = is_untrained and (previous.num_batches <= 1 or previous.position.is_trained_on)
        # A line that looks again and again is how this loop draws its batches. It must not get the same one each time.
        is_repeated = previous.site.location in self._locations_of_looks or previous.site == following.site
        if is_look and not is_repeated and self._can_go_back:
            self._locations_of_looks.add(previous.site.location)
            previous.was_taken_for_a_look = True
            self.position = previous.position_before
            self.is_resuming = previous.is_resumed
            following.draws_like_data_loader = not self._was_just_loaded
        elif not is_untrained or previous.is_resumed:
            self._has_left_trained_pass = True
        elif not is_look:
            self._has_left_untrained_pass = True

    def after_batch(self, state: PassState) -> None:
        """Note that `state.position` has moved on by one batch, which the loop is about to get."""
        state.num_batches += 1
        state.note_training()
        self.step = state.position.steps_in_pass - 1
        if state is not self._main and state.num_batches > 1:
            self._make_main_if_it_is_the_training_loop(state)
        if state is self._main:
            self.position = state.position
            self._num_side_passes = 0
            if state.position.phase is Phase.LAST_BATCH and not state.consumer.expects_stop:
                self.position = state.position.after_finishing(keeps_sweep=self._keeps_sweep)
            if state.is_trained_on:
                self._was_just_loaded = False
                self._locations_of_looks.clear()

    def _make_main_if_it_is_the_training_loop(self, state: PassState) -> None:
        main = self._main
        if main is None or state.consumer.is_evaluation:
            return
        if state.was_taken_for_a_look and not main.is_trained_on:
            state.was_taken_for_a_look = False
            self._main = state
        elif state.is_trained_on and state.consumer.is_for_loop and main.is_open and not main.consumer.is_for_loop:
            self._has_left_trained_pass |= main.is_trained_on or main.is_resumed
            state.position = state.position._replace(sweeps_started=self.position.sweeps_started)
            self._main = state

    def finish(self, state: PassState) -> None:
        """Note that a pass has run to its end."""
        if state.is_resumed and state.num_batches == 0:
            self.step = state.position.steps_in_pass - 1
        self._end(state, state.position.after_finishing(keeps_sweep=self._keeps_sweep))
        if state is self._main:
            self._was_just_loaded = False
            self._locations_of_looks.clear()

    def leave(self, state: PassState) -> None:
        """Note that the loop has dropped a pass before its end."""
        if state.num_batches > 0:
            self._end(state, state.position.after_leaving())
            return
        # It failed at its first batch, so it is as if it had never begun.
        self._end(state, state.position_before)
        if state is self._main:
            self.is_resuming = state.is_resumed
            self._main = None

    def _end(self, state: PassState, position: Position) -> None:
        if not state.is_open:
            return
        state.is_open = False
        state.position = position
        state.note_training()
        self._open_passes.remove(state)
        if state is self._main:
            self.position = state.position
        elif self._main is not None and self._main.is_open:
            self.step = self._main.position.steps_in_pass - 1
        elif self._main is None:
            self.step = self.position.steps_in_pass

    def skip_resumed_pass(self, *, was_complete: bool) -> None:
        """End the loaded pass unread. `zip` does that to its later loaders when its first one has no batch left."""
        self.is_resuming = False
        if was_complete:
            self.position = self.position.after_finishing(keeps_sweep=self._keeps_sweep)
        else:
            self._has_left_trained_pass = True

    def save(self) -> dict[str, Any]:
        self._is_being_saved = True
        main = self._main
        if main is not None and main.is_open and (main.consumer.is_for_loop or main.num_batches > 1):
            main.note_training()
            self.position = self.position._replace(is_trained_on=main.position.is_trained_on)
        self._warn_if_inexact()
        if main is not None and any(state.is_trained_on and self._is_second_pass(state) for state in self._open_passes):
            self._warn(_TWO_PASSES)
        # A loop that trains on nothing but peeks never moves the position, so its count is all there is to resume.
        trains_on_peeks = count_optimizer_steps() > self._optimizer_steps_at_first_side_pass
        return self.position.to_state() | {"side_passes": self._num_side_passes if trains_on_peeks else 0}

    def _is_second_pass(self, state: PassState) -> bool:
        return state is not self._main and state.position.sweeps_started < 0

    def load(self, position: Position, num_side_passes: int) -> None:
        self.position = position
        self.step = position.steps_in_pass
        self.is_resuming = position.phase is not Phase.BETWEEN
        self._main = None
        self._was_just_loaded = True
        self._locations_of_looks.clear()
        self._num_side_passes = num_side_passes
        self._optimizer_steps_at_first_side_pass = count_optimizer_steps()
        self._is_being_saved = True
        self._has_left_trained_pass = False
        self._has_left_untrained_pass = False

    def _warn_if_inexact(self) -> None:
        if not self._is_being_saved:
            return
        if self._was_cycled:
            self._warn(_CYCLED)
        # Once an optimizer has stepped during some pass, one in which none did is known to have been a look.
        if self._has_left_trained_pass or (self._has_left_untrained_pass and not self.position.is_trained_on):
            self._warn(_LEFT_EARLY)
