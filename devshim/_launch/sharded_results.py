"""Makes the sharded tensors in a rank's result whole, so that `return model.state_dict()` works for a sharded model."""

import sys
from typing import Any

import torch

from .._backends.sharding import gather_whole, is_spread
from .._runtime import Call, RankContext
from .._utils import pytree


def gather_sharded_tensors(context: RankContext, result: Any) -> Any:
    """Return `result` with a whole CPU tensor in place of each sharded one. Only then must all ranks take part."""
    if "torch.distributed.tensor" not in sys.modules:  # No tensor can be sharded over ranks.
        return result
    try:
        leaves = pytree.flatten(result, "result")
    except pytree.TooDeepError:  # It can still be pickled.
        return result
    sharded = {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor) and is_spread(leaf)}
    if not sharded:
        return result
    details = tuple(f"{path}: {tensor.dtype} {tuple(tensor.shape)}" for path, tensor in sharded.items())
    context.channel.barrier(Call("returning sharded tensors, which every rank must do", details))
    whole = {id(tensor): gather_whole(tensor).cpu() for tensor in sharded.values()}
    return pytree.map_leaves(lambda leaf: whole.get(id(leaf), leaf), result)
