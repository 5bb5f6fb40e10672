"""`verify`: compares a program's run on several ranks with one rank's, and a resumed run with an unbroken one.

`procedure.py` decides which runs to make, and `runs.py` launches each in a `sandbox`. Inside a rank, `watch/` records
the program as the events of `events.py`. `comparison.py` finds what differs between two such records, and `causes.py`
and `resume.py` say why.
"""

from .api import verify
from .report import Verification

__all__ = ["Verification", "verify"]
