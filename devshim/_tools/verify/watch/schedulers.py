"""Looks at learning-rate schedulers, whose mistakes may not change a learning rate for many epochs."""

import copy
import functools
import gc
import types
import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...._utils.frames import user_line
from ...._utils.log import log_and_ignore
from ..events import Decision
from .journal import Journal

_FORECAST_STEPS = 1000


def watch_plateau_schedulers(journal: Journal) -> None:
    step = ReduceLROnPlateau.step

    @functools.wraps(step)
    def watched_step(scheduler: ReduceLROnPlateau, metrics: Any, *args: Any, **kwargs: Any) -> None:
        journal.write(Decision(journal.step, user_line(), "ReduceLROnPlateau", (float(metrics),)))
        step(scheduler, metrics, *args, **kwargs)

    ReduceLROnPlateau.step = watched_step  # type: ignore[method-assign,assignment]


def forecast_schedules(optimizer: Optimizer) -> dict[str, list[float]]:
    """Return the learning rates that each of the optimizer's schedulers will set, by the scheduler's class."""
    forecasts: dict[str, list[float]] = {}
    for scheduler in gc.get_objects():  # An optimizer doesn't know its schedulers.
        if issubclass(type(scheduler), LRScheduler) and getattr(scheduler, "optimizer", None) is optimizer:
            forecasts.setdefault(type(scheduler).__name__, []).extend(_forecast(scheduler, optimizer))
    return {name: sorted(values) for name, values in forecasts.items()}


def _forecast(scheduler: Any, optimizer: Optimizer) -> list[float]:
    if isinstance(scheduler, ReduceLROnPlateau):
        return [scheduler.best, scheduler.num_bad_epochs]
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    stand_in = types.SimpleNamespace(param_groups=copy.deepcopy(groups), step=None)
    rates = []
    with warnings.catch_warnings(), log_and_ignore("step a scheduler's copy, which may have a last step", Exception):
        warnings.simplefilter("ignore")
        scheduler_copy = copy.deepcopy(scheduler, {id(optimizer): stand_in})
        for _ in range(_FORECAST_STEPS):
            scheduler_copy.step()
            rates.append(float(stand_in.param_groups[0]["lr"]))
    return rates
