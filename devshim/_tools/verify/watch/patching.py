"""Replaces a module's function everywhere, even for code that took its own reference to it earlier."""

import functools
import gc
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from ...._utils import compat


class Patch:
    """Stands for the function `name` of `module`. A call goes to `handler`, with the original as its first argument."""

    def __init__(self, module: ModuleType, name: str, handler: Callable[..., Any]) -> None:
        self.module = module
        self.name = name
        self.original = getattr(module, name)
        self._handler = handler
        functools.update_wrapper(self, self.original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Like the original, it is pickled by name, so another process gets its own."""
        return getattr, (self.module, self.name)


def install_patches(patches: Iterable[Patch]) -> None:
    by_original = {id(patch.original): patch for patch in patches}
    for patch in by_original.values():
        setattr(patch.module, patch.name, patch)

    # After `from os import remove`, the globals of a module or of an unpickled function hold the original.
    for holder in gc.get_referrers(*(patch.original for patch in by_original.values())):
        if isinstance(holder, dict) and "__builtins__" in holder:
            holder.update({name: by_original[id(value)] for name, value in holder.items() if id(value) in by_original})

    for owner in compat.classes_that_hold_file_functions():
        for name in list(vars(owner)):
            if held := by_original.get(id(getattr(owner, name))):
                setattr(owner, name, held)
