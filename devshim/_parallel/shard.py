"""`shard`."""

from typing import Any


def shard(model: Any, *, blocks: Any = None) -> Any:
    """Spread a model over the devices."""
    raise NotImplementedError
