"""Walks over the nests that `save` and `load` are given, and `per_rank`, which marks a part of one."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch

from .._utils import pytree
from .._utils.errors import CheckpointError
from .plain import PLAIN_COLLECTIONS, PLAIN_MAPPINGS, are_all_numbers, fields_of, is_mutable_record
from .state_dicts import get_metadata, is_stateful, set_metadata

PER_RANK_KIND = "per_rank"
PER_RANK_VERSION = 1
_PLAIN_LEAVES = {int, float, str, bool, type(None)}


class PerRank:
    """What `per_rank` returns. `state` is the marked object, and indexing goes through to it."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __getitem__(self, key: Any) -> Any:
        return self.state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state[key] = value

    def __repr__(self) -> str:
        return f"per_rank({self.state!r})"


def per_rank(state: Any) -> PerRank:
    """Mark a part of a checkpoint as each rank's own, such as a hidden state, an environment or a running count.

    `save` stores every rank's, and `load` gives each rank its own back, in place. On another number of ranks, `load`
    leaves it as it is, and warns.

    Args:
        state: A dict, a list, a tensor, or an object with `state_dict()` and `load_state_dict()`.

    Returns:
        A marker to put in what you pass to `save` and to `load`. It refers to `state`, and doesn't copy it.

    Raises:
        TypeError: `state` can't be changed in place, as a number can't. Put it in a dict.

    Example:
        >>> own = {"tokens_seen": 0}
        >>> state = {"model": torch.nn.Linear(4, 1), "own": devshim.per_rank(own)}
    """
    if isinstance(state, PerRank):
        return state
    if (
        isinstance(state, MutableMapping | MutableSequence | torch.Tensor)
        or is_stateful(state)
        or is_mutable_record(state)
    ):
        return PerRank(state)
    raise TypeError(
        f"per_rank() got a {type(state).__name__}, which load() can't change in place. "
        "Put it in a dict, as in per_rank({'value': value})."
    )


def parts_of(value: Any, depth: int = 0) -> Iterator[Any]:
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
            yield from parts_of(child, depth + 1)


def live_objects(value: Any) -> Iterator[Any]:
    """Yield the tensors, stateful objects and `per_rank` markers in `value`, and those inside the markers."""
    return (part for part in parts_of(value) if isinstance(part, torch.Tensor | PerRank) or is_stateful(part))


def holds_live_object(value: Any) -> bool:
    return any(True for _ in live_objects(value))


def map_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return a copy of a plain nest with `convert` applied to its tensors. Unlike a pytree walk, it looks at keys."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if type(value) in PLAIN_COLLECTIONS:
        if are_all_numbers(value):
            return value
        return type(value)([map_tensors(convert, item) for item in value])
    if type(value) in PLAIN_MAPPINGS:
        copied = type(value)({map_tensors(convert, key): map_tensors(convert, item) for key, item in value.items()})
        if (metadata := get_metadata(value)) is not None:
            set_metadata(copied, metadata)
        return copied
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors of a plain nest, each once."""
    found: dict[int, torch.Tensor] = {}
    map_tensors(lambda tensor: found.setdefault(id(tensor), tensor), value)
    return list(found.values())
