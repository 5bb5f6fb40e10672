"""The control channel, through which the ranks agree on each collective call before any tensor moves.

Each rank sends a request to the coordinator: the call's name, the facts that must match, and the user's line. The
coordinator answers when all ranks have arrived, or with an error as soon as they can't agree. This runs on the CPU,
so it can time out and never waits for a device. Small values are sent inline, as the request's payload.
"""

from .channel import DEFAULT_TIMEOUT, ControlChannel, CoordinatorChannel, SingleRankChannel
from .coordinator import Coordinator
from .messages import FINISHED, Call
from .sockets import Address

__all__ = [
    "DEFAULT_TIMEOUT",
    "FINISHED",
    "Address",
    "Call",
    "ControlChannel",
    "Coordinator",
    "CoordinatorChannel",
    "SingleRankChannel",
]
