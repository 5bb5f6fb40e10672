"""Checkpoints.

`save` copies the object into plain values (`snapshot.py`), brings its tensors to rank 0's host (`host_copy.py`), turns
them into bytes (`archive.py`), and stores those in one step (`storage.py`). `load` gets the file's contents to the
ranks (`reading.py`), checks them against the live objects (`restore.py`), and then changes those (`changes.py`).
"""

from .export import state_dict
from .load import load
from .per_rank import per_rank
from .save import save

__all__ = ["load", "per_rank", "save", "state_dict"]
