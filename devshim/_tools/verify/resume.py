"""Chooses where to restart a run from its checkpoint, and says why the restarted run differs from the unbroken one."""

import collections
import math
from typing import NamedTuple

from .comparison import Comparison, Difference, Subject, are_equal
from .events import Batch, Load, Save, Trace, Update, Wrote
from .hiding import without_numbers
from .plan import SavePoint
from .summaries import Summary, are_same_samples

_MAX_RESTARTS = 4
_IN_MID_EPOCH = "in mid-epoch"
_AT_EPOCH_END = "at an epoch's end"
_WHERE_THE_LOOP_STARTS = (
    "Check where the loop starts after a load: a saved count must be that of the steps or epochs that are done. With a "
    "loader in the state, loop over range(batches.epoch, epochs)."
)
FORGOTTEN_VALUE = (
    "The steps are the same, so it follows from something that the checkpoint doesn't restore. Usually that is a best "
    "score, a counter, `enumerate`, a history or a running total."
)


class Restart(NamedTuple):
    point: SavePoint
    path: str
    moment: str  # Such as "in mid-epoch". It is empty where no loader says what an epoch is.

    def describe(self) -> str:
        return f"the save {self.moment}{' ' * bool(self.moment)}at {self.point.line}"


def choose_restarts(reference: Trace) -> list[Restart]:
    """Choose one save for each line and moment: if possible a few epochs in, so that a restart from 0 shows."""
    total = len(reference.updates)
    training_lines = {batch.line for update in reference.updates for batch in update.batches[-1:]}
    next_batch: Batch | None = None
    choices: dict[tuple[str, str], list[Save]] = {}
    for event in reversed(reference.events):
        if isinstance(event, Batch) and event.line in training_lines and event.number_in_pass is not None:
            next_batch = event
        elif isinstance(event, Save) and 0 < event.num_updates < total:
            moment = "" if next_batch is None else _IN_MID_EPOCH if next_batch.number_in_pass else _AT_EPOCH_END
            choices.setdefault((event.line, moment), []).append(event)
    telling = moments_before_a_skipped_write(reference)
    restarts = []
    for (line, moment), saves in choices.items():
        save = min(saves, key=lambda save: (save.num_updates not in telling, abs(save.num_updates - total / 3)))
        # A timed save in an epoch's last batch is put off until the next batch.
        if not (save.is_timed and moment == _AT_EPOCH_END and (line, _IN_MID_EPOCH) in choices):
            restarts.append(Restart(SavePoint(line, save.num_updates), save.path, moment))
    loaded_paths = paths_loaded_at_start(reference)
    restarts = [restart for restart in restarts if restart.path in loaded_paths] or restarts
    # One in mid-epoch comes first, since it shows best what was forgotten.
    return sorted(restarts, key=lambda each: (each.moment != _IN_MID_EPOCH, each.point.num_updates))[:_MAX_RESTARTS]


def paths_loaded_at_start(trace: Trace) -> set[str]:
    return {load.path for load in trace.all(Load) if load.num_updates == 0}


def moments_before_a_skipped_write(trace: Trace) -> set[int]:
    """Find where a file such as the best model is next due but not written. A run that forgot its score writes it."""
    moments_by_name = collections.defaultdict(list)
    for wrote in trace.all(Wrote):
        for path in wrote.paths if wrote.num_updates else ():
            moments_by_name[without_numbers(path)].append(wrote.num_updates)
    return {
        moment
        for period, *later in moments_by_name.values()
        for due in range(2 * period, len(trace.updates) + 1, period)
        if due not in later
        for moment in range(due - period, due)
    }


def explain_resumed(comparison: Comparison, difference: Difference) -> str:
    """What is as it was at the unbroken run's start has not been restored."""
    if difference.subject is Subject.LENGTH:
        fault = "skipped" if "early" in difference.text else "repeated"
        return f"{difference.text}, so steps are {fault}. {_WHERE_THE_LOOP_STARTS}"
    update, expected = comparison.updates_at(difference)
    unbroken = comparison.expected[difference.rank].updates
    first = next(each for each in unbroken if each.optimizer == expected.optimizer)
    start = f"at step {expected.step} ({update.line}), {difference.text}."
    if difference.subject is Subject.OPTIMIZER:
        return f"{start} The checkpoint forgot a counter that the loop looks at. Save it, or use batches.step."
    if difference.subject is Subject.WEIGHTS:
        if are_equal(Subject.WEIGHTS, update, first):
            return f"{start} They are those of a fresh start, so the checkpoint forgot the model. Put it in the state."
        return f"{start} The checkpoint lacks a part of the model, or is from another step than the loop takes it for."
    if difference.subject is Subject.STATE:
        is_fresh = are_equal(Subject.STATE, update, first)
        return start + " It is empty, so the checkpoint forgot the optimizer. Put it in the state." * is_fresh
    if difference.subject is Subject.SETTING:
        if math.isclose(update.settings[difference.setting], first.settings.get(difference.setting, math.nan)):
            return (
                f"{start} That is as at a fresh start: the checkpoint forgot the scheduler, or the program resets it."
            )
        return (
            f"{start} Its scheduler or count is not in the checkpoint, was saved before its step, or is changed later."
        )
    if _samples(update) and not are_same_samples(_samples(update), _samples(expected)):
        return f"{start} {_explain_samples(update, expected, unbroken)}"
    if update.generators != expected.generators:
        return (
            f"{start} The samples are the same, but the random numbers are not. The checkpoint forgot the random "
            "generators: put `rng = devshim.seed(n)` in the state."
        )
    return (
        f"{start} The weights, samples and random numbers are the same, so the checkpoint forgot something else that "
        "the step uses, such as a counter, a cache, a second model or a hidden state."
    )


def _samples(update: Update) -> list[Summary]:
    return update.batches[-1].tensors if update.batches else update.inputs[:1]


def _explain_samples(update: Update, expected: Update, unbroken: list[Update]) -> str:
    matches = [other for other in unbroken if are_same_samples(_samples(update), _samples(other))]
    match = min(matches, key=lambda other: abs(other.step - expected.step), default=None)
    number_in_pass = update.batches[-1].number_in_pass if update.batches else None
    is_fresh = match is not None and match.step == 1
    if number_in_pass == 0 and (is_fresh or expected.batches[-1].number_in_pass != 0):
        cause = "The checkpoint forgot the loader: put it in the state, and loop over range(batches.epoch, epochs)."
    elif update.generators != expected.generators and (match is None or is_fresh):
        cause = "The checkpoint forgot the random generators: put `rng = devshim.seed(n)` and the loader in the state."
    else:
        cause = _WHERE_THE_LOOP_STARTS
    if match is None:
        return f"It has other samples. {cause}"
    fault = "repeated" if match.step < expected.step else "skipped"
    return f"It has the samples of step {match.step}, so steps are {fault}. {cause}"
