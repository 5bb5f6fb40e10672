"""Checkpoints.

`save` takes a snapshot of plain values (`snapshot.py`), turns it into bytes (`archive.py`), and stores those in one
step (`storage.py`). `load` goes the other way, and then puts the values into live objects (`restore.py`).
"""

from .api import load, save
from .per_rank import per_rank

__all__ = ["load", "per_rank", "save"]
