"""What the ranks tell each other about one reduction of gradients, and what they conclude from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._ops.weights import apply_weight
from .._utils.tensors import tensor_from_buffer
from .registry import mask_of, union_of

# An optimizer's learning rates, by a description of it that is the same on every rank.
LearningRates = dict[str, tuple[float, ...]]


class Offer(NamedTuple):
    """One rank's side. The masks are sets of parameters."""

    weight: float | None = 1.0  # None if it is on the device.
    applied_scale: float = 1.0  # What this rank's gradients in `inline` are already multiplied by.
    dense: int = 0  # The mask of the dense gradients that this rank has, or is about to compute.
    dense_bytes: int = 0
    sparse: int = 0
    deferred: int = 0  # The mask of those that also have a part from `backward(sync=False)`.
    needs_second_round: bool = False  # The masks may turn out wrong.
    forbids_overlap: bool = False
    graph_signature: int | None = None  # Given if other collectives may run during the backward pass.
    sharded_models: frozenset[int] = frozenset()
    buffers_signature: int | None = None  # None if this rank has no buffer to synchronise.
    learning_rates: LearningRates | None = None
    summed_loss: float | None = None  # Given for a sum that may already cover every rank's samples.
    inline: list[tuple[str, Any]] | None = None  # Each bucket's dtype and bytes, for a small model on the CPU.

    @classmethod
    def of_gradients(cls, grads: Mapping[int, torch.Tensor]) -> "Offer":
        dense = {index: grad for index, grad in grads.items() if not grad.is_sparse}
        dense_bytes = sum([grad.nbytes for grad in dense.values()])
        return cls(dense=mask_of(dense), dense_bytes=dense_bytes, sparse=mask_of(grads.keys() - dense.keys()))


class Agreement(NamedTuple):
    """The same on every rank."""

    divisor: float | None  # A rank's share of the result is its weight over this. None if only the devices know it.
    first_contributor: int | None  # The lowest rank whose weight is not known to be 0.
    may_have_idle_ranks: bool  # Whether a weight is 0, or on a device.
    is_one_sum: bool | None  # For a sum over gathered values that isn't 0: whether all ranks have the same.
    dense: int
    sparse: int
    deferred: int
    have_same_sizes: bool
    needs_second_round: bool
    can_overlap: bool
    sharded_models: frozenset[int]  # Those that are alive on every rank.
    have_buffers: bool
    have_same_buffers: bool
    differing_learning_rates: str | None  # Says which optimizer's differ, and how.
    inline: list[Any] | None  # The reduced buckets' bytes, if every rank sent the same buckets.


def combine_offers(op: str, offers: list[Any]) -> Agreement:
    """Offers travel as plain tuples, which pickle faster."""
    # Each field of this holds all ranks' values.
    by_rank: Any = Offer._make(zip(*offers))
    world_size = len(offers)
    divisor = _find_divisor(op, by_rank)
    have_same_masks = by_rank.dense.count(by_rank.dense[0]) == world_size
    have_same_sizes = len(set(zip(by_rank.dense, by_rank.dense_bytes))) == len(set(by_rank.dense))
    can_reduce_inline = have_same_masks and have_same_sizes and divisor is not None and None not in by_rank.inline
    contributors = (rank for rank, weight in enumerate(by_rank.weight) if weight != 0)
    return Agreement(
        divisor=divisor,
        first_contributor=next(contributors, None),
        may_have_idle_ranks=0 in by_rank.weight or divisor is None,
        is_one_sum=len(set(by_rank.summed_loss)) == 1 if any(by_rank.summed_loss) else None,
        dense=union_of(by_rank.dense),
        sparse=union_of(by_rank.sparse),
        deferred=union_of(by_rank.deferred),
        have_same_sizes=have_same_sizes,
        needs_second_round=any(by_rank.needs_second_round),
        # Collectives must start in one order on all ranks. Among other collectives, only equal graphs ensure that.
        can_overlap=not any(by_rank.forbids_overlap)
        and (set(by_rank.graph_signature) == {None} or (have_same_masks and len(set(by_rank.graph_signature)) == 1)),
        sharded_models=frozenset.intersection(*by_rank.sharded_models),
        have_buffers=by_rank.buffers_signature.count(None) < world_size,
        have_same_buffers=len(set(by_rank.buffers_signature)) == 1,
        differing_learning_rates=_compare_learning_rates(by_rank.learning_rates),
        inline=_sum_inline(by_rank, divisor) if can_reduce_inline else None,
    )


def share_of(weight: float, divisor: float) -> float:
    return weight / divisor if weight else 0.0


def _find_divisor(op: str, by_rank: Any) -> float | None:
    if None in by_rank.weight:
        return None
    # If every rank has the same sum over gathered values, that is the whole batch's, and it counts once.
    is_one_loss = by_rank.summed_loss[0] is not None and len(set(by_rank.summed_loss)) == 1
    return float(sum(by_rank.weight)) if op == "mean" or is_one_loss else 1.0


def _compare_learning_rates(by_rank: tuple[LearningRates | None, ...]) -> str | None:
    for rank, theirs in enumerate(by_rank):
        if theirs and by_rank[0] and theirs != by_rank[0]:
            for optimizer, rates in by_rank[0].items():
                for own, other in zip(rates, theirs.get(optimizer, ())):
                    if own != other:
                        name = optimizer.partition(" ")[0]
                        return f"{name}'s learning rate is {own:g} on rank 0 and {other:g} on rank {rank}"
    return None


def _sum_inline(by_rank: Any, divisor: Any) -> list[Any]:
    """Sum each bucket into rank 0's bytes, in rank order, so that all ranks round alike."""
    are_shares_applied = all(share_of(w, divisor) == scale for w, scale in zip(by_rank.weight, by_rank.applied_scale))
    for bucket_by_rank in zip(*by_rank.inline):
        total, *others = (tensor_from_buffer(buffer, getattr(torch, dtype)) for dtype, buffer in bucket_by_rank)
        if not are_shares_applied:
            for flat, weight, scale in zip((total, *others), by_rank.weight, by_rank.applied_scale):
                apply_weight(flat, weight / scale)
        for other in others:
            total.add_(other)
        if not are_shares_applied and divisor:
            total.div_(divisor)
    return [buffer for _, buffer in by_rank.inline[0]]
