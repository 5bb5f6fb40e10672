"""Decides which pass moves a loader's position.

One pass at a time is the *main pass*, whose position is the loader's. Any other is a *side pass*, which has an order of
its own and leaves no trace: a peek, a pass inside another, or an evaluation on a loader that is also trained on.

A *look* is a pass that began as the main one and turned out to be no training, such as `for x in batches: break`. The
next pass takes the position back to where it was before the look.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from .._runtime.training_calls import count_training_calls
from .._utils.rng import derive_seed
from .call_site import CallSite, Consumer
from .loop_warnings import LoopWarnings
from .pass_state import PassState
from .position import Phase, Position


class _OpenLoops(threading.local):
    """The passes of all loaders that a `for` loop is in. Replica threads each have their own."""

    def __init__(self) -> None:
        self.passes: weakref.WeakSet[PassState] = weakref.WeakSet()


_open_loops = _OpenLoops()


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
        self._warnings = LoopWarnings(warn)
        self._training_calls_at_start = count_training_calls()
        self._main: PassState | None = None
        self._open_passes: list[PassState] = []
        self._locations_of_looks: set[object] = set()
        # Side passes since the position last moved. The count gives each its own order.
        self._num_side_passes = 0
        self._training_calls_at_first_side_pass = 0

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

    def read_epoch(self) -> int:
        self._warnings.on_epoch_read()
        return self.position_without_look().epochs_finished

    def position_without_look(self) -> Position:
        """Return the position to save. In a program that trains, a look shows before the next pass begins."""
        main = self._main
        if main is None or main.is_in_use:
            return self.position
        main.note_training()
        program_trains = main.training_calls_at_start > self._training_calls_at_start
        is_known = main.position_before.is_trained_on or (program_trains and main.consumer.may_take_one_batch)
        return main.position_if_undone() if is_known and self._is_look(main) else self.position

    def begin(self, site: CallSite, consumer: Consumer) -> PassState:
        """Start a pass. Its position has no sweep if it should start a new one."""
        state = PassState(site, consumer, self.position, self.position)
        if self._is_side_pass(site, consumer):
            self._begin_side_pass(state)
        else:
            self._begin_main_pass(state)
        self._open_passes.append(state)
        self._warnings.on_begin(state, any(other.is_open for other in _open_loops.passes))
        if consumer.is_for_loop:
            _open_loops.passes.add(state)
        self._warnings.warn_if_inexact(self.position.is_trained_on)
        return state

    def _is_side_pass(self, site: CallSite, consumer: Consumer) -> bool:
        if site.is_peek or (consumer.is_evaluation and self.position.is_trained_on):
            return True
        if consumer.may_take_one_batch and self.is_resuming and self.position.phase is Phase.LAST_BATCH:
            return True  # The resumed pass has no batch to give.
        main = self._main
        if main is None or not main.is_open:
            return False
        if main.consumer.is_for_loop or consumer.is_evaluation:
            return True
        # An iterator in a variable stays open for good, even if nobody will use it again.
        return not (main.position.phase is Phase.LAST_BATCH or (main.num_batches <= 1 and not main.is_trained_on))

    def _begin_side_pass(self, state: PassState) -> None:
        position = self.position_without_look()
        if self._num_side_passes == 0:
            self._training_calls_at_first_side_pass = count_training_calls()
        self._num_side_passes += 1
        order = derive_seed(position.sweeps_started, position.epochs_finished, self.step, self._num_side_passes)
        state.position = Position(position.seed, sweeps_started=-order, epochs_finished=position.epochs_finished)

    def _begin_main_pass(self, state: PassState) -> None:
        if self._main is not None:
            self._settle(self._main, state)
        state.position_before = self.position
        state.is_resumed = self.is_resuming
        if self.is_resuming:
            state.position = self.position
        else:
            state.position = self.position.at_start_of_pass(keeps_sweep=self._keeps_sweep)
        self.is_resuming = False
        self._main = state

    def _is_look(self, state: PassState) -> bool:
        if state.is_trained_on or not self._can_go_back or state.site.location in self._locations_of_looks:
            return False
        if state.has_finished or state.position.phase is Phase.LAST_BATCH:
            return state.num_batches == 1 and state.consumer.may_take_one_batch and state.position.is_trained_on
        return state.num_batches <= 1 or state.position.is_trained_on

    def _settle(self, previous: PassState, following: PassState) -> None:
        """Decide what the last main pass was, now that another begins: a look, an epoch, or one that was left early."""
        # A line that looks again and again is how this loop draws its batches. It must not get the same one each time.
        is_same_loop = previous.site == following.site
        if self._is_look(previous) and not is_same_loop:
            self._locations_of_looks.add(previous.site.location)
            previous.was_taken_for_a_look = True
            self.position = previous.position_if_undone()
            self.is_resuming = previous.is_resumed
        elif previous.has_finished or previous.position.phase is Phase.LAST_BATCH:
            self.finish(previous)
            self._warnings.on_finish(previous)
            self._locations_of_looks.clear()
        elif previous.is_trained_on or previous.is_resumed or (is_same_loop and previous.num_batches > 1):
            self._warnings.on_left_early(was_training=True)
        elif previous.num_batches > 1 and not previous.position.is_trained_on:
            self._warnings.on_left_early(was_training=False)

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
            if state.is_trained_on and state.num_batches.bit_count() == 1:  # Most steps skip this.
                self._note_training_loop(state)
                self._warnings.warn_if_inexact(is_trained_on=True)

    def _note_training_loop(self, state: PassState) -> None:
        self._locations_of_looks.clear()
        self._warnings.on_training(state)

    def _make_main_if_it_is_the_training_loop(self, state: PassState) -> None:
        main = self._main
        if main is None or state.consumer.is_evaluation:
            return
        if state.was_taken_for_a_look and not main.is_trained_on:
            state.was_taken_for_a_look = False
            self._main = state
        elif state.is_trained_on and state.consumer.is_for_loop and main.is_open and not main.consumer.is_for_loop:
            if main.is_trained_on or main.is_resumed:
                self._warnings.on_left_early(was_training=True)
            state.position = state.position._replace(sweeps_started=self.position.sweeps_started)
            self._main = state

    def finish(self, state: PassState) -> None:
        """Note that a pass has run to its end."""
        if state.is_resumed and state.num_batches == 0:
            self.step = state.position.steps_in_pass - 1
        state.has_finished = True
        self._end(state, state.position.after_finishing(keeps_sweep=self._keeps_sweep))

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
        state.position = position
        state.note_training()
        state.is_open = False
        self._open_passes.remove(state)
        if state is self._main:
            self.position = state.position
            if state.is_trained_on:
                self._note_training_loop(state)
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
            self._warnings.on_left_early(was_training=True)

    def save(self) -> dict[str, Any]:
        for state in self._open_passes:
            if state.is_in_use:
                state.note_training()
        main = self._main
        if main is not None and main.is_in_use and main.is_trained_on:
            self.position = self.position._replace(is_trained_on=True)
            self._note_training_loop(main)
        position = self.position_without_look()
        self._warnings.on_save(position.phase, self._open_passes)
        self._warnings.warn_if_inexact(position.is_trained_on)
        # A loop that trains on nothing but peeks never moves the position, so its count is all there is to resume.
        trains_on_peeks = count_training_calls() > self._training_calls_at_first_side_pass
        return position.to_state() | {"side_passes": self._num_side_passes if trains_on_peeks else 0}

    def load(self, position: Position, num_side_passes: int) -> None:
        self.position = position
        self.step = position.steps_in_pass
        self.is_resuming = position.phase is not Phase.BETWEEN
        self._main = None
        self._locations_of_looks.clear()
        self._num_side_passes = num_side_passes
        self._training_calls_at_first_side_pass = count_training_calls()
        self._warnings.on_load(position.phase)
