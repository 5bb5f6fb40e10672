"""`load`. All ranks call it, and all get the same outcome."""

import os
from typing import Any

import torch
from torch import nn

from .._backends.sharding import is_spread
from .._runtime import Call, collective, current_context
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loader_workers import follow_new_workers
from .._runtime.loaders import LiveLoaders
from .._runtime.training_calls import Training, watch_optimizers
from . import storage
from .background import BackgroundWriter
from .outcomes import raise_on_all_ranks
from .reading import read_on_all_ranks, read_on_one_rank
from .restore import check_into, restore
from .walk import live_objects


@collective
def load(path: str | os.PathLike[str], into: Any = None, *, missing_ok: bool = False) -> Any:
    """Read a checkpoint, or a plain `torch.save` file, without running any code from it. All ranks must call this.

    If the ranks share no disk, all get the copy of the lowest rank that has one.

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
    check_into(into)
    context = current_context()
    context.state(LiveLoaders).num_loads += 1
    follow_new_workers()
    live = list(live_objects(into))
    watch_optimizers([each for each in live if isinstance(each, torch.optim.Optimizer)])
    context.state(Training).watch_weights(live)
    is_sharded_here = context.world_size > 1 and any(is_spread(tensor) for each in live for tensor in _tensors_of(each))
    raise_on_all_ranks(context, Call("load()", (f"path={path!r}",)), context.state(BackgroundWriter).finish())
    is_sharded = context.channel.all_reduce(Call("load(), choosing who reads"), is_sharded_here, any)

    read = read_on_one_rank if is_sharded else read_on_all_ranks
    try:
        file = read(context, TOOL_HOOKS.redirect_load(path) if TOOL_HOOKS.redirect_load else path)
    except FileNotFoundError:
        if missing_ok:
            return into
        raise
    return restore(context, into, file, path)


def _tensors_of(live: Any) -> list[torch.Tensor]:
    if isinstance(live, nn.Module):
        # After a forward pass, FSDP may have left whole parameters in the module. This call shards them again.
        return [value for value in live.state_dict().values() if isinstance(value, torch.Tensor)]
    if isinstance(live, torch.optim.Optimizer):
        return [parameter for group in live.param_groups for parameter in group["params"]]
    return [live] if isinstance(live, torch.Tensor) else []
