"""Tests whether code gives the same numbers on another backend. It works under plain pytest, with no set-up."""

from ._devices import backends, device, max_compiles
from ._parity import assert_parity
from ._strategies import tensors

__all__ = ["assert_parity", "backends", "device", "max_compiles", "tensors"]
