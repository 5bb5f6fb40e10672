"""`check()`: says what is wrong, and where."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch.nn.modules import module as every_module

from .._agreement import Call
from .._step import observing_steps
from .._world import current
from . import replicas
from .speed import GRAPHS
from .watcher import Watcher

__all__ = ["Report", "check"]


@dataclasses.dataclass
class Report:
    """What `check()` saw. It is filled in when the block ends."""

    steps: int = 0
    compiles: int = 0
    fallbacks: dict[str, int] = dataclasses.field(default_factory=dict)
    syncs: dict[str, int] = dataclasses.field(default_factory=dict)
    findings: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        head = f"devshim.check(): steps: {self.steps}, compiles: {self.compiles}, findings: {len(self.findings)}"
        return "\n- ".join([head, *self.findings])


@contextlib.contextmanager
def check() -> Iterator[Report]:
    """Raises at a bad index or a tensor on the wrong device, and reports what is slow or wrong. Slow on purpose.

    The ranks compare their replicas when the block ends, so all must enter it. For one alone, use `solo()`.
    """
    session, report, compared = current(), Report(), []
    watcher = Watcher(session)
    try:
        with contextlib.ExitStack() as undo, observing_steps(session, watcher.end_step):
            undo.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code hides its calls
            undo.enter_context(every_module.register_module_forward_pre_hook(watcher.before_module))
            hook = every_module.register_module_forward_hook(watcher.after_module, with_kwargs=True, always_call=True)
            undo.callback(every_module._global_forward_hooks_with_kwargs.pop, undo.enter_context(hook).id, None)
            undo.enter_context(watcher)
            undo.push(watcher.unwatched)  # Ctrl-C skips the hook that would end it
            yield report
        watcher.settle_nans()  # after an error, nothing more is asked of the device or of the other ranks
        if session.size > 1:
            with GRAPHS.uncounted(session.backend):
                own = watcher.findings(), replicas.weight_checksums(watcher.trained), watcher.samples
            found, weights, samples = zip(*session.link.share(Call("the end of a check() block"), own))
            firsts = {topic: (rank, each[topic]) for rank, each in reversed(list(enumerate(found))) for topic in each}
            compared = [f"Rank {rank}: {text}" for rank, text in firsts.values()]
            compared += replicas.compare(weights, samples)
    finally:
        report.findings = compared or list(watcher.findings().values())
        report.steps, report.compiles = watcher.steps, watcher.compiles
        report.fallbacks, report.syncs = dict(watcher.speed.fallbacks), dict(watcher.speed.syncs)
        if report.findings and (session.rank == 0 or not compared):
            print(report, flush=True)
