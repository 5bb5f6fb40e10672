"""This rank's context: its numbers, its device, and its connections to the other ranks."""

from .context import RankContext
from .control import Call
from .discovery import collective, current_context, replica_context, set_current, use_context

__all__ = ["Call", "RankContext", "collective", "current_context", "replica_context", "set_current", "use_context"]
