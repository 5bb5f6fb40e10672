"""Counts optimizer steps and reductions of gradients, which tell a training loop from a look at the data."""

import functools
import threading

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


class _Counter(threading.local):  # Replica threads each count their own.
    calls = 0


_counter = _Counter()


def count_training_calls() -> int:
    """Return a number that grows whenever this thread trains."""
    _install_hook()
    return _counter.calls


def note_training_call(*_: object) -> None:
    if not torch.compiler.is_compiling():  # A compiled step would be compiled again for each value of the counter.
        _counter.calls += 1


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(note_training_call)
