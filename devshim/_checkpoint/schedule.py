"""Decides when a `save(every=)` is due."""

import dataclasses
import time

from .._runtime import Call, RankContext
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loaders import SavedLoader, is_in_last_batch
from .._utils import pytree
from .state_dicts import is_stateful


@dataclasses.dataclass
class SaveTimer:
    """The clock of one checkpoint."""

    started_at: float
    # A write was due in a pass's last batch. It waits for one call only, since a pass may have just one batch.
    was_postponed: bool = False

    def is_due(self, path: str, interval: float) -> bool:
        if self.was_postponed:
            return True
        if TOOL_HOOKS.is_save_due:
            return TOOL_HOOKS.is_save_due(path)
        return time.monotonic() - self.started_at >= interval

    def restart(self) -> None:
        self.started_at = time.monotonic()
        self.was_postponed = False


@dataclasses.dataclass
class SaveSchedule:
    """One rank's timers."""

    timers: dict[str, SaveTimer] = dataclasses.field(default_factory=dict)

    def timer_for(self, path: str) -> SaveTimer:
        return self.timers.setdefault(path, SaveTimer(time.monotonic()))


def any_loader_in_last_batch(context: RankContext, obj: object) -> bool:
    """Whether `obj`, if it were saved now, would resume as an empty pass on some rank."""
    loaders = [leaf for leaf in pytree.leaves(obj, is_stateful) if isinstance(leaf, SavedLoader)]
    is_last_here = any(is_in_last_batch(loader) for loader in loaders)
    return context.channel.all_reduce(Call("save(), at its loaders' positions"), is_last_here, any)
