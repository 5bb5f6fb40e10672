"""Small stand-ins for large tensors, which are enough to tell how far two runs are apart."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

# A prime, so that a matrix's columns don't line up with the sketch's.
_SKETCH_SIZE = 251
_SAMPLE_TOLERANCE = 1e-5


def sketch(tensor: torch.Tensor | None) -> torch.Tensor:
    """Fold a CPU tensor into a short vector. This is linear, and about keeps lengths, so it keeps distances too."""
    if tensor is None:
        return torch.zeros(_SKETCH_SIZE, dtype=torch.float64, device="cpu")
    flat = _as_flat_reals(tensor)
    rows = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
    return (rows * _signs(len(rows))).sum(0, dtype=torch.float64)


@functools.cache
def _signs(num_rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (num_rows, 1), generator=generator, dtype=torch.int8, device="cpu") * 2 - 1


def _as_flat_reals(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()


def distances(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> list[float]:
    """Return each sketch's relative distance from the expected one.

    A tensor that should be zero, as the gradient of a bias before a normalisation, holds only rounding errors. So none
    counts as smaller than a hundredth of all of them together.
    """
    if not expected:
        return []
    first, second = (torch.stack(list(sketches)) for sketches in (actual, expected))
    is_finite = second.isfinite().all(1)
    agrees_on_finite = first.isfinite().all(1) == is_finite
    norms = torch.where(is_finite, second.norm(dim=1), 0)
    scales = norms.clamp(min=max(float(norms.norm()) / 100, 1e-30))
    gaps = torch.where(is_finite, (first - second).norm(dim=1) / scales, 0)
    return torch.where(agrees_on_finite, gaps, math.inf).tolist()


class Summary(NamedTuple):
    """A tensor of samples. Its sums add up over the ranks' shares, along any dimension and in any order."""

    shape: tuple[int, ...]
    sums: tuple[float, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Summary":
        values = _as_flat_reals(tensor).double().nan_to_num(0, 0, 0)
        terms = (values.abs(), values.square(), (values + 1).sin() + 1)
        return Summary(tuple(tensor.shape), tuple(float(term.sum()) for term in terms))


def are_same_samples(first: Sequence[Summary], second: Sequence[Summary]) -> bool:
    if [summary.shape for summary in first] != [summary.shape for summary in second]:
        return False
    return all(_are_close(one.sums, other.sums) for one, other in zip(first, second))


def shares_differ_from_whole(shares_by_rank: Sequence[Sequence[Summary]], whole: Sequence[Summary]) -> bool:
    """Whether the ranks together hold other samples. Tensors that they have padded differently are left out."""
    for expected, *shares in zip(whole, *shares_by_rank):
        if any(len(share.shape) != len(expected.shape) for share in shares):
            return True
        cut_dims = {dim for share in shares for dim, size in enumerate(share.shape) if size != expected.shape[dim]}
        if len(cut_dims) == 1:
            totals = [sum(values) for values in zip(*(share.sums for share in shares))]
            if not _are_close(totals, expected.sums):
                return True
        elif not cut_dims and not all(_are_close(share.sums, expected.sums) for share in shares):
            return True
    return False


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(one, other, rel_tol=_SAMPLE_TOLERANCE) for one, other in zip(first, second))
