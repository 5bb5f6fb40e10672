"""Why a lazy device is slow: recompiles, fallbacks, host reads, and steps that never end."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _tree
from .._backends.protocol import Backend, Counts
from .._frames import user_line
from .places import running_modules

_READS = re.compile("item|tolist|numpy|cpu|to|copy|equal|allclose|bool|int|float|index|repr|format|array|contains")
_NUMBERS_ARE_DATA = re.compile("[ri]?(add|sub|mul|div|truediv|lerp|clamp|(masked_)?fill|full|where|[gl][te]$|eq$|ne$)")
_PROBE_THEIR_MASKS = (nn.TransformerEncoder, nn.TransformerDecoder)  # which is cheap, and not the user's doing
_PAD = "Pad to a few sizes with devshim.loader(data, pad=...), and mask values instead of dropping them."
_UNBAKE = "Such a number is baked into the graph. Keep it fixed, or pass it as a tensor on the device."


class _Graphs:
    """Tells the user's graphs from those that checks run. Replica threads share it, as they do the backend's counts."""

    def __init__(self) -> None:
        self._lock, self._depth, self._all, self._users = threading.Lock(), 0, Counts(), Counts()

    def of_user(self, backend: Backend, deeper: int = 0) -> Counts:
        with self._lock:
            now = backend.counts() if backend.lazy else self._all
            if not self._depth:
                self._users = Counts(*(own + new - old for own, new, old in zip(self._users, now, self._all)))
            self._all, self._depth = now, self._depth + deeper
            return self._users

    @contextlib.contextmanager
    def uncounted(self, backend: Backend) -> Iterator[None]:
        """For a check's own work, which no check sees or counts."""
        self.of_user(backend, 1)
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self.of_user(backend, -1)


GRAPHS = _Graphs()


class Speed:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._runs_seen = backend, GRAPHS.of_user(backend).executions
        self.fallbacks, self.syncs, self._passes, self._most_passes = (Counter[str]() for _ in range(4))
        self.step: dict[str, list[Any]] = {}  # this step's shapes and numbers, by place
        self._in_new_graphs: dict[str, dict[str, None]] = {}  # the same, over the steps that compiled
        self._new_graphs = 0
        self._pending: set[int] = set()  # the ids of this step's results
        self._fallback_lines: dict[str, str] = {}
        self._read_after_backward: set[str] = set()

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        """Makes one torch call, and notes what it costs."""
        fallbacks, before, line = self._backend.fallbacks(), GRAPHS.of_user(self._backend), user_line()
        result = function(*args, **kwargs)
        runs = GRAPHS.of_user(self._backend).executions - before.executions
        self._runs_seen += runs
        fell_back = Counter(self._backend.fallbacks()) - Counter(fallbacks)
        del fell_back["aten::_local_scalar_dense"]  # that is a read
        results = result if isinstance(result, tuple | list) else [result]
        made = [tensor for tensor in results if torch.is_tensor(tensor) and not tensor.is_cpu]
        # The count of runs alone won't do, since another replica thread may have raised it.
        is_read = bool(runs and not made and _READS.fullmatch(name.strip("_")) and self._pending & {*map(id, tensors)})
        if (fell_back or is_read) and not any(type(module) in _PROBE_THEIR_MASKS for module in running_modules()[-1:]):
            self.fallbacks.update(fell_back)
            self._fallback_lines = dict.fromkeys(fell_back, line) | self._fallback_lines
            self.syncs.update([line] * is_read)
            self._read_after_backward.update([line] * (is_read and "backward" in self._passes))
        if made:
            self._pending.update(map(id, made))
            self.step.setdefault(f"the shape passed to {name}() at {line}", [tuple(t.shape) for t in tensors[:3]])
            if not _NUMBERS_ARE_DATA.match(name.strip("_")):
                baked = int | slice | torch.Size | (float if "pow" in name else int)
                numbers = [leaf for _, leaf in _tree.flatten((args, kwargs)) if isinstance(leaf, baked)]
                self.step.setdefault(f"a Python number in {name}() at {line}", numbers)
        return result

    def note_pass(self, maker: str) -> None:
        if (runs := GRAPHS.of_user(self._backend).executions) > self._runs_seen:  # a step ended, by whatever means
            self._passes, self._runs_seen = Counter(), runs
        self._passes[maker] += 1
        self._most_passes |= self._passes

    def end_step(self, compiled: bool) -> None:
        self._new_graphs += compiled
        for place, values in self.step.items() if compiled else ():
            self._in_new_graphs.setdefault(place, {})[str(values[0] if len(values) == 1 else values)] = None
        self.step, self._pending, self._passes = {}, set(), Counter()

    def findings(self, steps: int) -> Iterator[tuple[str, str]]:
        """By topic. A healthy loop has up to four shapes: full and short batches, in training and in evaluation."""
        changing = [place for place, seen in self._in_new_graphs.items() if len(seen) > max(4, min(steps / 2, 20))]
        recompiled = f"{min(self._new_graphs, steps)} of {steps} steps recompiled the graph"
        if changing:
            place = next((place for place in changing if place.startswith("the shape of")), changing[0])
            values, cure = " -> ".join(list(self._in_new_graphs[place])[:3]), _PAD if "the shape" in place else _UNBAKE
            yield "recompiles", f"{recompiled}, because {place} keeps changing: {values}, and so on. {cure}"
        elif self._new_graphs > max(8, steps * 0.75):
            yield "recompiles", f"{recompiled}. Look for a Python number or a branch that keeps changing. {_UNBAKE}"
        for operator, line in self._fallback_lines.items():
            cure = "Use operators whose result has a fixed shape, such as torch.where, or move it out of the step."
            yield operator, f"{operator} at {line} falls back to the CPU (calls: {self.fallbacks[operator]}). {cure}"
        for line, count in self.syncs.items():
            if line in self._read_after_backward or 0 < steps <= 2 * count:
                cure = "Keep it as a tensor, and call .item() or print it after devshim.mark_step()."
                yield line, f"{line} reads a value in mid-step, which runs an extra graph (reads: {count}). {cure}"
        for maker, count in self._most_passes.items():
            if count >= (3 if not steps else 10 if maker == "backward" else 100):
                cure = "Call devshim.mark_step() after each batch, or take batches from devshim.loader()."
                yield "endless", f"The graph keeps growing: {count} {maker} passes ran and no step ended. {cure}"
