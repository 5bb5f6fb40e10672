"""Calls the C library, for system calls that Python lacks."""

import ctypes
import os
from typing import Any


def call(name: str, *arguments: Any) -> int:
    """Raise an `OSError` if the function fails. Paths and strings are passed as bytes, and numbers as longs."""
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*map(_to_c, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _to_c(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fsencode(value)
    return ctypes.c_long(value) if isinstance(value, int) else value
