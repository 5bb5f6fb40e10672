"""`gather`."""

import numbers
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from .._runtime import Call, RankContext, collective, current_context
from .._utils import pytree
from .._utils.arrays import get_numpy, is_array
from .._utils.pickling import dumps
from . import staging
from .all_gather import all_gather_tensors
from .gather_samples import gather_samples


@collective
def gather(value: Any, *, per_sample: bool | None = None, pad: float | None = None) -> Any:
    """Collect every rank's value, such as its predictions. All ranks must call this, and all get the result.

    Gathering each batch of a `loader` restores the sampler's order. It is differentiable: compute a loss over the
    gathered batch on every rank, call `backward`, and the result equals one big batch.

    Args:
        value: Any nest. Its tensors and arrays may differ between ranks in dimension 0.
        per_sample: Pass True if `value` is a list with one entry for each sample, such as a detector's boxes. The
            ranks' lists are then concatenated, and the entries stay as they are. Without this argument, a list of
            mappings that hold tensors gets one warning, since it is usually meant that way.
        pad: A number with which tensors and arrays are filled at the end of their other dimensions, up to the
            largest size on any rank. Use it for sequences that each rank padded to a length of its own.

    Returns:
        A nest like `value`, with each leaf joined in rank order. Tensors and arrays are concatenated along
        dimension 0, or stacked if they are 0-d. Lists and tuples that hold no tensor are concatenated. Any other
        leaf becomes a list with one entry for each rank.

    Example:
        >>> devshim.gather({"scores": torch.tensor([0.5, 1.0]), "names": ["a", "b"], "count": 2})
        {'scores': tensor([0.5000, 1.0000]), 'names': ['a', 'b'], 'count': [2]}
    """
    context = current_context()
    if pad is not None and not isinstance(pad, numbers.Number):
        raise TypeError(f"pad is {pad!r}. Pass the number to fill with, such as 0 or -100.")
    if per_sample:
        if pad is not None:
            raise ValueError("per_sample=True leaves each sample's shapes as they are. Leave out pad=.")
        return gather_samples(context, value)
    if per_sample is None and context.world_size > 1:
        _warn_about_a_list_of_samples(context, value)
    leaves = pytree.flatten(value, "value", _is_leaf)
    if pad is not None and context.world_size > 1:
        leaves = _pad_to_largest(context, leaves, pad)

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


def _warn_about_a_list_of_samples(context: RankContext, value: Any) -> None:
    if _is_sequence(value) and all(isinstance(item, Mapping) for item in value) and pytree.holds_tensor_or_array(value):
        context.warn_once(
            "gather of mappings",
            "gather() got a list of mappings, and joins each entry with the other ranks' entry at the same index. If "
            "each entry is one sample, pass per_sample=True to join the lists. Otherwise pass per_sample=False.",
        )


def _pad_to_largest(context: RankContext, leaves: list[tuple[str, Any]], pad: float) -> list[tuple[str, Any]]:
    shapes = {path: tuple(leaf.shape[1:]) for path, leaf in leaves if isinstance(leaf, torch.Tensor) or is_array(leaf)}
    details = (f"pad={float(pad)}", *(f"{path}: {len(shapes[path]) + 1} dimensions" for path in sorted(shapes)))
    shapes_by_rank = context.channel.all_gather(Call("gather()", details), shapes)
    padded = []
    for path, leaf in leaves:
        sizes_by_dim = zip(*(rank_shapes.get(path, ()) for rank_shapes in shapes_by_rank))
        missing = [max(sizes) - sizes[context.rank] for sizes in sizes_by_dim]
        padded.append((path, _pad(leaf, missing, pad) if any(missing) else leaf))
    return padded


def _pad(leaf: Any, missing: list[int], pad: float) -> Any:
    """`missing` holds how much to add to each dimension but the first."""
    if is_array(leaf):
        return get_numpy().pad(leaf, [(0, 0), *((0, count) for count in missing)], constant_values=pad)
    return torch.nn.functional.pad(leaf, [side for count in reversed(missing) for side in (0, count)], value=pad)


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
