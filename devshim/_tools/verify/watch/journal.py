"""What all the watchers of one rank share: the plan, the count of steps, and the file of events."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...._backends.sharding import gather_whole, is_spread
from ...._runtime import RankContext
from ...._utils import compat, pytree
from ...._utils.arrays import is_array
from ...._utils.frames import user_line
from ..events import Fact, Observed, events_file, serialize
from ..plan import Role, RunPlan
from ..summaries import Summary

_MAX_TENSORS_SUMMARIZED = 8
_SECONDS_OF_DELAY = 0.02


class Enough(BaseException):
    """Ends the user's program at the plan's limit. `except Exception` doesn't catch it."""


class Journal:
    def __init__(self, plan: RunPlan, context: RankContext) -> None:
        self.plan = plan
        self.context = context
        self.is_natural = plan.role is Role.NATURAL
        self.step = 0
        self.num_updates = 0
        self.has_begun_training = False  # It has run a backward pass.
        self.is_in_backward = False
        self.batch_sizes: set[int] = set()  # The sizes of all dimensions in the latest batch.
        self.last_progress = time.monotonic()
        self.longest_pause = 0.0
        self._facts: set[Fact] = set()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._file = events_file(plan.folder, context.rank).open("wb", buffering=0)
        self.is_over = False  # The program has ended.
        self.is_closed = False

    @property
    def is_recording(self) -> bool:
        """A DataLoader's worker inherits every hook, and must ignore them."""
        return not self.is_closed and os.getpid() == self._pid

    def write(self, event: object) -> None:
        if self.is_recording:
            with self._lock, compat.disable_torch_function():
                self._file.write(serialize(event))

    def observe(self, fact: Fact, line: str | None = None) -> None:
        if fact not in self._facts:
            self._facts.add(fact)
            self.write(Observed(fact, line or user_line()))

    def note_progress(self) -> None:
        if self.plan.is_slowed:
            time.sleep(_SECONDS_OF_DELAY + (time.monotonic() - self.last_progress) / 5)
        now = time.monotonic()
        self.longest_pause = max(self.longest_pause, now - self.last_progress)
        self.last_progress = now

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the tensors whole, on the CPU."""
        return self.context.backend.download([gather_whole(t) if is_spread(t) else t for t in tensors])

    def summarize(self, tree: Any) -> list[Summary]:
        """Summarize the data in a nest. What a model has computed is left out."""
        with compat.disable_torch_function():
            tensors = [tensor for tensor in map(_as_data, pytree.leaves(tree)) if tensor is not None]
            return [Summary.of(tensor) for tensor in self.download(tensors[:_MAX_TENSORS_SUMMARIZED])]


def call_before(owner: Any, name: str, note: Callable[..., object]) -> None:
    """Have each call of a function or method call `note` first, with the same arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, watched)


def _as_data(leaf: object) -> torch.Tensor | None:
    value: Any = leaf
    if is_array(value) and value.dtype.kind in "biuf":
        value = torch.tensor(value.astype("float64"), device="cpu")
    if type(value) is not torch.Tensor or value.grad_fn is not None or value.is_nested or value.is_meta:
        return None
    # Inside `vmap` and the like, a tensor has no values to read.
    return value if value.ndim and value.layout is torch.strided and not compat.is_in_func_transform() else None
