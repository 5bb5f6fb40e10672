"""Keeps a run away from the user's files. The kernel lets it write to one scratch folder, and nowhere else.

So it doesn't matter what writes, or when it is killed. The program still sees the user's files, and may seem to change
them. `overlay.py` arranges that for the whole file system, without copying anything. It needs a mount namespace, which
macOS and most containers don't give. There the program runs in a copy of its folder's small files (`mirror.py`), and
the kernel refuses other writes (`read_only.py`).
"""

from .sandbox import Sandbox

__all__ = ["Sandbox"]
