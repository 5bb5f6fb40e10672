"""Chooses where to restart a run from its checkpoint, and compares the restarted run with the unbroken one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._utils.text import counted
from .events import Batch, Load, Save, Trace, Update
from .plan import SavePoint
from .rounding import is_same_optimizer
from .runs import Run
from .summaries import Summary, are_same_samples, distances

_MAX_RESTARTS = 4
# A resumed run should be equal bit for bit. This leaves room for kernels whose threads add in any order.
_TOLERANCE = 1e-4
_IN_MID_EPOCH = "in mid-epoch"
_AT_EPOCH_END = "at an epoch's end"


class Restart(NamedTuple):
    point: SavePoint
    path: str
    moment: str  # Such as "in mid-epoch". It is empty where no loader says what an epoch is.

    def describe(self) -> str:
        return f"the save {self.moment}{' ' * bool(self.moment)}at {self.point.line}"


def choose_restarts(reference: Trace) -> list[Restart]:
    """Choose one save for each line and moment: if possible a few epochs in, so that a restart from 0 shows."""
    training_lines = {batch.line for update in reference.updates for batch in update.batches[-1:]}
    next_batch: Batch | None = None
    choices: dict[tuple[str, str], list[Save]] = {}
    for event in reversed(reference.events):
        if isinstance(event, Batch) and event.line in training_lines and event.number_in_pass is not None:
            next_batch = event
        elif isinstance(event, Save) and 0 < event.step < reference.num_steps:
            moment = "" if next_batch is None else _IN_MID_EPOCH if next_batch.number_in_pass else _AT_EPOCH_END
            choices.setdefault((event.line, moment), []).append(event)
    loaded_paths = {load.path for load in reference.all(Load) if load.step == 0}
    restarts = []
    for (line, moment), saves in choices.items():
        save = min(saves, key=lambda save: abs(save.step - reference.num_steps / 3))
        # A timed save in an epoch's last batch is put off until the next batch.
        if not (save.is_timed and moment == _AT_EPOCH_END and (line, _IN_MID_EPOCH) in choices):
            restarts.append(Restart(SavePoint(line, save.step), save.path, moment))
    restarts = [restart for restart in restarts if restart.path in loaded_paths] or restarts
    return sorted(restarts, key=lambda restart: restart.point.step)[:_MAX_RESTARTS]


def compare_resumed(resumed: Run, unbroken: Run, num_updates_saved: int) -> str | None:
    """Explain the first difference between a resumed run and the unbroken one's updates after the save."""
    pairs_by_rank = [
        list(zip(trace.updates, whole.updates[num_updates_saved:]))
        for trace, whole in zip(resumed.traces, unbroken.traces)
    ]
    for offset, pairs in enumerate(zip(*pairs_by_rank)):
        for (update, expected), whole in zip(pairs, unbroken.traces):
            cause = _compare_update(update, expected, whole.updates, num_updates_saved + offset)
            if cause := cause or (_compare_models(update, expected) if offset == 0 else None):
                return f"step {expected.step} ({update.line}) {cause}"
    if resumed.failure:
        return f"the program {resumed.failure}"
    num_extra = len(resumed.main.updates) - len(unbroken.main.updates[num_updates_saved:])
    cure = "Start the outer loop where the checkpoint was, as in `for epoch in range(batches.epoch, epochs)`."
    if num_extra > 0 and unbroken.main.has_finished:
        return f"the program goes on where an unbroken run ends, so steps are repeated. {cure}"
    if num_extra < 0 and resumed.main.has_finished:
        return f"the program ends {counted(-num_extra, 'step')} early, so steps are skipped. {cure}"
    return None


