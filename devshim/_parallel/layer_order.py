"""Lets the ranks sum a layer's statistics without agreeing on each layer.

The ranks learn the order of the layers, by agreeing on each one the first time. From then on, one agreement covers the
layers that are expected to follow. A rank that does anything else first sends zeros for those, so that no other rank is
left waiting. Its next call says what it left out, and so matches only if all ranks did the same.
"""

import collections
from typing import NamedTuple

import torch

from .._ops.all_reduce import sum_agreed
from .._runtime import Call, RankContext
from .._runtime.control.messages import LEFT_OUT


class _Sum(NamedTuple):
    name: str
    model_number: int
    size: int
    dtype: torch.dtype
    device: torch.device


class LayerOrder:
    """One rank's. It is the same on all ranks for as long as they agree."""

    def __init__(self) -> None:
        self.num_models = 0
        self._successors: dict[_Sum, _Sum | None] = {}  # None if nothing follows, or not always the same.
        self._expected: collections.deque[_Sum] = collections.deque()
        self._last: _Sum | None = None  # None once another call has come after it.
        self._are_shares_equal = False

    def add_model(self) -> int:
        self._successors.clear()
        self.num_models += 1
        return self.num_models

    def sum(self, context: RankContext, name: str, model_number: int, count: int, flat: torch.Tensor) -> torch.Tensor:
        """Sum `flat` over the ranks, and maybe overwrite it. `count` is this rank's number of values a channel."""
        this = _Sum(name, model_number, len(flat), flat.dtype, flat.device)
        with context.channel.lock:
            if self._expected and self._expected[0] == this:
                self._expected.popleft()
            else:
                self._agree(context, this, count)
            self._last = this
            return self._sum(context, flat)

    def _sum(self, context: RankContext, flat: torch.Tensor) -> torch.Tensor:
        return sum_agreed(context, [flat], in_graph=self._are_shares_equal)[0]

    def _agree(self, context: RankContext, this: _Sum, count: int) -> None:
        if self._last is not None and not self._expected:
            self._successors.setdefault(self._last, this)
        following = {this: None}
        while (successor := self._successors.get(next(reversed(following)))) and successor not in following:
            following[successor] = None
        details = (f"statistics: {this.dtype} ({this.size},)", f"{len(following) - 1} more layers follow")
        counts = context.channel.all_reduce(Call(this.name, details), count, lambda all_: (len(set(all_)), sum(all_)))
        if counts[1] <= 1:
            raise ValueError(f"In training, {this.name} needs more than one value for each channel, over all ranks.")
        self._are_shares_equal = counts[0] == 1
        self._expected.extend(list(following)[1:])
        context.channel.before_next_call.append(lambda: self._end_sequence(context))

    def _end_sequence(self, context: RankContext) -> None:
        if self._expected:
            context.channel.details_for_next_call += (f"{LEFT_OUT} {self._expected[0].name}",)
        if self._last is not None and (self._expected or self._last not in self._successors):
            self._successors[self._last] = None
        self._last = None
        while self._expected:
            left_out = self._expected.popleft()
            self._sum(context, torch.zeros(left_out.size, dtype=left_out.dtype, device=left_out.device))
