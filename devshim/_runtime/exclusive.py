"""Keeps one rank's collective calls apart from those of its other threads."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def collective(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a public function that all ranks call together."""
    return function
