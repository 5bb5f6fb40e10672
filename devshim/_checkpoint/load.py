"""`load`. All ranks call it, and all get the same outcome."""

import os
from collections.abc import Mapping, MutableSequence
from typing import Any

import torch
from torch import nn

from .._backends.sharding import is_spread
from .._runtime import Call, collective, current_context
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loader_workers import follow_new_workers
from .._runtime.loaders import LiveLoaders
from .._runtime.training_calls import Training, watch_optimizers
from .._utils.arrays import is_array
from .._utils.errors import CheckpointError
from . import storage
from .background import BackgroundWriter
from .nests import holds_live_object, live_objects, parts_of
from .plain import is_mutable_record
from .ranks import raise_on_all_ranks
from .reading import open_file
from .restore import restore
from .state_dicts import kind_of_state

# The keys by which the result of a `state_dict()` is recognised, for objects that changing it doesn't restore.
_COPIED_STATES = {
    "optimizer": {"state", "param_groups"},
    "scheduler": {"last_epoch", "_last_lr"},
    "GradScaler": {"scale", "_growth_tracker"},
}


@collective
def load(path: str | os.PathLike[str], into: Any = None, *, missing_ok: bool = False) -> Any:
    """Read a checkpoint, or a plain `torch.save` file, without running any code from it. All ranks must call this.

    If the ranks share no disk, all get the copy of the lowest rank that has one. It is an error if another rank has a
    different file that is newer.

    Args:
        path: A file's path, or an fsspec URL.
        into: Objects to restore, in a nest like the one that was saved. Tensors, containers and objects with
            `load_state_dict()` are changed in place. Other values are replaced in their containers, and come back as
            the kind that `into` holds, such as a path or a NumPy array. Entries that `into` lacks are left out.
        missing_ok: If there is no such file, return `into` as it is.

    Returns:
        `into`, if it was given, and otherwise the saved object, with tensors on the CPU. If `into` is a tuple, its
        plain values can't be replaced, so the result is a new tuple.

    Raises:
        CheckpointError: The file is damaged or doesn't fit `into`, or `into` holds something that can't be restored.
            Nothing has been changed, on any rank.
        FileNotFoundError: There is no such file, and `missing_ok` is False.

    Example:
        >>> _ = devshim.save({"step": 7}, "run.pt")
        >>> devshim.load("run.pt", into={"step": 0})
        {'step': 7}
    """
    path = storage.normalize_path(path)
    _check_into(into)
    context = current_context()
    live = list(live_objects(into))
    # A run that loads is going to save. That needs to know of the training, and of the DataLoader workers, from now on.
    context.state(LiveLoaders).num_loads += 1
    context.state(Training).watch_weights(live)
    watch_optimizers([each for each in live if isinstance(each, torch.optim.Optimizer)])
    follow_new_workers()

    raise_on_all_ranks(context, Call("load()", (f"path={path!r}",)), context.state(BackgroundWriter).finish())
    is_sharded_here = context.world_size > 1 and any(is_spread(tensor) for each in live for tensor in _tensors_of(each))
    is_sharded = context.channel.all_reduce(Call("load(), choosing who reads"), is_sharded_here, any)
    try:
        file = open_file(context, TOOL_HOOKS.redirect_load(path) if TOOL_HOOKS.redirect_load else path, is_sharded)
    except FileNotFoundError:
        if missing_ok:
            return into
        raise
    return restore(into, file, path)


def _check_into(into: Any) -> None:
    is_changeable = isinstance(into, Mapping | MutableSequence) or is_mutable_record(into) or is_array(into)
    if into is not None and not is_changeable and not holds_live_object(into):
        raise TypeError(f"into is {into!r:.60}, which can't be changed in place. Pass a dict like the one saved.")
    for part in parts_of(into):
        if owner := _owner_of_copied_state(part):
            raise CheckpointError(
                f"into holds a copy of the state of the {owner}, and filling a copy would leave the {owner} as it is. "
                f"Pass the {owner} itself, not its state_dict(). If you want the saved dict, put None in its place."
            )


def _owner_of_copied_state(value: Any) -> str | None:
    if not isinstance(value, Mapping):
        return None
    if (kind := kind_of_state(value)) in ("loader", "generators", "averages"):
        return kind
    return next((owner for owner, keys in _COPIED_STATES.items() if keys <= value.keys()), None)


def _tensors_of(live: Any) -> list[torch.Tensor]:
    if isinstance(live, nn.Module):
        # After a forward pass, FSDP may have left whole parameters in the module. This call shards them again.
        return [value for value in live.state_dict().values() if isinstance(value, torch.Tensor)]
    if isinstance(live, torch.optim.Optimizer):
        return [parameter for group in live.param_groups for parameter in group["params"]]
    return [live] if isinstance(live, torch.Tensor) else []
