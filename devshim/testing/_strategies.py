"""A Hypothesis strategy for tensors.

A tensor is drawn as ordinary values around a centre, with a few edge values placed among them. The edges are few,
because one NaN hides everything else in a reduction.
"""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

_FLOAT_EDGES = (-0.0, 0.5, -0.5, 1e-4, 20.0, -20.0, 100.0, -100.0, 1e4, -1e4)
# Around these, floats and int32 stop being exact.
_INTEGER_EDGES = (100, -100, 2**24 + 1, -(2**24) - 1, 2**31, 2**53 + 1)
# Usually 0. A large centre shows formulas that lose precision, as a naive variance does.
_CENTRES = (0, 0, 0, 3000)
# An ordinary value is at most this far from the centre, and is drawn as thousandths of that.
_SPREAD = 10
_WHOLE_NUMBER_THOUSANDTHS = (0, 100, -100, 200, -200, 300, -300)  # These repeat, and so make ties.
# A larger tensor repeats this many values, which keeps it within what Hypothesis can draw and shrink.
_MAX_DRAWN_VALUES = 48


def tensors(
    shape: "int | Sequence[int] | SearchStrategy[Sequence[int]] | None" = None,
    dtype: "torch.dtype | SearchStrategy[torch.dtype] | None" = None,
    *,
    min_value: float = -math.inf,
    max_value: float = math.inf,
    allow_nan: bool | None = None,
    allow_infinity: bool = True,
) -> "SearchStrategy[torch.Tensor]":
    """Make a Hypothesis strategy for CPU tensors, which needs the extra `testing`.

    The tensors have ties, zeros, large offsets, infinities, NaN and transposed layouts. They shrink to zeros.

    Args:
        shape: A shape, or a strategy for one. The default is up to 3 dimensions of 0 to 4 elements.
        dtype: A floating-point, integer or boolean dtype, or a strategy for one. The default is float32.
        min_value: The smallest value.
        max_value: The largest value.
        allow_nan: Whether NaN may appear. By default it may if there are no bounds.
        allow_infinity: Whether infinities within the bounds may appear.

    Returns:
        The strategy.

    Example:
        >>> from hypothesis import given
        >>> @given(devshim.testing.tensors((2, 3), allow_nan=False))
        ... def test_relu_is_never_negative(x):
        ...     assert (x.relu() >= 0).all()
        >>> test_relu_is_never_negative()
    """
    try:
        from hypothesis import strategies as st
    except ImportError:
        raise ImportError("tensors() needs Hypothesis. Run: pip install 'devshim[testing]'.") from None
    if not min_value <= max_value:
        raise ValueError(f"min_value is {min_value} and max_value is {max_value}. Pass the smaller one as min_value.")
    if not isinstance(dtype, torch.dtype | st.SearchStrategy | None) or getattr(dtype, "is_complex", False):
        raise TypeError(f"dtype is {dtype!r}. Pass a floating-point, integer or boolean torch dtype, or a strategy.")
    has_no_bounds = min_value == -math.inf and max_value == math.inf
    with_nan = has_no_bounds if allow_nan is None else allow_nan
    shapes = st.lists(st.integers(0, 4), max_size=3) if shape is None else shape
    if isinstance(shapes, int):
        shapes = [shapes]

    @st.composite
    def tensor(draw: "DrawFn") -> torch.Tensor:
        drawn_dtype = draw(dtype) if isinstance(dtype, st.SearchStrategy) else dtype
        value_range = _ValueRange.of(drawn_dtype or torch.float32, min_value, max_value)
        centre = value_range.clamp(draw(st.sampled_from(_CENTRES)))
        # The edges are drawn before the shape, so that they survive as it shrinks.
        edges = st.sampled_from(value_range.edges(with_nan, allow_infinity))
        placed_edges = draw(st.lists(st.tuples(st.integers(0, _MAX_DRAWN_VALUES), edges), max_size=3))
        is_transposed = draw(st.booleans())
        drawn_shape = tuple(draw(shapes) if isinstance(shapes, st.SearchStrategy) else shapes)

        size = math.prod(drawn_shape)
        thousandths = st.sampled_from(_WHOLE_NUMBER_THOUSANDTHS) | st.integers(-1000, 1000)
        values = [value_range.near(centre, draw(thousandths)) for _ in range(min(size, _MAX_DRAWN_VALUES))]
        values += random.Random(0).choices(values, k=size - len(values))
        if size > 0:
            for position, edge in placed_edges:
                values[position % size] = edge
        result = value_range.to_tensor(values).reshape(drawn_shape)
        return result.mT.contiguous().mT if is_transposed and result.ndim > 1 else result

    return tensor()


@dataclasses.dataclass(frozen=True)
class _ValueRange:
    """The values of one dtype that are within the user's bounds."""

    dtype: torch.dtype
    low: float
    high: float

    @staticmethod
    def of(dtype: torch.dtype, min_value: float, max_value: float) -> "_ValueRange":
        if dtype.is_floating_point:
            return _ValueRange(dtype, min_value, max_value)
        smallest = 0 if dtype is torch.bool else torch.iinfo(dtype).min
        largest = 1 if dtype is torch.bool else torch.iinfo(dtype).max
        return _ValueRange(dtype, math.ceil(max(min_value, smallest)), math.floor(min(max_value, largest)))

    def clamp(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def edges(self, with_nan: bool, with_infinity: bool) -> list[float]:
        candidates = [*(_FLOAT_EDGES if self.dtype.is_floating_point else _INTEGER_EDGES), self.low, self.high]
        edges = [
            edge for edge in candidates if self.low <= edge <= self.high and (with_infinity or math.isfinite(edge))
        ]
        if with_nan and self.dtype.is_floating_point:
            edges.append(math.nan)
        return edges

    def near(self, centre: float, thousandths: int) -> float:
        room = self.high - centre if thousandths > 0 else centre - self.low
        offset = thousandths * min(_SPREAD, room) / 1000
        return self.clamp(centre + (offset if self.dtype.is_floating_point else round(offset)))

    def to_tensor(self, values: list[float]) -> torch.Tensor:
        flat = torch.tensor(values, dtype=self.dtype)
        if self.dtype.is_floating_point:  # Rounding to the dtype may have crossed a bound.
            flat = flat.nextafter(torch.full_like(flat, -math.inf)).where(flat.double() > self.high, flat)
            flat = flat.nextafter(torch.full_like(flat, math.inf)).where(flat.double() < self.low, flat)
        return flat
