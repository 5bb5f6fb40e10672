"""Finds the objects in a nest that `load` restores in place."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .._utils import pytree
from .._utils.errors import CheckpointError
from .per_rank import PerRank
from .plain import are_all_numbers, fields_of
from .state_dicts import is_stateful, kind_of_state

# The keys by which the result of a `state_dict()` is recognised, for objects that changing it doesn't restore.
_COPIED_STATES = {
    "optimizer": {"state", "param_groups"},
    "scheduler": {"last_epoch", "_last_lr"},
    "GradScaler": {"scale", "_growth_tracker"},
}
_PLAIN_LEAVES = {int, float, str, bool, type(None)}


def live_objects(value: Any) -> Iterator[Any]:
    """Yield the tensors, stateful objects and `per_rank` markers in `value`, and those inside the markers."""
    return (part for part in _parts(value) if isinstance(part, torch.Tensor | PerRank) or is_stateful(part))


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield `value` and all that it holds, but for numbers and strings. A stateful object is not looked into."""
    if depth > pytree.MAX_DEPTH:
        raise CheckpointError(f"A {type(value).__name__} is part of a cycle, or nested too deep. Use a flatter nest.")
    yield value
    children: Iterable[Any]
    if isinstance(value, torch.Tensor) or is_stateful(value):
        children = ()
    elif isinstance(value, PerRank):
        children = [value.state]
    elif isinstance(value, list | tuple | deque):
        children = () if are_all_numbers(value) else value
    else:
        children = (value if isinstance(value, Mapping) else fields_of(value) or {}).values()
    for child in children:
        if type(child) not in _PLAIN_LEAVES:
            yield from _parts(child, depth + 1)


def find_copied_state(value: Any) -> str | None:
    """If `value` holds the result of a `state_dict()` in place of its owner, say what kind of owner that is."""
    for part in _parts(value):
        if (kind := kind_of_state(part)) in ("loader", "generators", "averages"):
            return kind
        for owner, keys in _COPIED_STATES.items():
            if isinstance(part, Mapping) and keys <= part.keys():
                return owner
    return None


def holds_live_object(value: Any) -> bool:
    return any(True for _ in live_objects(value))
