"""Tests whether code gives the same numbers on another backend, or on several ranks. It works under plain pytest."""

from ._devices import backends, device, max_compiles
from ._parity import assert_parity
from ._ranks import assert_same_on_ranks
from ._strategies import tensors

__all__ = ["assert_parity", "assert_same_on_ranks", "backends", "device", "max_compiles", "tensors"]
