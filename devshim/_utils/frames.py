"""Finds the user's own line in the stack, so that messages point there and not into a library."""

import functools
import inspect
import os
import sysconfig
import warnings
from types import FrameType

import torch

from .errors import DevshimWarning

_DEVSHIM_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__)
_LIBRARY_PREFIXES = (_DEVSHIM_FOLDER, _TORCH_FOLDER + os.sep, _TORCH_FOLDER + "_xla", "<frozen")
_STANDARD_LIBRARY_FOLDER = sysconfig.get_path("stdlib") + os.sep


def is_devshim_file(filename: str) -> bool:
    return filename.startswith(_DEVSHIM_FOLDER)


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether the file belongs to anything but devshim, torch or Python. A library built on devshim is a user."""
    if filename.startswith(_LIBRARY_PREFIXES):
        return False
    # Installed packages can live inside the standard library's folder.
    return not filename.startswith(_STANDARD_LIBRARY_FOLDER) or "-packages" in filename


def _find_user_frame() -> tuple[FrameType, int]:
    """Return the innermost user frame, and its `stacklevel` as seen from this function's caller."""
    frame = inspect.currentframe()
    assert frame is not None
    stacklevel = 0
    while frame.f_back and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
        stacklevel += 1
    return frame, stacklevel


def user_line() -> str:
    """Return `file:line` of the innermost user frame."""
    frame, _ = _find_user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Issue a `DevshimWarning` that points at the user's line."""
    _, stacklevel = _find_user_frame()
    warnings.warn(message, DevshimWarning, stacklevel=stacklevel)
