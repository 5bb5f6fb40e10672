"""Loads the compiled half of the simulator, whose functions are listed in native/library.cpp."""

import ctypes
import functools
import os

MAX_DEVICES = 16  # This is kMaxDevices in native/driver.h.


@functools.cache
def load():
    path = os.environ.get("SIMCUDA_LIBRARY")
    if path is None:
        raise RuntimeError("This process has no simulated GPUs. Start it with: python tests/simcuda COMMAND")
    library = ctypes.CDLL(path)
    library.simcuda_load()
    return library
