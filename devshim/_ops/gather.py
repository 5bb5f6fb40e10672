"""`gather`."""

import pickle
from typing import Any

import torch

from .._runtime import Call, current_context
from .._utils import pytree
from .._utils.arrays import get_numpy, is_array
from .._utils.pickling import dumps
from . import staging
from .all_gather import all_gather_tensors


def gather(value: Any) -> Any:
    """Collect every rank's value, such as its predictions. All ranks must call this, and all get the result.

    Gathering each batch of a `loader` restores the sampler's order. It is differentiable: compute a loss over the
    gathered batch on every rank, call `reduce_gradients` with no weight, and the result equals one big batch.

    Args:
        value: Any nest. Its tensors and arrays may differ between ranks in dimension 0.

    Returns:
        A nest like `value`, with each leaf joined in rank order. Tensors and arrays are concatenated along
        dimension 0, or stacked if they are 0-d. Lists and tuples that hold no tensor are concatenated. Any other
        leaf becomes a list with one entry for each rank.

    Example:
        >>> devshim.gather({"scores": torch.tensor([0.5, 1.0]), "names": ["a", "b"], "count": 2})
        {'scores': tensor([0.5000, 1.0000]), 'names': ['a', 'b'], 'count': [2]}
    """
    context = current_context()
    leaves = pytree.flatten(value, "value", _is_leaf)

    details = []
    tensors: dict[int, torch.Tensor] = {}  # Both are keyed by the index in `leaves`.
    pickles: dict[int, bytes] = {}
    for index in pytree.order_by_path(leaves):
        path, leaf = leaves[index]
        details.append(_describe_leaf(path, leaf))
        if isinstance(leaf, torch.Tensor):
            tensors[index] = leaf if leaf.ndim else leaf[None]
        else:
            pickles[index] = dumps(leaf, path) if context.world_size > 1 else b""

    gathered_tensors, pickles_by_rank = all_gather_tensors(
        context, Call("gather()", tuple(details)), list(tensors.values()), extra=list(pickles.values())
    )

    results = [leaf for _, leaf in leaves]
    for index, tensor in zip(tensors, gathered_tensors):
        results[index] = tensor
    for index, leaf_pickles in zip(pickles, zip(*pickles_by_rank)):
        local_leaf = results[index]
        parts = [local_leaf if rank == context.rank else pickle.loads(data) for rank, data in enumerate(leaf_pickles)]
        results[index] = _join(parts, like=local_leaf)
    return pytree.unflatten(value, results, _is_leaf)


def _describe_leaf(path: str, leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided:
            raise TypeError(f"{path} is a sparse tensor. Pass its .to_dense().")
        return staging.describe_tensor(path, leaf, _describe_shape(leaf.shape))
    if is_array(leaf):
        dtype = "text" if leaf.dtype.kind in "SU" else leaf.dtype  # A text dtype includes the longest string's length.
        return f"{path}: array of {dtype} {_describe_shape(leaf.shape)}"
    return f"{path}: {'a list or tuple with no tensor' if _is_sequence(leaf) else 'no tensor'}"


def _describe_shape(shape: tuple[int, ...]) -> str:
    """Write dimension 0 as "n", since it may differ between ranks."""
    if not shape:
        return "()"
    return str(("n", *shape[1:])).replace("'", "")


def _join(parts: list[Any], like: Any) -> Any:
    if is_array(like):
        return get_numpy().concatenate(parts) if like.ndim else get_numpy().stack(parts)
    if _is_sequence(like):
        items = [item for part in parts for item in part]
        return tuple(items) if isinstance(like, tuple) else items
    return parts


def _is_sequence(obj: Any) -> bool:
    """A namedtuple is a record, and a shape is one value."""
    return isinstance(obj, list | tuple) and not pytree.is_namedtuple(obj) and not isinstance(obj, torch.Size)


def _is_leaf(obj: Any) -> bool:
    return pytree.is_set(obj) or (_is_sequence(obj) and not pytree.holds_tensor_or_array(obj))
