"""Counts optimizer steps, which tell a training loop from a look at the data."""

import functools
import threading

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


class _Counter(threading.local):  # Replica threads each count their own.
    steps = 0


_counter = _Counter()


def count_optimizer_steps() -> int:
    """Return how many steps this thread's optimizers have taken since this was first called."""
    _install_hook()
    return _counter.steps


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_count_step)


def _count_step(*_: object) -> None:
    if not torch.compiler.is_compiling():  # A compiled step would be compiled again for each value of the counter.
        _counter.steps += 1
