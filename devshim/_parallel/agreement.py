"""What the ranks tell each other before they reduce gradients, and what they conclude from it."""

import functools
from typing import Any, NamedTuple

from .._loss import LossSummary, Match, NeedsValues, Refused, match_terms
from .._runtime import Call, RankContext
from .._utils.errors import DevshimError, MismatchError
from .registry import union_of

# An optimizer's learning rates, by a description of it that is the same on every rank.
LearningRates = dict[str, tuple[float, ...]]


class RankSummary(NamedTuple):
    """What one rank sends. The masks are sets of parameters, as in `registry.py`."""

    weight: float | None = 1.0  # None if it is on the device.
    num_samples: int | None = None
    loss: LossSummary | None = None
    is_weighted_whole: bool = False  # Its loss is not read, so no rank's is.
    reached: int = 0  # The mask of the gradients that this rank has, or may be about to compute.
    dense: int = 0  # Those of them that are sure to be dense.
    dense_bytes: int = 0
    unreduced: int = 0  # Those that hold something from a plain `loss.backward()`.
    is_predictable: bool = True  # Whether the pass gives exactly the gradients in `dense`.
    has_ddp_or_fsdp: bool = False
    can_overlap: bool = True
    graph_signature: int | None = None  # Given if a custom function may communicate during the backward pass.
    sharded_models: frozenset[int] = frozenset()
    buffers_signature: int | None = None  # None if this rank has no buffer to synchronise.
    learning_rates: LearningRates | None = None
    needs_equal_weights: bool = False
    refusal: str | None = None


class Agreement(NamedTuple):
    """The same on every rank."""

    total_weight: float | None  # None if only the devices know it.
    contributors: list[int] | None  # The ranks whose weight isn't 0, or None for all.
    are_shares_equal: bool
    match: Match | None  # None if the ranks must read their denominators from the devices, and agree again.
    reached: int
    dense: int
    unreduced: int
    is_predictable: bool
    has_ddp_or_fsdp: bool  # On any rank. Gradients that cross ranks in a layer must have the same scale on all.
    can_overlap: bool
    sharded_models: frozenset[int]  # Those that are alive on every rank.
    have_buffers: bool
    have_same_buffers: bool


def agree(context: RankContext, call: Call, summary: RankSummary, has_values: bool = False) -> Agreement:
    combine = functools.partial(_combine_summaries, call.name, has_values)
    agreement = context.channel.all_reduce(call, tuple(summary), combine)  # Plain tuples pickle faster.
    if isinstance(agreement, DevshimError):
        raise agreement
    return agreement


def _combine_summaries(name: str, has_values: bool, summaries: list[Any]) -> Agreement | DevshimError:
    """This may run on rank 0 alone, so an error is returned, for all to raise."""
    by_rank: Any = RankSummary._make(zip(*summaries))  # Each field of this holds all ranks' values.
    if len(set(zip(by_rank.dense, by_rank.dense_bytes))) > len(set(by_rank.dense)):
        return MismatchError(
            f"In {name}, the ranks' parameters have different shapes or dtypes. Make the same changes to the model on "
            "every rank, before replicate()."
        )
    if refusal := next(filter(None, by_rank.refusal), None) or _compare_learning_rates(by_rank.learning_rates):
        return DevshimError(refusal)
    weights = by_rank.weight
    if any(by_rank.needs_equal_weights) and (None in weights or len(set(weights)) > 1):
        return DevshimError(
            f"The backward pass of batch normalisation or of gather() has mixed the ranks' gradients, so {name} can't "
            "give them different weights now. Call devshim.backward(loss) in place of loss.backward() and this call."
        )
    is_read = any(by_rank.loss) and not any(by_rank.is_weighted_whole) and None not in weights
    try:
        match = match_terms(by_rank.loss, weights, has_values) if is_read else Match([], set())
    except NeedsValues:
        match = None
    except Refused as refused:
        return DevshimError(*refused.args)
    total_weight = None if None in weights else sum(weights)
    if match and match.totals:  # A penalty beside those terms is missing on a rank that has no graph.
        total_weight = sum(weight for weight, loss in zip(weights, by_rank.loss) if loss)
    # Collectives must start in one order on all ranks. Among a custom function's own, only equal graphs ensure that.
    signatures = set(by_rank.graph_signature)
    is_order_sure = signatures == {None} or (len(signatures) == 1 and len(set(by_rank.dense)) == 1)
    return Agreement(
        total_weight=total_weight,
        contributors=[rank for rank, weight in enumerate(weights) if weight != 0] if 0 in weights else None,
        are_shares_equal=len(set(by_rank.num_samples)) == 1,
        match=match,
        reached=union_of(by_rank.reached),
        dense=union_of(by_rank.dense),
        unreduced=union_of(by_rank.unreduced),
        is_predictable=all(by_rank.is_predictable),
        has_ddp_or_fsdp=any(by_rank.has_ddp_or_fsdp),
        can_overlap=is_order_sure and all(by_rank.can_overlap) and not any(by_rank.has_ddp_or_fsdp),
        sharded_models=frozenset.intersection(*by_rank.sharded_models),
        have_buffers=by_rank.buffers_signature.count(None) < len(summaries),
        have_same_buffers=len(set(by_rank.buffers_signature)) == 1,
    )


def _compare_learning_rates(by_rank: tuple[LearningRates | None, ...]) -> str | None:
    for rank, theirs in enumerate(by_rank):
        if theirs and by_rank[0] and theirs != by_rank[0]:
            for optimizer, rates in by_rank[0].items():
                for own, other in zip(rates, theirs.get(optimizer, ())):
                    if own != other:
                        return (
                            f"{optimizer.partition(' ')[0]}'s learning rate is {own:g} on rank 0 and {other:g} on rank "
                            f"{rank}, so the replicas would drift apart. The usual cause is a scheduler that follows "
                            "one rank's metric, or that only some ranks step. Compute it with devshim.Averages."
                        )
    return None
