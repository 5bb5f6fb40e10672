"""Finds the objects in a nest that `load` restores in place."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._utils import pytree
from .._utils.errors import CheckpointError
from .per_rank import PerRank
from .plain import fields_of
from .state_dicts import is_stateful


def live_objects(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the tensors, stateful objects and `per_rank` markers in `value`, and those inside the markers."""
    if depth > pytree.MAX_DEPTH:
        raise CheckpointError(f"A {type(value).__name__} is part of a cycle, or nested too deep. Use a flatter nest.")
    if isinstance(value, torch.Tensor) or is_stateful(value):
        yield value
    elif isinstance(value, PerRank):
        yield value
        yield from live_objects(value.state, depth + 1)
    elif isinstance(value, list | tuple | deque):
        for item in value:
            yield from live_objects(item, depth + 1)
    elif (entries := value if isinstance(value, Mapping) else fields_of(value)) is not None:
        for item in entries.values():
            yield from live_objects(item, depth + 1)


def holds_live_object(value: Any) -> bool:
    return any(True for _ in live_objects(value))
