"""`devshim migrate`: ports a program's source to devshim. It needs the extra `migrate`.

It looks at one file at a time, and never follows a value into or out of a function. An edit is made only if the program
does the same on its one device afterwards. What that leaves open, a run's errors and `verify` settle.

`port.py` has the order of the edits. Each finds its place in Python's own syntax tree and changes only those
characters, so the rest of the file stays as it was.
"""

from .files import Outcome, migrate

__all__ = ["Outcome", "migrate"]
