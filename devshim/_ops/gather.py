"""`gather`."""

import math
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


@collective
def gather(value: Any, *, per_sample: bool | None = None, pad: float | None = None) -> Any:
    """Collect every rank's value, such as its predictions. All ranks must call this, and all get the result.

    Gathering each batch of a `loader` restores the sampler's order. It is differentiable: compute a loss over the
    gathered batch on every rank, call `backward`, and the result equals one big batch.

    Args:
        value: Any nest. Its tensors and arrays may differ between ranks in dimension 0.
        per_sample: Pass True if `value` is a list with one entry for each sample, such as a detector's boxes. The
            ranks' lists are then concatenated, and the entries stay as they are. A list of mappings with the same keys
            may be meant either way, so on several ranks it needs True or False.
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
        return _gather_samples(context, value)
    if per_sample is None and context.world_size > 1 and _may_be_samples(value):
        raise TypeError(
            "gather() got a list of mappings with the same keys. If each is one sample, pass per_sample=True to join "
            "the ranks' lists. To join each mapping with the other ranks' at the same index, pass per_sample=False."
        )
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


def _may_be_samples(value: Any) -> bool:
    if not _is_sequence(value) or not all(isinstance(item, Mapping) for item in value):
        return False
    return all(item.keys() == value[0].keys() for item in value) and pytree.holds_tensor_or_array(value)


class _Placeholder:
    """Stands for a tensor in a pickled sample. Tensors of one `kind` travel together, in one flat tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.kind = (tensor.dtype, tensor.is_cpu)
        self.shape = tuple(tensor.shape)


def _gather_samples(context: RankContext, samples: Any) -> Any:
    """Join lists whose entries may each have a structure and shapes of their own."""
    if not isinstance(samples, list | tuple):
        raise TypeError(
            f"per_sample=True takes a list with one entry a sample, but value is a {type(samples).__name__}. "
            "Gather each such list by itself."
        )
    result_type = tuple if isinstance(samples, tuple) else list
    if context.world_size == 1:
        return result_type(samples)

    own: dict[object, list[torch.Tensor]] = {}  # By kind.

    def take_tensor_out(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        staging.refuse_sparse("A leaf of value", leaf)
        placeholder = _Placeholder(leaf)
        own.setdefault(placeholder.kind, []).append(leaf.reshape(-1))
        return placeholder

    pickled = dumps(pytree.map_leaves(take_tensor_out, list(samples), pytree.is_set), "value")
    pickles = context.channel.all_gather(Call("gather()", ("per_sample=True",)), pickled)
    joined = [sample for rank_pickle in pickles for sample in pickle.loads(rank_pickle)]

    sizes: dict[tuple[torch.dtype, bool], list[int]] = {}
    for leaf in pytree.leaves(joined, pytree.is_set):
        if isinstance(leaf, _Placeholder):
            sizes.setdefault(leaf.kind, []).append(math.prod(leaf.shape))
    for dtype, is_cpu in sizes.keys() - own.keys():
        own[dtype, is_cpu] = [torch.empty(0, dtype=dtype, device="cpu" if is_cpu else context.device)]
    flats, _ = all_gather_tensors(context, Call("gather()"), [torch.cat(own[kind]) for kind in sizes])
    pieces = {kind: iter(flat.split_with_sizes(sizes[kind])) for kind, flat in zip(sizes, flats)}

    def put_tensor_back(leaf: Any) -> Any:
        return next(pieces[leaf.kind]).view(leaf.shape).clone() if isinstance(leaf, _Placeholder) else leaf

    return result_type(pytree.map_leaves(put_tensor_back, joined, pytree.is_set))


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
        staging.refuse_sparse(path, leaf)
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
