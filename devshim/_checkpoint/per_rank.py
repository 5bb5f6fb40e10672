"""`per_rank`."""

from typing import Any


def per_rank(state: Any) -> Any:
    """Mark a part of a checkpoint as each rank's own."""
    raise NotImplementedError
