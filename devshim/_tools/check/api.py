"""`check()` and its report."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from ..._runtime import Call, RankContext, current_context
from . import replicas
from .graph_counter import USER_GRAPHS
from .mode import CheckMode


@dataclasses.dataclass
class Report:
    """What `check()` saw. It is filled in when the block ends.

    Attributes:
        steps: The number of steps that ended in the block.
        compiles: The number of graphs that XLA compiled.
        fallbacks: For each operator that fell back to the CPU, how often it did.
        syncs: For each `file:line` that read from a lazy device in mid-step, how often it did.
        findings: One sentence for each problem, with its cure. A healthy loop has none.
    """

    __module__ = "devshim"

    steps: int = 0
    compiles: int = 0
    fallbacks: dict[str, int] = dataclasses.field(default_factory=dict)
    syncs: dict[str, int] = dataclasses.field(default_factory=dict)
    findings: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        heading = f"devshim.check(): steps: {self.steps}, compiles: {self.compiles}, findings: {len(self.findings)}"
        return "\n- ".join([heading, *self.findings])


@contextlib.contextmanager
def check() -> Iterator[Report]:
    """Look for what is wrong or slow in a few training steps. All ranks must enter the block. It is slow on purpose.

    A bad index or label, or a tensor on the wrong device, raises before it reaches the device. Other problems become
    findings, which are printed when the block ends: the first NaN, graphs that recompile, CPU fallbacks, reads in
    mid-step, kernels that are known to differ, and replicas that drift apart or train on the same data.

    Returns:
        A context manager, which gives a `Report`.

    Raises:
        BadIndexError: An index or a label is out of range.
        DevshimError: A tensor is on the wrong device.

    Example:
        >>> with devshim.check() as report:
        ...     loss = torch.nn.functional.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 2]))
        >>> report.findings
        []
    """
    context = current_context()
    report = Report()
    mode = CheckMode(context)
    findings_of_all_ranks: list[str] = []
    try:
        with mode.installed():
            yield report
        # After an error these are skipped, so that nothing more is asked of the device or of the other ranks.
        mode.nans.evaluate(mode.steps)
        if context.world_size > 1:
            findings_of_all_ranks = _compare_with_other_ranks(context, mode)
    finally:
        report.findings = findings_of_all_ranks or list(mode.findings().values())
        report.steps = mode.steps
        report.compiles = mode.compiles
        report.fallbacks = dict(mode.speed.fallbacks)
        report.syncs = dict(mode.speed.syncs)
        if report.findings and (context.rank == 0 or not findings_of_all_ranks):
            print(report, flush=True)


class _RankSummary(NamedTuple):
    findings: dict[str, str]  # By topic.
    weight_checksums: dict[str, int]
    sample_checksums: list[int]


def _compare_with_other_ranks(context: RankContext, mode: CheckMode) -> list[str]:
    """Return each topic's finding from the first rank that has one, and then what differs between the ranks."""
    with USER_GRAPHS.excluding(context.backend):
        summary = _RankSummary(mode.findings(), mode.replicas.weight_checksums(), mode.replicas.sample_checksums)
    summaries = context.channel.all_gather(Call("the end of a check() block"), summary)
    by_topic: dict[str, str] = {}
    for rank, summary in enumerate(summaries):
        for topic, finding in summary.findings.items():
            by_topic.setdefault(topic, f"Rank {rank}: {finding}")
    return [
        *by_topic.values(),
        *replicas.find_drift([summary.weight_checksums for summary in summaries]),
        *replicas.find_same_data([summary.sample_checksums for summary in summaries]),
    ]
