"""Data loading. `loader.py` describes the path of a batch."""

from .loader import Batches, loader

__all__ = ["Batches", "loader"]
