"""The batch that `loader` or `split` gave last, from which `backward` and `Averages` take their default weight."""

import dataclasses
import threading
from typing import Any, NamedTuple

import torch

from .context import RankContext
from .hooks import TOOL_HOOKS, GivenBatch


class BatchInfo(NamedTuple):
    """What is known of one local batch."""

    local_size: int | None  # This rank's number of samples, or None if the batch doesn't show it.
    global_size: int | None  # The sum over the ranks, or None if they would have to ask each other.
    label: str | None  # Says which batch it is, if all ranks should be at the same one.


@dataclasses.dataclass
class CurrentBatches:
    """One rank's latest batch from each source, which is a loader's pass or `split`."""

    # By the source's id, with the latest last.
    by_source: dict[int, BatchInfo] = dataclasses.field(default_factory=dict)
    # The sources that have ended. Their batches count until any source gives another.
    ended_sources: list[int] = dataclasses.field(default_factory=list)
    # By source, the local and global sizes of the batches that it has given since the last backward pass.
    fresh_sizes: dict[int, set[tuple[int, int]]] = dataclasses.field(default_factory=dict)
    has_training_batch: bool = False  # Whether the latest batch was given with gradients enabled.
    evaluation_size: int | None = None  # This rank's share of a batch that was split under `no_grad` after that one.
    # Whether the backward pass of a gather or of a layer has mixed the ranks' gradients since the latest batch came.
    has_mixed_by_gather: bool = False
    has_mixed_by_layer: bool = False
    _thread: int | None = None  # The one that got it.

    @property
    def latest(self) -> BatchInfo | None:
        latest = next(reversed(self.by_source.values()), None)
        # A thread that prefetches is further ahead on one rank than on another.
        return latest._replace(label=None) if latest and self._thread != threading.get_ident() else latest

    def add(self, source: int, info: BatchInfo) -> None:
        while self.ended_sources:
            self.remove(self.ended_sources.pop())
        self.by_source.pop(source, None)
        self.by_source[source] = info
        self._thread = threading.get_ident()
        self.forget_mixing()
        if info.local_size is not None and info.global_size:
            self.fresh_sizes.setdefault(source, set()).add((info.local_size, info.global_size))
        self.has_training_batch = torch.is_grad_enabled()
        self.evaluation_size = None

    def forget_mixing(self) -> None:
        self.has_mixed_by_gather = self.has_mixed_by_layer = False

    def remove(self, source: int) -> None:
        self.by_source.pop(source, None)
        self.fresh_sizes.pop(source, None)
        self.has_training_batch = bool(self.by_source)

    def take_fresh_sizes(self) -> set[tuple[int, int]]:
        """Return the local and global sizes of the batches that came since this was last called."""
        sizes = {size for sizes in self.fresh_sizes.values() for size in sizes}
        self.fresh_sizes.clear()
        self.evaluation_size = None
        return sizes


class _BatchesOfSolo(CurrentBatches):
    """A rank that works alone for a while must find its share of the step unchanged afterwards."""


def current_batches(context: RankContext) -> CurrentBatches:
    return context.state(CurrentBatches if context.parent is None else _BatchesOfSolo)


def show_batch_to_tools(batch: Any, size: int | None, step: int | None = None, is_own: bool = False) -> None:
    if TOOL_HOOKS.on_batch is not None:
        TOOL_HOOKS.on_batch(GivenBatch(batch, step, is_own, size))
