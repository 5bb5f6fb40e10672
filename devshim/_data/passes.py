"""One pass over a loader: it takes batches from sweeps, moves its position, and ends each step."""

import dataclasses
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from .._ops.mark_step import end_step
from .._ops.seed import SeedHistory
from .._runtime import RankContext
from .._runtime.current_batch import BatchInfo, current_batches, show_batch_to_tools
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loaders import ResumeNotes
from .._utils import compat
from .._utils.text import counted
from .call_site import CallSite, Consumer
from .collated import guess_num_samples
from .pass_state import PassState
from .plan import LocalBatch, TooFewSamples
from .position import Phase, Position, SweepProgress
from .source import DataSource
from .sweep import Sweep, SweepOpener
from .tracker import PositionTracker


class _PausedSweep(NamedTuple):
    sweep: Sweep
    progress: SweepProgress | None
    source: DataSource


@dataclasses.dataclass
class LoaderState:
    """What the passes over one loader share."""

    opener: SweepOpener
    tracker: PositionTracker
    steps: int | None
    warn: Callable[[str], None]
    paused: _PausedSweep | None = None  # With `steps=`, the sweep that the next pass goes on with.

    def load(self, position: Position, num_side_passes: int) -> None:
        self.tracker.load(position, num_side_passes)
        self.paused = None
        _just_finished.num_steps = None


class _JustFinished(threading.local):
    """The length of the pass that has just run out, until any loader gives another batch.

    When the first loader of a `zip` runs out, the others are dropped without being asked again.
    """

    num_steps: int | None = None


_just_finished = _JustFinished()


