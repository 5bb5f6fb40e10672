"""`per_rank`, and the form in which a checkpoint stores it."""

from collections.abc import MutableMapping, MutableSequence
from typing import Any

import torch

from .plain import is_mutable_record
from .state_dicts import is_stateful

KIND = "per_rank"
STATE_VERSION = 1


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
    if isinstance(state, MutableMapping | MutableSequence | torch.Tensor) or is_stateful(state):
        return PerRank(state)
    if is_mutable_record(state):
        return PerRank(state)
    raise TypeError(
        f"per_rank() got a {type(state).__name__}, which load() can't change in place. "
        "Put it in a dict, as in per_rank({'value': value})."
    )


def stored_form(values_by_rank: list[Any]) -> dict[str, Any]:
    return {"kind": KIND, "version": STATE_VERSION, "ranks": values_by_rank}
