"""Data loading. `loader.py` describes the path of a batch."""

from .loader import Batches, loader
from .split import split

__all__ = ["Batches", "loader", "split"]
