"""`mark_step`."""

import dataclasses

from .._backends import GraphCounts
from .._runtime import RankContext, current_context
from .._runtime.hooks import StepHooks

# A step that compiles adds 2 to the score, and one that doesn't takes 1 away. A few distinct shapes never reach this.
_RECOMPILE_SCORE_LIMIT = 20


def mark_step(*, wait: bool = False) -> None:
    """End a training step. XLA runs the graph recorded so far, and other devices need nothing.

    `loader` calls this between batches. Call it yourself before you read a loss, or if you have no loader. If XLA
    compiles a new graph step after step, it warns once.

    Args:
        wait: Block until this rank's device is idle, as `torch.cuda.synchronize()` does.

    Example:
        >>> loss = devshim.to_device(torch.ones(4)).sum()
        >>> devshim.mark_step()
        >>> loss.item()
        4.0
    """
    end_step(current_context(), wait=wait, by_user=True)


def end_step(context: RankContext, *, wait: bool = False, by_user: bool = False) -> None:
    backend = context.backend
    hooks = context.state(StepHooks).hooks
    if wait or backend.is_lazy:
        backend.end_step(context.device, wait)
    if backend.is_lazy:
        recompiles = context.state(RecompileTracker)
        recompiles.update(backend.graph_counts())
        if recompiles.score >= _RECOMPILE_SCORE_LIMIT and not hooks:  # With a hook, `check()` is running already.
            context.warn_once(
                "recompiling",
                "XLA is compiling a new graph step after step, which is far slower than running one. Usually "
                "an input's shape keeps changing. Run a few steps in `with devshim.check():` to see which.",
            )
    for hook in hooks:
        hook(by_user)


@dataclasses.dataclass
class RecompileTracker:
    """How often one rank's recent steps compiled a new graph."""

    score: int = 0
    last_counts: GraphCounts | None = None

    def update(self, counts: GraphCounts) -> None:
        if self.last_counts is None or counts.compiles > self.last_counts.compiles:
            self.score += 2
        elif counts.executions > self.last_counts.executions:
            self.score = max(self.score - 1, 0)
        self.last_counts = counts
