"""One pass over a loader: it takes batches from sweeps, moves its position, and ends each step."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from .._ops.mark_step import end_step
from .._ops.to_device import choose_target
from .._runtime import RankContext
from .._runtime.current_batch import BatchInfo, current_batches, show_batch_to_tools
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loaders import ResumeNotes
from .._utils.frames import warn
from .._utils.rng import derive_seed
from .._utils.text import counted
from .collated import guess_num_samples
from .passes import AllPasses
from .plan import LocalBatch, TooFewSamples
from .position import Position, SweepProgress
from .refusals import watch_batch
from .resuming import RepeatedPasses
from .sweep import Sweep, SweepOpener
from .tracker import Tracker


@dataclasses.dataclass
class LoaderState:
    """What the passes over one loader share."""

    opener: SweepOpener
    tracker: Tracker
    seed: int
    orders_drawn: int = 0
    # With `steps=`, the sweep that the next pass goes on with, and the progress that the last one left it at.
    paused: tuple[Sweep, SweepProgress | None] | None = None

    def rewinder(self) -> Callable[[], None]:
        """Return a function that undoes what later passes draw."""
        generators = self.opener.generators
        states, orders_drawn = generators.get_states(), self.orders_drawn

        def rewind() -> None:
            generators.set_states(states)
            self.orders_drawn = orders_drawn

        return rewind


class PassReader:
    """Reads one pass. Making it is a collective call, and draws what `iter` on the plain DataLoader draws."""

    def __init__(self, context: RankContext, loader: LoaderState) -> None:
        self._context = context
        self._loader = loader
        self._tracker = loader.tracker
        self._steps = loader.opener.options.steps
        self._max_steps = min(filter(None, (self._steps, TOOL_HOOKS.max_steps_per_pass)), default=None)
        self._target = choose_target(context, loader.opener.options.device)
        self._batches = current_batches(context)
        self._sweep: Sweep | None = None
        self._is_in_step = False
        self._is_released = False
        self._position_after_errors: Position | None = None

        is_nested = self._tracker.is_inside_counted_pass()
        self._pass = self._tracker.begin()
        context.state(RepeatedPasses).on_begin(context, self._pass.number, loader.rewinder)
        if self._pass.is_resumed and (resume := self._tracker.resume) is not None:
            loader.orders_drawn = resume.state.orders_drawn
            if self._tracker.is_first_to_resume(self._pass):  # This undoes whatever has drawn since the load.
                loader.opener.generators.set_states(resume.state.generators or {})
        try:
            if self._pass.position.sweep is None:
                self._pass.position = self._start_sweep(self._pass.position, sets_epoch=not is_nested)
        except BaseException:
            self.close()
            raise

    def next_batch(self) -> LocalBatch | None:
        """Return the next batch or its error, or None at the end."""
        if self._is_in_step:
            self._is_in_step = False
            self._end_step()
        if self._is_released:
            return None
        try:
            self._tracker.before_batch()
            local = self._read() if self._pass.is_open else None
            if local is None:
                self._run_out()
        except BaseException:
            self.close()
            raise
        return local if local is None or local.error is not None else self._hand_over(local)

    def explain_end(self) -> tuple[str, ...]:
        """Return the arguments of the `StopIteration`, which reaches the user if the loop counts its own steps."""
        if not self._pass.is_resumed:
            return ()
        return (
            f"This pass was resumed from a checkpoint, and had {counted(self._pass.num_batches, 'batch', 'batches')} "
            "left. Write `for batch in batches:`, and read the step's number from batches.step.",
        )

    def _end_step(self) -> None:
        """With `device=`, the program may compute on the rank's device, or never use that at all."""
        context, (device, backend) = self._context, self._target
        if context.has_device:
            end_step(context)
        if backend.is_lazy and not (context.has_device and context.backend is backend):
            backend.end_step(device, False)

    def _read(self) -> LocalBatch | None:
        position = self._position_after_errors or self._pass.position
        if self._max_steps is not None and position.step >= self._max_steps:
            return None
        while True:
            if self._sweep is None:
                position = self._open_sweep(position)
            assert self._sweep is not None
            try:
                local = self._sweep.next_batch()
            except TooFewSamples as too_few:
                position = self._keep_for_next_sweep(position, too_few)
                local = None
            if local is not None:
                break
            if self._steps is None:
                self._pass.position = position
                return None
            if self._sweep.progress.steps == 0:
                raise ValueError(
                    f"steps={self._steps} needs another batch, but the data gives none when it starts over. "
                    "Pass a DataLoader or a list, which can be read again, and not an empty one or an iterator."
                )
            self._sweep.close()
            self._sweep = None
            position = position._replace(sweep=None)
        # This comes before the loop gets the batch, so that a checkpoint saved during the step counts it. A resumed
        # run tries a failed batch again, unless the loop has gone on to a good one.
        position = Position(position.step + 1, position.sweeps, self._sweep.progress)
        self._position_after_errors = None if local.error is None else position
        if local.error is None:
            self._pass.position = position
        return local

    def _keep_for_next_sweep(self, position: Position, too_few: TooFewSamples) -> Position:
        if position.sweep is None or position.sweep.samples == 0:
            raise too_few.as_value_error() from None
        if self._context.rank == 0:
            warn(
                f"This pass has {counted(too_few.num_samples, 'sample')} left, which is fewer than the "
                f"{too_few.num_shards} ranks. They join the first batch of the next pass."
            )
        return position._replace(leftover=position.sweep)

    def _open_sweep(self, position: Position) -> Position:
        loader = self._loader
        if position.sweep is None:
            return self._start_sweep(position, sets_epoch=True)
        if loader.paused is not None and loader.paused[1] is position.sweep:
            self._use(loader.paused[0])
            loader.paused = None
            return position
        if not self._tracker.watch.is_saved:  # A pass that didn't count has read on, and any order will do.
            position = position._replace(sweep=position.sweep._replace(check=None))
        self._use(loader.opener.resume(self._context, position))
        return position

    def _start_sweep(self, position: Position, *, sets_epoch: bool) -> Position:
        loader = self._loader
        seed = derive_seed(loader.seed, loader.orders_drawn)
        loader.orders_drawn += 1
        sweep = loader.opener.start(self._context, position, seed, sets_epoch=sets_epoch)
        self._use(sweep)
        return position._replace(sweep=sweep.progress, sweeps=position.sweeps + 1)

    def _use(self, sweep: Sweep) -> None:
        current, steps, max_steps = self._pass, self._steps, self._max_steps
        self._sweep = sweep
        current.is_at_end = lambda: current.position.step == max_steps or (steps is None and sweep.is_at_end())

    def _hand_over(self, local: LocalBatch) -> LocalBatch:
        current, source = self._pass, self._loader.opener.source
        self._tracker.after_batch(current)
        if current.num_batches <= 2:
            batch, reference = watch_batch(local.batch, self._target.backend.is_lazy)
            local = local._replace(batch=batch)
            current.first_batches += [reference] if reference else []
        if current.position.step == self._steps:
            self._pause_sweep()
        self._record_batch(local)
        self._is_in_step = True
        show_batch_to_tools(
            local.batch, local.global_size, current.position.step - 1, source.per_rank or not source.is_split
        )
        return local

    def _pause_sweep(self) -> None:
        """Keep the sweep, and its workers, for the next pass."""
        loader, position = self._loader, self._pass.position
        if self._sweep is None or self._steps is None or position.sweep is None:
            return
        if loader.paused is not None:
            loader.paused[0].close()
        self._pass.position = position._replace(sweep=position.sweep.detached())
        loader.paused = self._sweep, self._pass.position.sweep
        self._sweep = None

    def _record_batch(self, local: LocalBatch) -> None:
        source, current = self._loader.opener.source, self._pass
        has_peers = self._context.world_size > 1
        if has_peers and not source.is_split and not current.counts and self._tracker.is_inside_counted_pass():
            return  # This rank may be the only one to peek.
        label = None
        # Ranks with data of their own may skip a batch or start over when they like.
        if has_peers and (source.is_split or source.has_distributed_sampler):
            label = f"batch {current.position.step - 1} of the loader's epoch {self._tracker.epochs_finished}"
        local_size = guess_num_samples(local.batch) if local.local_size is None else local.local_size
        self._batches.add(id(self), BatchInfo(local_size, local.global_size if source.is_split else None, label))

    def _run_out(self) -> None:
        current = self._pass
        is_in_another_pass = any(other.num_batches for other in self._context.state(AllPasses).open)
        if current.is_resumed and current.num_batches == 0 and not is_in_another_pass:
            self._context.state(ResumeNotes).had_empty_pass = True
            if self._context.outside_solo.rank == 0:
                epoch = self._tracker.epochs_finished
                notice = f"devshim: the checkpoint was saved in epoch {epoch}'s last batch, so this pass is empty.\n"
                print(notice, end="", file=sys.stderr, flush=True)
        if current.is_open:
            self._tracker.run_out(current)
        self._release(has_run_out=True)

    def close(self) -> None:
        """End the pass where it is. This may run in a finalizer, so it never communicates or warns."""
        if self._loader.opener.source.is_iterator:  # It can't be opened again at the same place.
            self._pause_sweep()
        self._tracker.close(self._pass)
        self._release(has_run_out=False)

    def _release(self, *, has_run_out: bool) -> None:
        if self._is_released:
            return
        self._is_released = True
        context, loader = self._context, self._loader
        if self._sweep is not None:
            self._sweep.close()
        if self._pass.counts:
            loader.opener.history.sweeps = self._pass.position.sweeps
        context.state(RepeatedPasses).on_end(self._pass.number)
        batches = self._batches
        # After a loop inside the training step, the step's own batch is the current one again.
        if (has_run_out or self._pass.num_batches > 1) and len(batches.by_source) > 1:
            batches.remove(id(self))
        else:
            batches.ended_sources.append(id(self))


class BatchIterator:
    """What `iter(batches)` returns. Dropping it ends the pass, so nothing else refers to it."""

    def __init__(self, reader: PassReader, count_steps: Callable[[], int]) -> None:
        self._reader = reader
        self._count_steps = count_steps

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        reader = self._reader
        del self  # An error's traceback keeps this frame, and must not keep the pass and its workers alive.
        local = reader.next_batch()
        if local is None:
            raise StopIteration(*reader.explain_end())
        if local.error is not None:
            raise local.error
        return local.batch

    def __len__(self) -> int:
        return self._count_steps()

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._reader.close()

    def __del__(self) -> None:
        self._reader.close()
