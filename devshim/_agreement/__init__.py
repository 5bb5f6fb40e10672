"""Before every collective, each rank tells a hub what it is about to do, and waits for the verdict.

This goes through the host, so it can time out and never waits for a device. Small values ride along.
"""

from .hub import Hub
from .link import DEFAULT_TIMEOUT, Link, SocketLink
from .messages import FINISHED, Address, Call, name_ranks

__all__ = ["DEFAULT_TIMEOUT", "FINISHED", "Address", "Call", "Hub", "Link", "SocketLink", "name_ranks"]
