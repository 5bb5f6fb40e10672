"""Simulated GPUs for a CPU build of torch. README.md says what they model.

This module is what tests ask. Importing it starts nothing, and does not import torch.
"""

import os

from . import _library


def is_active():
    """Whether the GPUs of this process are simulated."""
    return "SIMCUDA_LIBRARY" in os.environ


def contexts():
    """The indices of the devices on which this process has opened a context, in order.

    On a real GPU each context takes hundreds of megabytes, so a rank should open one only.
    """
    library = _library.load()
    return [index for index in range(_library.MAX_DEVICES) if library.simcuda_has_context(index)]


def driver_has_started():
    """Whether this process has started the driver, after which its forks can't use CUDA."""
    return bool(_library.load().simcuda_driver_has_started())
