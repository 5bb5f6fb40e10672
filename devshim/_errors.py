"""devshim's error types, and the checks that several calls make on their arguments."""

import operator
from collections.abc import Sequence
from typing import Any


class DevshimError(Exception):
    """The base of every error that is devshim's own."""

    __module__ = "devshim"


class BackendError(DevshimError, RuntimeError):
    """The backend that was asked for is missing, broken or taken."""

    __module__ = "devshim"


class RankError(DevshimError, RuntimeError):
    """A rank died or exited before its function returned."""

    __module__ = "devshim"


class RankTimeout(DevshimError, TimeoutError):
    """Some ranks waited too long for the others."""

    __module__ = "devshim"


class MismatchError(DevshimError, RuntimeError):
    """The ranks are in different calls, or passed values that do not fit together."""

    __module__ = "devshim"


class CheckpointError(DevshimError, OSError):
    """A checkpoint can't be written, is damaged, or does not fit what it is loaded into."""

    __module__ = "devshim"


class BadIndexError(DevshimError, IndexError):
    """An index or a label is out of range. Raised under `check()`."""

    __module__ = "devshim"


class DevshimWarning(UserWarning):
    """The category of devshim's warnings, for `warnings.filterwarnings`."""

    __module__ = "devshim"


def one_of(value: object, choices: Sequence[str], argument: str) -> str:
    """`value` as one of `choices`, whatever its letter case and surrounding spaces."""
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{argument} is {value!r}. Use one of: {', '.join(choices)}.")


def whole_number(value: Any, argument: str, low: int, high: int | None = None) -> int:
    """`value` as an int from `low` to `high`, both included."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} is {value!r}, a {type(value).__name__}. Pass a whole number.")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{argument} is {number}. Pass a whole number {allowed}.")
    return number


def seconds(value: Any, argument: str) -> float:
    """`value` as a number of seconds, zero included."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{argument} is {value!r}, a {type(value).__name__}. Pass a number of seconds.")
    if not value >= 0:
        raise ValueError(f"{argument} is {value!r}. Pass a number of seconds that is not negative.")
    return float(value)
