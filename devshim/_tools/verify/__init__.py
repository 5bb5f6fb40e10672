"""`verify`: runs the user's program on one rank and on several, and compares the runs.

`procedure.py` decides which runs to make, and `runs.py` launches each. Inside a rank, `watch/` records the program as
the events of `events.py`. `steps.py`, `printed.py` and `resume.py` compare those records and explain what differs.
"""

from .api import verify
from .report import Verification

__all__ = ["Verification", "verify"]
