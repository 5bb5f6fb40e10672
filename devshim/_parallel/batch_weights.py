"""What a reduction takes from the batch that `loader` or `split` gave last."""

from typing import NamedTuple

from .._runtime import RankContext
from .._runtime.control.messages import FOR_BATCH
from .._runtime.current_batch import current_batches


class DefaultWeight(NamedTuple):
    weight: float
    total: float | None  # Of all ranks, or None if they have to ask each other.


def batch_details(context: RankContext) -> tuple[str, ...]:
    """Return the line in `Call.details` with which the ranks notice that one of them has skipped a step."""
    latest = current_batches(context).latest
    return (f"{FOR_BATCH} {latest.label}",) if latest is not None and latest.label else ()


def default_weight(context: RankContext, fresh_sizes: set[tuple[int, int]]) -> DefaultWeight:
    """`fresh_sizes` holds the local and global size of each batch that came since the last backward pass."""
    latest = current_batches(context).latest
    if latest is None:
        return DefaultWeight(1.0, context.world_size)
    if len(fresh_sizes) > 1:
        _warn_if_shares_differ(context, fresh_sizes)
    if latest.local_size is None:
        return DefaultWeight(1.0, None)
    return DefaultWeight(float(latest.local_size), latest.global_size)


def _warn_if_shares_differ(context: RankContext, sizes: set[tuple[int, int]]) -> None:
    if len({local / whole for local, whole in sizes}) > 1:
        shares = " and ".join(f"{local} of {whole}" for local, whole in sorted(sizes))
        context.warn_once(
            "batches with different shares",
            f"Several batches have come since the last backward(), and this rank has {shares} of their samples, so no "
            "one weight is right for them all. Call devshim.backward(loss, weight=len(x)) for each batch's own loss.",
        )
