"""Makes the reference run, on one CPU rank. Its first attempts find out how the program must be run."""

import dataclasses
import math
from typing import Any

from .events import BACKWARD, CUT_PASS, LOADER, SHARDED_SPAWN, SPAWN, Load, NewName, Save
from .plan import RunPlan
from .runs import Run, Runner

_EPOCHS_WANTED = 5
_MIN_STEPS_PER_PASS = 3
# The lengths to try if a pass is too short for some optimizer to step in it.
_LONGER_PASSES = (32, 256)


def make_reference(runner: Runner, plan: RunPlan) -> Run:
    def attempt(plan: RunPlan, purpose: str, **changes: Any) -> Run:
        run = runner.run(dataclasses.replace(plan, **changes), purpose)
        while run.failure and (retry := _plan_retry_after_failure(run)):
            run = runner.run(*retry)
        return run

    steps_per_pass = max(plan.steps // _EPOCHS_WANTED, _MIN_STEPS_PER_PASS)
    run = attempt(plan, "the reference", steps_per_pass=steps_per_pass)
    for length in _LONGER_PASSES:
        is_worth_trying = length == _LONGER_PASSES[0] or not run.main.updates
        if _was_cut(run) and run.main.end and run.main.end.idle_optimizers and is_worth_trying:
            run = attempt(run.plan, "the reference, with longer passes", steps_per_pass=max(length, steps_per_pass))
    if not run.failure and not run.main.updates and run.main.line_of(BACKWARD):
        run = attempt(run.plan, "the reference, looking for updates without an optimizer", updates_by_hand=True)
    if run.main.updates and run.plan.steps_per_pass is not None and not run.failure:
        length = _choose_pass_length(run, steps_per_pass)
        if length != run.plan.steps_per_pass and (_was_cut(run) or length < run.plan.steps_per_pass):
            run = attempt(run.plan, f"the reference, with passes of {length} batches", steps_per_pass=length)

    saved_paths = {save.path for save in run.main.all(Save)} | {name.path for name in run.main.all(NewName)}
    run.plan = dataclasses.replace(
        run.plan,
        calls_spawn=run.main.line_of(SPAWN) is not None,
        sharded=run.plan.sharded or run.main.line_of(SHARDED_SPAWN) is not None,
        checkpoint_paths=(run.plan.checkpoint_paths | saved_paths) - run.plan.input_paths,
    )
    return run


def _was_cut(run: Run) -> bool:
    return not run.failure and run.main.line_of(CUT_PASS) is not None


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


def _plan_retry_after_failure(run: Run) -> tuple[RunPlan, str] | None:
    """Return a plan without what may have caused the failure and its purpose, or None if the fault is the program's."""
    plan = run.plan
    loads = run.main.all(Load)
    if loads and not loads[-1].was_found and loads[-1].user_has_file and "FileNotFoundError" in str(run.failure):
        path = loads[-1].path
        if path not in plan.checkpoint_paths:  # The program may have seen the user's file, and so tried to resume.
            return dataclasses.replace(plan, checkpoint_paths=plan.checkpoint_paths | {path}), f"hiding {path}"
        if path not in plan.input_paths:
            return dataclasses.replace(plan, input_paths=plan.input_paths | {path}), f"with a copy of {path}"
    elif hidden := plan.checkpoint_paths - plan.input_paths:  # It may look for its data by listing a folder.
        return dataclasses.replace(plan, input_paths=plan.input_paths | hidden), f"with a copy of {min(hidden)}"
    if plan.seeds_each_sample and not run.has_hung and run.main.line_of(LOADER):
        return dataclasses.replace(plan, steps_per_pass=None, seeds_each_sample=False), "with whole passes"
    return None
