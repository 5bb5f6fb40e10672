"""Checkpoints.

`save` asks whether a write is due (`schedule.py`) and would lose no gradients (`mid_step.py`). It copies the object
into plain values (`snapshot.py`), brings its tensors to rank 0's host (`host_copy.py`), turns them into bytes
(`archive.py`), and stores those in one step (`storage.py`).

`load` gets the file's contents to the ranks (`reading.py`), checks them against the live objects (`restore.py`), and
then changes all of those or none (`changes.py`).
"""

from .load import load
from .nests import per_rank
from .save import save, state_dict

__all__ = ["load", "per_rank", "save", "state_dict"]