class Pass:
    """One iteration over a loader. It begins when its first batch is asked for."""

    def __init__(self, context: RankContext, loader: LoaderState, site: CallSite) -> None:
        self._context = context
        self._loader = loader
        self._tracker = loader.tracker
        self._site = site
        self._state: PassState | None = None
        self._sweep: Sweep | None = None
        self._is_over = False
        self._is_in_step = False
        self._knows_its_length = False
        self._position_before_error: Position | None = None

    def next_batch(self, caller: FrameType) -> LocalBatch | None:
        """Return the next batch or its error, or None at the end."""
        if self._is_in_step:
            self._is_in_step = False
            end_step(self._context)
        if self._is_over:
            return None
        if self._state is None:
            self._state = self._begin(Consumer.of(caller))
        try:
            local = self._read(self._state)
        except BaseException:
            self.close()
            raise
        if local is None:
            self._finish(self._state)
        else:
            self._advance(self._state, local)
        return local

    def explain_end(self) -> tuple[str, ...]:
        """Return the arguments of the `StopIteration`, which reaches the user if the loop counts its own steps."""
        if self._state is None or not self._state.is_resumed or self._state.consumer.expects_stop:
            return ()
        return (
            f"This pass was resumed from a checkpoint, and had {counted(self._state.num_batches, 'batch', 'batches')} "
            "left. Write `for batch in batches:`, and read the step's number from batches.step.",
        )

    def _begin(self, consumer: Consumer) -> PassState:
        self._context.state(SeedHistory).note_run()
        state = self._tracker.begin(self._site, consumer)
        sweep = state.position.sweep
        length = self._loader.opener.source.dataset_length() if sweep is not None else None
        if state.is_resumed and sweep is not None and sweep.dataset_length not in (None, length):
            self._loader.warn(
                f"The loader's position was saved on a dataset of {sweep.dataset_length} samples, and this one has "
                f"{length}. The position is not used: this pass starts afresh."
            )
            state.position = state.position.at_start_of_pass(keeps_sweep=False)._replace(leftover=None)
            state.is_resumed = False
        return state

    def _max_steps(self) -> int | None:
        limits = [limit for limit in (self._loader.steps, TOOL_HOOKS.max_steps_per_pass) if limit is not None]
        return min(limits, default=None)

    def _read(self, state: PassState) -> LocalBatch | None:
        max_steps = self._max_steps()
        if max_steps is not None and state.position.steps_in_pass >= max_steps:
            return None
        while (local := self._read_from_sweep(state)) is None:
            if self._loader.steps is None:
                return None
            assert state.position.sweep is not None
            if state.position.sweep.steps == 0:
                raise ValueError(
                    f"steps={self._loader.steps} needs another batch, but the data gives none when it starts over. "
                    "Pass a DataLoader or a list, which can be read again, and not an empty one or an iterator."
                )
            state.position = state.position._replace(sweep=None)
            self._sweep = None
        if max_steps is not None and state.position.steps_in_pass + 1 == max_steps:
            return local._replace(is_last=True)
        return local if self._loader.steps is None else local._replace(is_last=False)

    def _read_from_sweep(self, state: PassState) -> LocalBatch | None:
        if self._sweep is None:
            self._sweep = self._open_sweep(state)
        try:
            return next(self._sweep, None)
        except TooFewSamples as too_few:
            progress = state.position.sweep
            if progress is None or progress.samples == 0:
                raise too_few.as_value_error() from None
            self._loader.warn(
                f"This pass has {counted(too_few.num_samples, 'sample')} left, which is fewer than the "
                f"{too_few.num_shards} ranks. They join the first batch of the next pass."
            )
            state.position = state.position._replace(leftover=progress)
            return None

    def _open_sweep(self, state: PassState) -> Sweep:
        loader = self._loader
        if loader.paused is not None and self._tracker.is_main(state):
            paused = loader.paused
            loader.paused = None
            if paused.progress == state.position.sweep and paused.source is loader.opener.refresh():
                return paused.sweep
            paused.sweep.close()
        # With `steps=`, a sweep outlasts the user's epoch, so the user's `set_epoch` can't say which order it has.
        always_sets_epoch = loader.steps is not None
        state.position, sweep = loader.opener.open(self._context, state.position, always_sets_epoch=always_sets_epoch)
        return sweep

    def _advance(self, state: PassState, local: LocalBatch) -> None:
        """This comes before the loop gets the batch, so that a checkpoint saved during the step counts it."""
        previous_position = state.position
        state.position = previous_position.after_batch(local.advance, is_last=bool(local.is_last))
        self._knows_its_length = local.is_last is not None
        _just_finished.num_steps = None
        if local.error is not None:
            self._position_before_error = self._position_before_error or previous_position
            return
        self._position_before_error = None
        self._tracker.after_batch(state)
        if local.is_last:
            self._pause_sweep(state)
        if self._context.world_size > 1:
            self._record_batch(state, local)
        self._is_in_step = True
        source = self._loader.opener.source
        show_batch_to_tools(local.batch, state.position.steps_in_pass - 1, source.per_rank or not source.is_split)

    def _pause_sweep(self, state: PassState) -> None:
        loader = self._loader
        if self._sweep is not None and loader.steps is not None and self._tracker.is_main(state):
            loader.paused = _PausedSweep(self._sweep, state.position.sweep, loader.opener.source)
            self._sweep = None

    def _record_batch(self, state: PassState, local: LocalBatch) -> None:
        source = self._loader.opener.source
        label = f"batch {state.position.steps_in_pass - 1} of the loader's epoch {state.position.epochs_finished}"
        if source.is_split:
            info = BatchInfo(local.local_size, local.global_size, label)
        elif self._tracker.is_main(state) or not current_batches(self._context).by_source:
            local_size = guess_num_samples(local.batch) if local.local_size is None else local.local_size
            # Ranks with data of their own may skip a batch or start over when they like.
            is_in_step_with_others = source.has_distributed_sampler and self._tracker.is_main(state)
            info = BatchInfo(local_size, None, label if is_in_step_with_others else None)
        else:
            return  # This rank may be the only one to peek.
        current_batches(self._context).add(id(self), info)

    def _finish(self, state: PassState) -> None:
        was_empty = state.is_resumed and state.num_batches == 0
        self._context.state(ResumeNotes).had_empty_pass |= was_empty
        if was_empty and self._context.outside_solo.rank == 0:
            epoch = state.position.epochs_finished
            notice = f"devshim: the checkpoint was saved in epoch {epoch}'s last batch, so this pass is empty.\n"
            print(notice, end="", file=sys.stderr, flush=True)
        _just_finished.num_steps = state.position.steps_in_pass
        self._tracker.finish(state)
        self._release(state)

    def close(self) -> None:
        """End the pass where it is. This may run in a finalizer, so it never communicates or warns."""
        if self._is_over:
            return
        state = self._state
        if state is None:
            self._is_over = True
            self._skip_if_zipped()
            return
        if self._position_before_error is not None:  # A resumed run will try the failed batch again.
            state.position = self._position_before_error
        ended_with_zip = not self._knows_its_length and _just_finished.num_steps == state.position.steps_in_pass
        if state.num_batches > 0 and (state.position.phase is Phase.LAST_BATCH or ended_with_zip):
            self._tracker.finish(state)
        else:
            self._tracker.leave(state)
        self._release(state)

    def _skip_if_zipped(self) -> None:
        position = self._tracker.position
        if self._tracker.is_resuming and _just_finished.num_steps == position.steps_in_pass:
            has_no_length = self._loader.steps is None and self._loader.opener.source.num_batches() is None
            self._tracker.skip_resumed_pass(was_complete=position.phase is Phase.LAST_BATCH or has_no_length)

    def _release(self, state: PassState) -> None:
        self._is_over = True
        if self._loader.opener.source.is_iterator:  # It can't be opened again at the same place.
            self._pause_sweep(state)
        if self._sweep is not None:
            self._sweep.close()
        if self._context.world_size == 1:
            return
        batches = current_batches(self._context)
        # After a loop inside the training step, the step's own batch is the current one again.
        if state.consumer.is_evaluation or (state.num_batches > 1 and len(batches.by_source) > 1):
            batches.remove(id(self))
        else:
            batches.ended_sources.append(id(self))


class BatchIterator:
    """What `iter(batches)` returns. Dropping it ends the pass, so the `Pass` never refers to it."""

    def __init__(self, current_pass: Pass, count_steps: Callable[[], int]) -> None:
        self._pass = current_pass
        self._count_steps = count_steps

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        current_pass = self._pass
        del self  # An error's traceback keeps this frame, and must not keep the pass and its workers alive.
        local = current_pass.next_batch(compat.caller_frame())
        if local is None:
            raise StopIteration(*current_pass.explain_end())
        if local.error is not None:
            raise local.error
        return local.batch

    def __len__(self) -> int:
        return self._count_steps()

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._pass.close()

    def __del__(self) -> None:
        self._pass.close()
