"""Where the tools attach to the core, which never imports them."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Iterator
from typing import Any, Protocol

from .context import RankContext


class StepHook(Protocol):
    def __call__(self, by_user: bool) -> None:
        """Called when a step has ended. `by_user` is True for `mark_step()`, and False when a loader ended it."""


@dataclasses.dataclass
class StepHooks:
    """One rank's step hooks."""

    hooks: list[StepHook] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def step_hook(context: RankContext, hook: StepHook) -> Iterator[None]:
    """Call `hook` at the end of each step in the block."""
    hooks = context.state(StepHooks).hooks
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


def check_if_requested() -> contextlib.AbstractContextManager[Any]:
    """Return `devshim.check()` if the variable DEVSHIM_CHECK asks for it, and otherwise an empty context."""
    if os.environ.get("DEVSHIM_CHECK", "").strip().lower() in ("", "0", "false", "no", "off"):
        return contextlib.nullcontext()
    check: contextlib.AbstractContextManager[Any] = importlib.import_module("devshim").check()
    return check
