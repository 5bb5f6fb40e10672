"""A hook on the step of every optimizer, which is there only while it is needed."""

import threading
from collections.abc import Callable
from typing import Any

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
