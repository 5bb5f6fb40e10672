"""Finds the user's own line in a stack, so that messages point there and not into a library."""

import functools
import os
import sys
import sysconfig
import warnings
from types import FrameType

import torch

from ._errors import DevshimWarning

_DEVSHIM = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__)  # no separator, so that torch_xla matches too
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_devshim_file(filename: str) -> bool:
    return filename.startswith(_DEVSHIM)


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether this is anything but devshim, torch or Python itself. A library built on devshim is a user."""
    if filename.startswith((_DEVSHIM, _TORCH + os.sep, _TORCH + "_xla", "<frozen")):
        return False
    return not filename.startswith(_STANDARD_LIBRARY) or "-packages" in filename


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and not is_user_file(frame.f_code.co_filename):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    """`file:line` of the innermost user frame."""
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, DevshimWarning, stacklevel=_user_frame()[1])