def _compare_update(update: Update, expected: Update, unbroken: Sequence[Update], index: int) -> str | None:
    if len(update.weights) != len(expected.weights):
        return (
            f"steps another optimizer than the unbroken run does, at {expected.line}. The checkpoint forgot a counter "
            "that the loop looks at. Use batches.step in place of enumerate, or save the counter."
        )
    causes = []
    if _differ(update.weights, expected.weights):
        causes.append(
            "has other weights. The checkpoint forgot the model or a part of it, or was saved before the step that it "
            "counts. Put the model in the state, and save after optimizer.step()."
        )
    if _differ(update.optimizer_state, expected.optimizer_state):
        causes.append("has another optimizer state. The checkpoint forgot the optimizer: put it in the state.")
    if cause := _compare_schedules(update, expected):
        causes.append(cause)
    if _samples(update) and not are_same_samples(_samples(update), _samples(expected)):
        causes.append(_explain_samples(update, expected, unbroken, index))
    if not causes and _differ(update.gradients, expected.gradients):
        causes.append(_explain_gradients(update, expected))
    return " It also ".join(causes) or None


def _compare_models(update: Update, expected: Update) -> str | None:
    for name, hashes in (update.models or {}).items():
        expected_hashes = (expected.models or {}).get(name, hashes)
        # A run that has gone on for longer may hold copies that are no longer in use.
        if len(hashes) == len(expected_hashes) and hashes != expected_hashes:
            return (
                f"has other weights in a model of the class {name}, which it doesn't train. The checkpoint forgot "
                "that model, such as an average of the weights: put it in the state, and save after it is updated."
            )
    return None


def _differ(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    return len(actual) != len(expected) or max(distances(actual, expected), default=0) > _TOLERANCE


def _compare_schedules(update: Update, expected: Update) -> str | None:
    cure = "The checkpoint forgot the scheduler, or the count of steps that sets the rate: put it in the state."
    for name, value in update.settings.items():
        if not math.isclose(value, expected.settings.get(name, value), rel_tol=1e-6):
            return (
                f"has the {name} {value:g} in place of {expected.settings[name]:g}. {cure} If it is there, save after "
                "scheduler.step()."
            )
    for name, rates in (update.schedules or {}).items():
        expected_rates = (expected.schedules or {}).get(name, rates)
        if len(rates) != len(expected_rates) or not all(map(math.isclose, rates, expected_rates)):
            return f"has a {name} that will set other learning rates later on. {cure}"
    return None


def _samples(update: Update) -> list[Summary]:
    return update.batches[-1].tensors if update.batches else update.inputs[:1]


def _explain_samples(update: Update, expected: Update, unbroken: Sequence[Update], index: int) -> str:
    matches = [
        other
        for other in unbroken
        if is_same_optimizer(other, expected) and are_same_samples(_samples(update), _samples(other))
    ]
    match = min(matches, key=lambda other: abs(other.step - expected.step), default=None)
    has_loader = bool(update.batches) and update.batches[-1].number_in_pass is not None
    if has_loader and update.batches[-1].number_in_pass == 0 and (match is None or match.step < expected.step):
        cause = "The checkpoint forgot the loader: put it in the state, and loop over range(batches.epoch, epochs)."
    elif not has_loader and update.generators != expected.generators and (match is None or match.step == 1):
        cause = (
            "The checkpoint forgot the random generators, or where the loop was in its data. Put `rng = "
            "devshim.seed(n)` and the step's number in the state."
        )
    else:
        cause = (
            "Check where the loop starts after a load: a saved count must be that of the steps or epochs that are "
            "done. A loader that is in the state carries on by itself."
        )
    if match is None:
        return f"has other samples. {cause}"
    if match.step < expected.step:
        return f"has the samples of step {match.step}, so steps are repeated. {cause}"
    return f"has the samples of step {match.step}, so steps are skipped. {cause}"


def _explain_gradients(update: Update, expected: Update) -> str:
    if update.generators != expected.generators:
        return (
            "has other gradients, from other random numbers. The checkpoint forgot the random generators: put "
            "`rng = devshim.seed(n)` in the state, and draw nothing between the load and the loop."
        )
    return (
        "has other gradients, from the same weights and samples. The checkpoint forgot something else that the step "
        "uses: a counter (use batches.step in place of enumerate), gradients that were being accumulated, a second "
        "model, or a hidden state, which needs devshim.per_rank."
    )
