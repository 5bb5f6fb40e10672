"""Hooks on the step of every optimizer, which are there only while they are needed."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


class GlobalStepHook:
    """`register` is one of torch's `register_optimizer_step_*_hook`."""

    def __init__(self, register: Callable[[Any], RemovableHandle], hook: Callable[..., None]) -> None:
        self._register = register
        self._hook = hook
        self._handle: RemovableHandle | None = None
        self._lock = threading.RLock()  # A finalizer may remove it at any moment.

    @property
    def is_installed(self) -> bool:
        return self._handle is not None

    def install(self) -> None:
        with self._lock:
            self._handle = self._handle or self._register(self._hook)

    def remove(self, *, is_in_step: bool) -> None:
        """In a step torch is going through its hooks, and fails if any but the last is removed. It then stays."""
        with self._lock:
            handle = self._handle
            if handle is not None and not (is_in_step and next(reversed(handle.hooks_dict_ref() or ())) != handle.id):
                handle.remove()
                self._handle = None


def call_before_steps(listener: Callable[[Optimizer], None]) -> None:
    """Call `listener` before each step that isn't being compiled. One hook serves all listeners."""
    _listeners[listener] = None
    _BEFORE_STEP.install()


def stop_calling_before_steps(listener: Callable[[Optimizer], None], *, is_in_step: bool) -> None:
    _listeners.pop(listener, None)
    if not _listeners:
        _BEFORE_STEP.remove(is_in_step=is_in_step)


def _call_listeners(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for listener in list(_listeners):
            listener(optimizer)


_listeners: dict[Callable[[Optimizer], None], None] = {}
_BEFORE_STEP = GlobalStepHook(register_optimizer_step_pre_hook, _call_listeners)
