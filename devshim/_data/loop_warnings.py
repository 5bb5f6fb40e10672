"""Warns about loops that a saved position would not resume exactly, or whose passes are not its epochs."""

from collections.abc import Callable

from .._runtime.training_calls import count_training_calls
from .call_site import CallSite
from .pass_state import PassState
from .position import Phase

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
_USE_SECOND_LOADER = "Give that pass a loader of its own, with another call of devshim.loader()."
_EXTRA_EPOCH = (
    "The pass at {line} trained nothing, but it ran to its end, so batches.epoch counts it. A loop over "
    f"range(batches.epoch, epochs) then leaves out an epoch. {_USE_SECOND_LOADER}"
)
_TOOK_RESUMED_PASS = (
    "The pass at {line} trained nothing, but it got what was left of the epoch that the checkpoint was saved in. So "
    f"it saw only part of the data, and the training loop missed that part. {_USE_SECOND_LOADER}"
)
_TWO_LOOPS = (
    "This loader is being saved, but two loops take turns with it, at {line} and at {other_line}. Each pass counts in "
    "batches.epoch, and a resumed run gives the saved pass to whichever loop comes first. Make them one loop, or save "
    "only between epochs and keep the epoch's number in the checkpoint."
)
_RESUMED_LATE = (
    "The checkpoint was saved inside the loop at {line}, but this run has trained before it got there. It has repeated "
    "those steps, or taken them too early. If an epoch has several training loops, save only between epochs."
)


class LoopWarnings:
    """Watches the main passes of one loader. `warn` shows each message once."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._is_being_saved = False
        self._is_saved_inside_passes = False
        self._was_epoch_read = False
        self._was_cycled = False
        self._has_left_trained_pass = False
        self._has_left_untrained_pass = False
        self._training_calls_at_load = 0
        self._training_sites: list[CallSite] = []  # The latest comes last.
        self._loops_in_turns: tuple[CallSite, CallSite] | None = None
        self._idle_passes: list[PassState] = []  # Those that ran to their end untrained, since the last training.
        self._extra_epoch: PassState | None = None

    def on_load(self, phase: Phase) -> None:
        self._is_being_saved = True
        self._is_saved_inside_passes = phase in (Phase.INSIDE, Phase.LAST_BATCH)
        self._has_left_trained_pass = False
        self._has_left_untrained_pass = False
        self._training_calls_at_load = count_training_calls()
        self._idle_passes.clear()

    def on_save(self, phase: Phase, open_passes: list[PassState]) -> None:
        self._is_being_saved = True
        self._is_saved_inside_passes |= phase in (Phase.INSIDE, Phase.LAST_BATCH)
        if any(state.is_side_pass and state.is_in_use and state.is_trained_on for state in open_passes):
            self._warn(_TWO_PASSES)

    def on_epoch_read(self) -> None:
        self._was_epoch_read = True

    def on_begin(self, state: PassState, is_nested_in_any_pass: bool) -> None:
        self._was_cycled |= state.site.is_cycled
        was_saved_in_this_loop = state.is_resumed and state.position.phase is not Phase.LEFT
        is_outermost_loop = state.consumer.is_for_loop and not is_nested_in_any_pass
        has_trained = count_training_calls() > self._training_calls_at_load
        if was_saved_in_this_loop and is_outermost_loop and has_trained and state.position.is_trained_on:
            self._warn(_RESUMED_LATE.format(line=state.site.line))

    def on_left_early(self, *, was_training: bool) -> None:
        if was_training:
            self._has_left_trained_pass = True
        else:
            self._has_left_untrained_pass = True

    def on_finish(self, state: PassState) -> None:
        is_new_site = all(state.site != idle.site for idle in self._idle_passes)
        if not state.is_trained_on and is_new_site and (state.num_batches > 0 or state.position.is_trained_on):
            self._idle_passes.append(state)

    def on_training(self, state: PassState) -> None:
        sites = self._training_sites
        if state.site not in sites:
            sites.append(state.site)
        elif state.site != sites[-1] and state.consumer.is_for_loop:
            self._loops_in_turns = self._loops_in_turns or (state.site, sites[-1])
        # A training loop's own pass can go by without an optimizer step, if it accumulates gradients.
        others = [idle for idle in self._idle_passes if idle.site not in sites and not _starts_over(idle, state)]
        self._extra_epoch = self._extra_epoch or next(iter(others), None)
        self._idle_passes.clear()

    def warn_if_inexact(self, is_trained_on: bool) -> None:
        """The `on_` methods may run in a finalizer, so most of them leave the warning to this one."""
        if self._extra_epoch is not None and self._extra_epoch.is_resumed:
            self._warn(_TOOK_RESUMED_PASS.format(line=self._extra_epoch.site.line))
        elif self._extra_epoch is not None and self._was_epoch_read:
            self._warn(_EXTRA_EPOCH.format(line=self._extra_epoch.site.line))
        if not self._is_being_saved:
            return
        if self._was_cycled:
            self._warn(_CYCLED)
        # Once the loop has trained during some pass, one in which it didn't is known to have been a look.
        if self._has_left_trained_pass or (self._has_left_untrained_pass and not is_trained_on):
            self._warn(_LEFT_EARLY)
        if self._loops_in_turns is not None and (self._is_saved_inside_passes or self._was_epoch_read):
            first, second = self._loops_in_turns
            self._warn(_TWO_LOOPS.format(line=first.line, other_line=second.line))


def _starts_over(first: PassState, second: PassState) -> bool:
    """Whether they look like one loop, which calls `iter()` once before it starts and again on `StopIteration`."""
    consumers = first.consumer, second.consumer
    return all(each.expects_stop and not (each.is_for_loop or each.is_evaluation) for each in consumers)
