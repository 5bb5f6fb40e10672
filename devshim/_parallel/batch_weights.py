"""What a reduction takes from the batch that `loader` or `split` gave last."""

from typing import NamedTuple

from .._runtime import RankContext
from .._runtime.control.messages import FOR_BATCH
from .._runtime.current_batch import BatchInfo, current_batches


class DefaultWeight(NamedTuple):
    weight: float
    total: float | None  # Of all ranks, or None if they have to ask each other.


def batch_details(context: RankContext) -> tuple[str, ...]:
    """Return the line in `Call.details` with which the ranks notice that one of them has skipped a step."""
    latest = current_batches(context).latest
    return (f"{FOR_BATCH} {latest.label}",) if latest is not None and latest.label else ()


def default_weight(context: RankContext, fresh_batches: list[BatchInfo]) -> DefaultWeight:
    """`fresh_batches` are those that came since the last backward pass."""
    latest = current_batches(context).latest
    if latest is None:
        return DefaultWeight(1.0, context.world_size)
    if len(fresh_batches) > 1:
        _warn_if_shares_differ(context, fresh_batches)
    if latest.local_size is None:
        return DefaultWeight(1.0, None)
    return DefaultWeight(float(latest.local_size), latest.global_size)


def _warn_if_shares_differ(context: RankContext, batches: list[BatchInfo]) -> None:
    sizes = [(batch.local_size, batch.global_size) for batch in batches if batch.local_size and batch.global_size]
    if len({local / whole for local, whole in sizes}) > 1:
        shares = " and ".join(f"{local} of {whole}" for local, whole in sizes)
        context.warn_once(
            "batches with different shares",
            f"This rank has {shares} samples of this step's batches, so no one weight is right for a loss over all of "
            "them. Call devshim.backward(loss, weight=len(x)) for each batch's own loss, or choose batch sizes that "
            "the number of ranks divides.",
        )
