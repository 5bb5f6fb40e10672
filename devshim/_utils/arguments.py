"""Checks on the arguments that several public functions share. Each takes the argument's name for its message."""

import operator
import os
from collections.abc import Sequence
from typing import Any


def check_choice(value: object, choices: Sequence[str], argument: str) -> str:
    """Return `value` as one of `choices`, whatever its letter case and surrounding spaces."""
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    error_type = ValueError if isinstance(value, str) else TypeError
    raise error_type(f"{argument} is {value!r}. Use one of: {', '.join(choices)}.")


def check_int(value: Any, argument: str, low: int, high: int | None = None) -> int:
    """Return `value` as an int from `low` to `high`, both included."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} is {value!r}, a {type(value).__name__}. Pass a whole number.")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{argument} is {number}. Pass a whole number {allowed}.")
    return number


def check_seconds(value: Any, argument: str) -> float:
    """Return `value` as a number of seconds. Zero is allowed."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{argument} is {value!r}, a {type(value).__name__}. Pass a number of seconds.")
    if not value >= 0:  # Written this way round, it refuses NaN too.
        raise ValueError(f"{argument} is {value!r}. Pass a number of seconds that is not negative.")
    return float(value)


def is_variable_on(name: str) -> bool:
    """Whether an environment variable that is a switch, such as DEVSHIM_SHARDED, is on."""
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")
