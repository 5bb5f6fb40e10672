"""`gather(per_sample=True)`: joins lists whose entries may each have a structure and shapes of their own."""

import dataclasses
import math
import pickle
from typing import Any

import torch

from .._runtime import Call, RankContext
from .._utils import pytree
from .._utils.pickling import dumps
from .all_gather import all_gather_tensors


class _Placeholder:
    """Stands for a tensor in a pickled sample. Tensors of one `kind` travel together, in one flat tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.kind = _Kind(tensor.dtype, tensor.is_cpu)
        self.shape = tuple(tensor.shape)


@dataclasses.dataclass(frozen=True)
class _Kind:
    dtype: torch.dtype
    is_cpu: bool


def gather_samples(context: RankContext, samples: Any) -> Any:
    if not isinstance(samples, list | tuple):
        raise TypeError(
            f"per_sample=True takes a list with one entry a sample, but value is a {type(samples).__name__}. "
            "Gather each such list by itself."
        )
    result_type = tuple if isinstance(samples, tuple) else list
    if context.world_size == 1:
        return result_type(samples)

    local_tensors: dict[_Kind, list[torch.Tensor]] = {}

    def take_tensor_out(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.layout is not torch.strided:
            raise TypeError("value holds a sparse tensor. Pass its .to_dense().")
        placeholder = _Placeholder(leaf)
        local_tensors.setdefault(placeholder.kind, []).append(leaf.reshape(-1))
        return placeholder

    pickled = dumps(pytree.map_leaves(take_tensor_out, list(samples), pytree.is_set), "value")
    pickles = context.channel.all_gather(Call("gather()", ("per_sample=True",)), pickled)
    joined = [sample for rank_pickle in pickles for sample in pickle.loads(rank_pickle)]

    sizes: dict[_Kind, list[int]] = {}
    for leaf in pytree.leaves(joined, pytree.is_set):
        if isinstance(leaf, _Placeholder):
            sizes.setdefault(leaf.kind, []).append(math.prod(leaf.shape))
    local_flats = [_concatenate(context, kind, local_tensors.get(kind, [])) for kind in sizes]
    flats, _ = all_gather_tensors(context, Call("gather()"), local_flats)
    pieces = {kind: iter(flat.split_with_sizes(sizes[kind])) for kind, flat in zip(sizes, flats)}

    def put_tensor_back(leaf: Any) -> Any:
        return next(pieces[leaf.kind]).view(leaf.shape).clone() if isinstance(leaf, _Placeholder) else leaf

    return result_type(pytree.map_leaves(put_tensor_back, joined, pytree.is_set))


def _concatenate(context: RankContext, kind: _Kind, tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors:
        return torch.cat(tensors)
    return torch.empty(0, dtype=kind.dtype, device="cpu" if kind.is_cpu else context.device)
