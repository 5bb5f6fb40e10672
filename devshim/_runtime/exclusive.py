"""Keeps one rank's collective calls apart from those of its other threads."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .discovery import current_context

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def collective(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a public function that communicates more than once, so that no other thread's call comes in between."""

    @functools.wraps(function)
    def with_lock(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        context = current_context()
        if context.world_size == 1:
            return function(*args, **kwargs)
        with context.channel.lock:
            return function(*args, **kwargs)

    return with_lock
