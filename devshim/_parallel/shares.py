"""Works out one rank's share of each total. What is on a device is summed there, so that no rank waits for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._ops import staging
from .._ops.all_reduce import in_own_row, sum_agreed
from .._ops.weights import Factor, Weight, check_weight, divide_by_total
from .._runtime import RankContext
from .._runtime.control.messages import FOR_BATCH
from .._runtime.current_batch import BatchInfo, current_batches
from .agreement import Agreement


class Contribution(NamedTuple):
    """What one rank's weight means."""

    share: Factor
    counts: bool | torch.Tensor  # Its weight is not 0.
    is_first: bool | torch.Tensor  # It is the lowest rank that counts, or rank 0 if none does.


class LatestBatch(NamedTuple):
    """What a reduction takes from the batch that `loader` or `split` gave last."""

    info: BatchInfo | None
    doubt: str | None  # The error, if the loss needs this batch's size and may be another batch's.

    @property
    def num_samples(self) -> int | None:
        return None if self.info is None else self.info.local_size

    @property
    def details(self) -> tuple[str, ...]:
        """The line in `Call.details` with which the ranks notice that one of them has skipped a step."""
        return (f"{FOR_BATCH} {self.info.label}",) if self.info is not None and self.info.label else ()


def take_latest_batch(context: RankContext) -> LatestBatch:
    batches = current_batches(context)
    sizes = batches.take_fresh_sizes()
    if len(sizes) < 2 or len({local / whole for local, whole in sizes}) == 1:
        return LatestBatch(batches.latest, None)
    shares = " and ".join(f"{local} of {whole}" for local, whole in sorted(sizes))
    return LatestBatch(
        batches.latest,
        f"Several batches have come since the gradients were last reduced, and rank {context.rank} has {shares} of "
        "their samples, so no one weight is right for them all. Call devshim.backward(loss, weight=len(x)) for each "
        "batch's own loss.",
    )


def choose_weight(context: RankContext, op: str, weight: Weight, batch: LatestBatch) -> Factor:
    if isinstance(weight, torch.Tensor) and not staging.stays_on_device(context, weight):
        weight = check_weight(context.backend.download([weight])[0], op)
    if weight is not None:
        return weight
    return 1.0 if op == "sum" or batch.num_samples is None else float(batch.num_samples)


def contribution_of(context: RankContext, op: str, weight: Factor, agreement: Agreement) -> Contribution:
    """All ranks call this together."""
    if agreement.total_weight is not None:
        share = float(weight) if op == "sum" else _ratio(float(weight), agreement.total_weight)
        return Contribution(share, bool(weight), context.rank == (agreement.contributors or [0])[0])
    own = _as_flat(context, weight, 1)
    (weights,) = sum_agreed(context, [in_own_row(context, own)], in_graph=agreement.are_shares_equal)
    share_tensor = divide_by_total(own[0].clone(), weights.sum(), zero_if_no_weight=True)
    first = (weights != 0).float().argmax(0, keepdim=True)
    return Contribution(share_tensor, own[0] != 0, in_own_row(context, own.new_ones(1)).gather(0, first)[0] != 0)


def shares_of_totals(context: RankContext, parts: Sequence[Factor], agreement: Agreement) -> list[Factor]:
    """Return this rank's share of each of the agreement's totals, from its `parts`. All ranks call this together."""
    assert agreement.match is not None
    totals = agreement.match.totals
    shares = [part if each.value is None else _ratio(float(part), each.value) for part, each in zip(parts, totals)]
    if unknown := [index for index, total in enumerate(totals) if total.value is None]:
        own = torch.cat([_as_flat(context, parts[index], totals[index].size) for index in unknown])
        (summed,) = sum_agreed(context, [own.clone()], in_graph=agreement.are_shares_equal)
        ratios = divide_by_total(own, summed, zero_if_no_weight=True)
        for index, ratio in zip(unknown, ratios.split([totals[index].size for index in unknown])):
            part = parts[index]
            shares[index] = ratio.view(part.shape) if torch.is_tensor(part) and part.numel() > 1 else ratio[0]
    return shares


def _ratio(part: float, total: float) -> float:
    return part / total if total else 0.0


def _as_flat(context: RankContext, value: Factor, size: int) -> torch.Tensor:
    device, dtype = context.device, context.backend.widest_float
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype).reshape(size)
    return torch.full((size,), value, dtype=dtype, device=device)
