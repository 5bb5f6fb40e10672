"""Looks at learning-rate schedulers, whose mistakes may not change a learning rate for many epochs."""

import collections
import copy
import statistics
import types
import warnings
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...._utils.frames import user_line
from ...._utils.log import log_and_ignore
from ..events import Printed
from .journal import Journal, call_before

_FORECAST_STEPS = 1000


class SchedulerWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()  # An optimizer doesn't know its own.

    def install(self) -> None:
        for kind in (LRScheduler, ReduceLROnPlateau):
            call_before(kind, "__init__", lambda scheduler, *_, **__: self._schedulers.add(scheduler))
        call_before(ReduceLROnPlateau, "step", self._record_metric)

    def _record_metric(self, scheduler: ReduceLROnPlateau, metrics: Any, *_: object, **__: object) -> None:
        """The metric is compared as if the program had printed it."""
        text = f"ReduceLROnPlateau's metric: {float(metrics):.5e}"
        self._journal.write(Printed(self._journal.num_updates, user_line(), text))

    def describe(self, optimizer: Optimizer) -> dict[str, float]:
        """Return numbers that say what the optimizer's schedulers will do."""
        numbers: dict[str, float] = collections.defaultdict(float)
        for scheduler in [each for each in self._schedulers if getattr(each, "optimizer", None) is optimizer]:
            name = type(scheduler).__name__
            if isinstance(scheduler, ReduceLROnPlateau):
                numbers[f"best score of the {name}"] += scheduler.best
                numbers[f"count of bad epochs of the {name}"] += scheduler.num_bad_epochs
            else:
                numbers[f"future learning rates of the {name}"] += _forecast(scheduler, optimizer)
        return numbers


def _forecast(scheduler: Any, optimizer: Optimizer) -> float:
    """The scheduler's own count would not do: a new ExponentialLR goes on correctly from a loaded optimizer."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    stand_in = types.SimpleNamespace(param_groups=copy.deepcopy(groups), step=None)
    rates = []
    with warnings.catch_warnings(), log_and_ignore("step a scheduler's copy, which may have a last step", Exception):
        warnings.simplefilter("ignore")
        scheduler_copy = copy.deepcopy(scheduler, {id(optimizer): stand_in})
        for _ in range(_FORECAST_STEPS):
            scheduler_copy.step()
            rates.append(float(stand_in.param_groups[0]["lr"]))
    return statistics.fmean(rates or [0])
