"""Where the tools attach to the core, which never imports them."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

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


class GivenBatch(NamedTuple):
    """A batch that a loader or `split` gives to the loop."""

    batch: Any
    step: int | None = None  # Its number in a loader's pass.
    is_own: bool = False  # Its size is the user's batch size, and not a share of that.
    size: int | None = None  # The number of samples on all ranks together, if that is known.


@dataclasses.dataclass
class ToolHooks:
    """How a tool such as `verify` watches and steers a whole process. There is one instance, `TOOL_HOOKS`."""

    # A loader's pass ends after this many steps, as if the data had run out. A short last batch stays short.
    max_steps_per_pass: int | None = None
    # Called with each batch that a loader or `split` gives to the loop.
    on_batch: Callable[[GivenBatch], None] | None = None
    # Called with the `data`, `per_rank` and `shard` of each new loader, before it looks at them.
    on_loader: Callable[[Any, bool, bool | None], None] | None = None
    # On one rank too, a batch with fewer samples than this joins its neighbour.
    min_batch_size: int = 1
    # Called with the name, `op` and `weight` of each `backward` and `reduce_gradients`. It returns those to use.
    on_reduction: Callable[[str, str | None, Any], tuple[str | None, Any]] | None = None
    # Called for a model whose batch normalisation is left unsynchronised.
    on_own_batch_statistics: Callable[[], None] | None = None
    # Runs in place of `spawn`, with its `fn`, `args` and `sharded`.
    spawn: Callable[[Callable[..., Any], Sequence[Any], bool], list[Any]] | None = None
    # These give the paths that `save` and `load` use in place of the user's. Every rank calls the second.
    redirect_save: Callable[[str], str] | None = None
    redirect_load: Callable[[str], str] | None = None
    # If set, this decides in place of the clock whether a `save(every=)` to this path is due. Rank 0 is asked.
    is_save_due: Callable[[str], bool] | None = None
    # Called on every rank with the user's path, once `save` has written.
    after_save: Callable[[str], None] | None = None


TOOL_HOOKS = ToolHooks()


@dataclasses.dataclass
class BackgroundWork:
    """Work that must be over before one rank's function counts as finished. Each entry waits for it, and may raise."""

    waits: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # Under `spawn`, this file exists while the work goes on. If another rank fails, the supervisor waits for that.
    marker: Path | None = None


def check_if_requested() -> contextlib.AbstractContextManager[Any]:
    """Return `devshim.check()` if the variable DEVSHIM_CHECK asks for it, and otherwise an empty context."""
    if os.environ.get("DEVSHIM_CHECK", "").strip().lower() in ("", "0", "false", "no", "off"):
        return contextlib.nullcontext()
    check: contextlib.AbstractContextManager[Any] = importlib.import_module("devshim").check()
    return check
