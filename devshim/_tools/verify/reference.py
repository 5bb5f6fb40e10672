"""Makes the reference run, on one CPU rank. Its first attempts find out how the program must be run."""

import dataclasses
import math
from typing import Any

from .events import Batch, Fact
from .hiding import plan_retry_with_all_files, plan_retry_with_other_files
from .plan import RunPlan
from .runs import Run, Runner

# The numbers of ranks to choose from, the best first.
_WORLD_SIZES = (3, 2, 4, 5, 7)
_EPOCHS_WANTED = 5
_MIN_STEPS_PER_PASS = 3
# The lengths to try if a pass is too short for some optimizer to step in it.
_LONGER_PASSES = (32, 256)


def make_reference(runner: Runner, plan: RunPlan, nprocs: int | None) -> Run:
    """Its plan's `imitated_ranks` is `nprocs`, or else a number that suits the program's batches."""

    def attempt(plan: RunPlan, purpose: str, **changes: Any) -> Run:
        run = runner.run(dataclasses.replace(plan, **changes), purpose)
        while (
            retry := plan_retry_with_other_files(run)
            or _plan_retry_with_whole_passes(run)
            or plan_retry_with_all_files(run)
        ):
            run = runner.run(*retry)
        return run

    steps_per_pass = max(plan.steps // _EPOCHS_WANTED, _MIN_STEPS_PER_PASS)
    run = attempt(plan, "the reference", steps_per_pass=steps_per_pass, imitated_ranks=nprocs or _WORLD_SIZES[0])
    for length in _LONGER_PASSES:
        is_worth_trying = length == _LONGER_PASSES[0] or not run.main.updates
        if _was_cut(run) and run.main.end and run.main.end.idle_optimizers and is_worth_trying:
            run = attempt(run.plan, "the reference, with longer epochs", steps_per_pass=max(length, steps_per_pass))
    if not run.failure and not run.main.updates and run.main.line_of(Fact.BACKWARD):
        run = attempt(run.plan, "the reference, looking for updates without an optimizer", updates_by_hand=True)
    if run.main.updates and run.plan.steps_per_pass is not None and not run.failure:
        length = _choose_pass_length(run, steps_per_pass)
        if length != run.plan.steps_per_pass and (_was_cut(run) or length < run.plan.steps_per_pass):
            run = attempt(run.plan, f"the reference, with epochs of {length} batches", steps_per_pass=length)
    if nprocs is None and not run.failure and (chosen := _choose_world_size(run)) != run.plan.imitated_ranks:
        run = attempt(run.plan, f"the reference, for {chosen} ranks", imitated_ranks=chosen)

    run.plan = dataclasses.replace(
        run.plan,
        calls_spawn=run.main.line_of(Fact.SPAWN) is not None,
        sharded=run.plan.sharded or run.main.line_of(Fact.SHARDED_SPAWN) is not None,
    )
    return run


def _choose_world_size(run: Run) -> int:
    """Every batch needs a sample for each rank. Unequal shares are best: a mean of means is right on equal ones."""
    sizes: dict[str, int] = {}  # The first batch's, by the user's line.
    for batch in run.main.all(Batch):
        if batch.size:
            sizes.setdefault(batch.line, batch.size)
    allowed = [number for number in _WORLD_SIZES if number <= min(sizes.values(), default=number)] or [2]
    trained = [batch.size for update in run.main.updates for batch in update.batches[-1:] if batch.size]
    return next((number for number in allowed if any(size % number for size in trained)), allowed[0])


def _was_cut(run: Run) -> bool:
    return not run.failure and run.main.line_of(Fact.CUT_PASS) is not None


def _choose_pass_length(run: Run, steps_per_pass: int) -> int:
    """Return a number of batches that gives enough steps, and doesn't end inside a window of accumulated gradients."""
    first_updates = {update.optimizer: update for update in reversed(run.main.updates)}
    windows = [(batch.number_in_pass or 0) + 1 for update in first_updates.values() for batch in update.batches[-1:]]
    # A step in a pass's last batch may be the loop's way to use up what is left.
    windows = [window for window in windows if window != run.plan.steps_per_pass] or [1]
    assert run.plan.steps_per_pass is not None
    length = min(windows) * steps_per_pass
    if run.main.has_finished:  # A program with very few epochs gets its steps from longer ones.
        num_epochs = math.ceil(run.main.num_steps * min(windows) / run.plan.steps_per_pass)
        if 2 * num_epochs * steps_per_pass <= run.plan.steps:
            length = min(windows) * (run.plan.steps // num_epochs)
    return math.ceil(length / max(windows)) * max(windows)


def _plan_retry_with_whole_passes(run: Run) -> tuple[RunPlan, str] | None:
    """Return a plan and its purpose, if the run may have failed because its passes were cut."""
    if run.failure and run.plan.steps_per_pass and not run.has_hung and run.main.line_of(Fact.LOADER):
        return dataclasses.replace(run.plan, steps_per_pass=None), "with whole epochs"
    return None
