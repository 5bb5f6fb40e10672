"""`gather`, and its gradient."""

import math
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch

from .. import _tree
from .._agreement import Call
from .._pickling import dumps, tensor_from
from .._world import Session, current
from . import cargo
from .packet import reduce_tensors


def gather(value: Any) -> Any:
    """Every rank gets all ranks' values, in rank order.

    Tensors and arrays, in any nest, are joined along dimension 0, and so are lists and tuples that hold none.
    Any other leaf becomes a list with one entry a rank. It is differentiable.
    """
    session = current()
    leaves = _tree.flatten(value, "value", _is_whole)
    results = [leaf for _, leaf in leaves]
    details, tensors, others = [], {}, {}
    for index in sorted(range(len(leaves)), key=lambda index: leaves[index][0]):
        path, leaf = leaves[index]
        shape = str(("n", *leaf.shape[1:]) if leaf.ndim else ()).replace("'", "") if _is_joined(leaf) else ""
        if isinstance(leaf, torch.Tensor):
            if leaf.layout is not torch.strided:
                raise TypeError(f"{path} is a sparse tensor. Pass its .to_dense().")
            tensors[index] = leaf if leaf.ndim else leaf[None]
            details.append(cargo.describe(path, leaf, shape))
            continue
        others[index] = dumps(leaf, path) if session.size > 1 else b""
        if _tree.is_array(leaf):
            details.append(f"{path}: array of {'text' if leaf.dtype.kind in 'SU' else leaf.dtype} {shape}")
        else:
            details.append(f"{path}: {'a list or tuple with no tensor' if _is_sequence(leaf) else 'no tensor'}")

    call = Call("gather()", tuple(details))
    joined, notes = gather_tensors(session, call, list(tensors.values()), list(others.values()))
    for index, tensor in zip(tensors, joined):
        results[index] = tensor
    for index, column in zip(others, zip(*notes)):
        own = results[index]
        parts: Any = [own if rank == session.rank else pickle.loads(part) for rank, part in enumerate(column)]
        if _tree.is_array(own):
            parts = (sys.modules["numpy"].concatenate if own.ndim else sys.modules["numpy"].stack)(parts)
        elif _is_sequence(own):
            parts = (tuple if isinstance(own, tuple) else list)(item for part in parts for item in part)
        results[index] = parts
    return _tree.unflatten(value, results, _is_whole)


def _is_joined(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) or _tree.is_array(leaf)


def _is_sequence(obj: Any) -> bool:
    """A named tuple is a record, and a shape is one value."""
    return isinstance(obj, list | tuple) and not hasattr(obj, "_fields") and not isinstance(obj, torch.Size)


def _is_whole(obj: Any) -> bool:
    return _tree.is_set(obj) or (_is_sequence(obj) and not _holds_tensor(obj))


def _holds_tensor(obj: Any, depth: int = 0) -> bool:
    parts = _tree.split(obj)
    _tree.check_depth(depth, obj)
    return _is_joined(obj) if parts is None else any(_holds_tensor(child, depth + 1) for child in parts[1])


def gather_tensors(
    session: Session, call: Call, tensors: Sequence[torch.Tensor], note: Any = None
) -> tuple[list[torch.Tensor], list[Any]]:
    """Each tensor joined over the ranks along dimension 0, and every rank's note."""
    if session.size == 1:
        return [tensor.clone() for tensor in tensors], [note]
    ready = cargo.fetch(session, tensors)
    ride = cargo.can_ride(session, sum(tensor.nbytes for tensor in ready if tensor.is_cpu))
    own = [
        (len(data), tensor.requires_grad, cargo.as_letter(data) if ride and data.is_cpu else None)
        for tensor, data in zip(tensors, ready)
    ]
    notes, loads = zip(*session.link.share(call, (note, own)))
    lengths, tracked, joined = [], [], list(ready)
    left: dict[torch.dtype, list[int]] = {}
    for index, column in enumerate(zip(*loads)):
        rows, needs_grad, memories = zip(*column)
        lengths.append(rows)
        if any(needs_grad):
            tracked.append(index)
        if None in memories:
            left.setdefault(ready[index].dtype, []).append(index)
        else:
            flat = torch.cat([tensor_from(memory, ready[index].dtype) for memory in memories])
            joined[index] = flat.view(sum(rows), *ready[index].shape[1:])
    for group in left.values():
        sent = _transmit(session, [ready[index] for index in group], [lengths[index] for index in group])
        for index, tensor in zip(group, sent):
            joined[index] = tensor
    joined = cargo.deliver(session, joined, [tensor.device for tensor in tensors])

    if tracked and torch.is_grad_enabled():
        # Every rank takes part in the backward pass, even one whose own part needs no gradient.
        inputs = [tensors[i] if tensors[i].requires_grad else tensors[i].detach().requires_grad_() for i in tracked]
        spans = [(sum(lengths[i][: session.rank]), lengths[i][session.rank]) for i in tracked]
        outputs = _Gathered.apply(session, spans, [joined[i] for i in tracked], *inputs)  # type: ignore[no-untyped-call]
        for index, tensor in zip(tracked, outputs):
            joined[index] = tensor
    return joined, list(notes)


def _transmit(session: Session, tensors: list[torch.Tensor], lengths: list[tuple[int, ...]]) -> list[torch.Tensor]:
    widths = [math.prod(tensor.shape[1:]) for tensor in tensors]
    sizes = [[rows * width for rows, width in zip(own, widths)] for own in zip(*lengths)]  # by rank, then tensor
    longest = max(map(sum, sizes))
    pieces = [tensor.reshape(-1).to(session.carrier) for tensor in tensors]
    flat = torch.cat([*pieces, pieces[0].new_zeros(longest - sum(sizes[session.rank]))])
    received = session.transport.all_gather(flat) if longest else flat.view(session.size, 0)
    parts = zip(*(row[: sum(own)].split_with_sizes(own) for row, own in zip(received, sizes)))
    return [torch.cat(part).view(sum(rows), *tensor.shape[1:]) for part, rows, tensor in zip(parts, lengths, tensors)]


class _Gathered(torch.autograd.Function):
    """A rank's part gets the sum of all ranks' gradients, so their mean is the gradient of one big batch."""

    @staticmethod
    def forward(ctx: Any, session: Session, spans: Any, joined: list[torch.Tensor], *_: torch.Tensor) -> Any:
        ctx.session, ctx.spans = session, spans  # the backward pass may run in a thread that has no rank
        return tuple(tensor.clone() for tensor in joined)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        details = tuple(cargo.describe(f"gradient {index}", tensor) for index, tensor in enumerate(gradients))
        totals, _ = reduce_tensors(ctx.session, Call("the backward pass of gather()", details), gradients, "sum")
        return None, None, None, *(total.narrow(0, *span) for total, span in zip(totals, ctx.spans))
