"""`verify`."""

from typing import Any


class Verification:
    """What `verify()` found."""


def verify(fn: Any) -> Verification:
    """Check a port."""
    raise NotImplementedError
