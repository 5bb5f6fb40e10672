"""A Hypothesis strategy for tensors."""

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

_FLOAT_EDGES = (-0.0, 0.5, -0.5, 1e-4, 20.0, -20.0, 100.0, -100.0, 1e4, -1e4)
_INTEGER_EDGES = (100, -100, 2**24 + 1, -(2**24) - 1, 2**31, 2**53 + 1)  # where floats and int32 stop being exact
_TIES = (0, 100, -100, 200, -200, 300, -300)  # whole numbers, in thousandths of the usual range of 10
_DRAWN = 48  # a larger tensor repeats these, which keeps it within what Hypothesis can draw and shrink


def tensors(
    shape: "int | Sequence[int] | SearchStrategy[Sequence[int]] | None" = None,
    dtype: "torch.dtype | SearchStrategy[torch.dtype] | None" = None,
    *,
    min_value: float = -math.inf,
    max_value: float = math.inf,
    allow_nan: bool | None = None,
    allow_infinity: bool = True,
) -> "SearchStrategy[torch.Tensor]":
    """CPU tensors with ties, zeros, large offsets, infinities, NaN and transposed layouts. They shrink to zeros.

    By default they are float32, with up to 3 dimensions of 0 to 4 elements, and NaN comes only without bounds.
    """
    try:
        from hypothesis import strategies as st
    except ImportError:
        raise ImportError("tensors() needs Hypothesis. Run: pip install 'devshim[testing]'.") from None
    if not min_value <= max_value:
        raise ValueError(f"min_value is {min_value} and max_value is {max_value}. Pass the smaller one as min_value.")
    if not isinstance(dtype, torch.dtype | st.SearchStrategy | None) or getattr(dtype, "is_complex", False):
        raise TypeError(f"dtype is {dtype!r}. Pass a floating-point, integer or boolean torch dtype, or a strategy.")
    with_nan = (min_value, max_value) == (-math.inf, math.inf) if allow_nan is None else allow_nan
    shapes = st.lists(st.integers(0, 4), max_size=3) if shape is None else [shape] if isinstance(shape, int) else shape

    @st.composite
    def tensor(draw: "DrawFn") -> torch.Tensor:
        kind = draw(dtype) if isinstance(dtype, st.SearchStrategy) else dtype or torch.float32
        low, high, edges = min_value, max_value, list[float](_FLOAT_EDGES)
        if not kind.is_floating_point:
            least, most = (0, 1) if kind is torch.bool else (torch.iinfo(kind).min, torch.iinfo(kind).max)
            low, high, edges = math.ceil(max(low, least)), math.floor(min(high, most)), list(_INTEGER_EDGES)
        edges = [
            edge for edge in (*edges, low, high) if low <= edge <= high and (allow_infinity or abs(edge) < math.inf)
        ]
        edges += [math.nan] * (with_nan and kind.is_floating_point)
        centre = min(max(draw(st.sampled_from((0, 0, 0, 3000))), low), high)

        def near_centre(thousandths: int) -> float:
            step = thousandths * min(10, high - centre if thousandths > 0 else centre - low) / 1000
            return min(max(centre + (step if kind.is_floating_point else round(step)), low), high)

        # Edges are few, since one NaN hides all else in a reduction. Drawn first, they survive as the shape shrinks.
        placed = draw(st.lists(st.tuples(st.integers(0, _DRAWN), st.sampled_from(edges)), max_size=3))
        transposed = draw(st.booleans())
        size = tuple(draw(shapes) if isinstance(shapes, st.SearchStrategy) else shapes)
        count, steps = math.prod(size), st.sampled_from(_TIES) | st.integers(-1000, 1000)
        values = [near_centre(draw(steps)) for _ in range(min(count, _DRAWN))]
        values += random.Random(0).choices(values, k=count - len(values))
        for place, edge in placed if count else ():
            values[place % count] = edge
        flat = torch.tensor(values, dtype=kind)
        if kind.is_floating_point:  # rounding to the dtype may have crossed a bound
            flat = flat.nextafter(torch.full_like(flat, -math.inf)).where(flat.double() > high, flat)
            flat = flat.nextafter(torch.full_like(flat, math.inf)).where(flat.double() < low, flat)
        shaped = flat.reshape(size)
        return shaped.mT.contiguous().mT if transposed and len(size) > 1 else shaped

    return tensor()
