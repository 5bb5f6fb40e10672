"""What a loaded position expects of the program, until a pass counts.

A resumed run must know beforehand which pass gets the rest of the saved one. It expects the passes that the saved run
made before its first that counted, such as a peek or a baseline evaluation. They run as usual, and their draws are then
undone: the unbroken run made them before the save, and not after it.
"""

from collections.abc import Callable

from .._runtime import RankContext
from .._runtime.training_calls import Training
from .._utils.errors import CheckpointError
from . import refusals
from .passes import AllPasses, Pass
from .position import Phase, SavedState


class Resume:
    """One loader's loaded state. `can_go_back` is False for an iterator, whose batches can't be read again."""

    def __init__(self, context: RankContext, state: SavedState, can_go_back: bool) -> None:
        self.state = state
        self.has_rest = state.phase is not Phase.BETWEEN  # Whether the rest of a saved pass is still to come.
        self._can_go_back = can_go_back
        self._training = context.state(Training)
        self._all = context.state(AllPasses)
        self._training_count = self._training.count()
        self._num_run_out = self._all.num_run_out

    @property
    def has_trained_since(self) -> bool:
        return self._training.count() > self._training_count

    @property
    def is_awaited(self) -> bool:
        """Whether the program was in a training loop over this loader, and so should go there first."""
        return self.has_rest and self.state.loop.trains and self.state.phase is not Phase.LEFT

    def offer_rest(self, new: Pass) -> None:
        """Give the rest of the saved pass to a pass that is about to begin, if it is the one."""
        state, facts = self.state, self.state.loop
        # A peek can take the first batch of the rest and give it back, so it needn't be foreseen if there is one.
        foresees_peeks = state.phase in (Phase.LAST_BATCH, Phase.INSIDE_UNKNOWN_LENGTH) or not self._can_go_back
        peeks, longer_passes = new.passes_before
        if longer_passes + foresees_peeks * peeks < facts.longer_passes_before + foresees_peeks * facts.peeks_before:
            new.is_expected_idle = True
        elif self.has_trained_since and not facts.trains:  # It was an evaluation, and the program has gone on.
            self.has_rest = False
        elif self.is_awaited and self._all.num_run_out > self._num_run_out and not self._is_in_another_pass():
            raise CheckpointError(refusals.RESUMED_LATE)
        else:
            new.position = state.position
            new.is_resumed = True
            new.is_at_end = lambda: state.phase is Phase.LAST_BATCH

    def _is_in_another_pass(self) -> bool:
        newest = self._all.num_begun - 1
        return any(other.counts or (other.num_batches and other.number == newest) for other in self._all.open)


class RepeatedPasses:
    """Undoes the draws of the passes, over any of one rank's loaders, with which a resumed program begins."""

    def __init__(self) -> None:
        self._last_number = -1
        self._resume: Resume | None = None
        self._rewinds: list[Callable[[], None]] = []

    def expect_up_to(self, number: int, resume: Resume) -> None:
        self._last_number = max(self._last_number, number)
        self._resume = resume
        self._rewinds.clear()

    def on_begin(self, context: RankContext, number: int, make_rewinder: Callable[[], Callable[[], None]]) -> None:
        if number > self._last_number:
            self._rewind()  # The program has kept the last one's iterator.
            return
        self._rewinds.append(make_rewinder())
        if context.has_device and context.device.type != "cpu":
            state = context.backend.get_rng_state(context.device)
            self._rewinds.append(lambda: context.backend.set_rng_state(context.outside_solo.rank_info, state))

    def on_end(self, number: int) -> None:
        if number == self._last_number:
            self._rewind()

    def _rewind(self) -> None:
        while self._rewinds and self._resume is not None and not self._resume.has_trained_since:
            self._rewinds.pop()()
        self._rewinds.clear()
