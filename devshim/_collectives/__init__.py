"""Calls that all ranks make together. Each begins with an agreement, on which small values ride."""

from .broadcast import broadcast
from .gather import gather
from .reduce import reduce
from .waiting import barrier, main_first

__all__ = ["barrier", "broadcast", "gather", "main_first", "reduce"]
