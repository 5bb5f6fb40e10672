"""`tensors` reaches the edge cases that it promises, keeps its bounds, and shrinks."""

import math

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from devshim.testing import tensors

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.bool]


def smallest(strategy, condition):
    return find(strategy, lambda x: bool(condition(x)), settings=settings(max_examples=2000, derandomize=True))


@pytest.mark.parametrize(
    "condition",
    [
        pytest.param(lambda x: x.isnan().any(), id="nan"),
        pytest.param(lambda x: x.isposinf().any(), id="infinity"),
        pytest.param(lambda x: (x.signbit() & (x == 0)).any(), id="negative zero"),
        pytest.param(lambda x: x.numel() == 0, id="empty"),
        pytest.param(lambda x: not x.is_contiguous(), id="non-contiguous"),
        pytest.param(lambda x: x.numel() > 1 and (x == x.max()).sum() > 1 and x.max() > 0, id="tie"),
        pytest.param(lambda x: x.numel() > 1 and x.min() > 1000 and 0 < x.std() < 20, id="large offset"),
    ],
)
def test_it_reaches_each_edge_case_in_a_few_elements(condition):
    assert smallest(tensors(), condition).numel() <= 4


def test_it_shrinks_to_zeros_around_what_matters():
    assert sorted(smallest(tensors(6), lambda x: x.isinf().any()).abs().tolist()) == [0, 0, 0, 0, 0, math.inf]


def test_integers_reach_what_a_float_cannot_hold():
    x = smallest(tensors((), torch.int64), lambda x: x.float().long() != x)
    assert abs(x.item()) > 2**24


@given(st.data(), st.sampled_from(DTYPES), st.sampled_from([(0, 1), (-0.1, 0.1), (0.3, 100), (-math.inf, 0)]))
def test_it_keeps_the_shape_dtype_and_bounds(data, dtype, bounds):
    x = data.draw(tensors((2, 3), dtype, min_value=bounds[0], max_value=bounds[1]))
    assert (x.shape, x.dtype) == ((2, 3), dtype)
    assert all(bounds[0] <= value <= bounds[1] for value in x.flatten().tolist())


@given(tensors(st.sampled_from([(3,), (3, 64, 64)]), st.sampled_from(DTYPES), allow_nan=False, allow_infinity=False))
def test_shape_and_dtype_may_be_strategies_and_values_may_be_finite(x):
    assert x.shape in [(3,), (3, 64, 64)]
    assert x.isfinite().all()


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="min_value is 2"):
        tensors(min_value=2, max_value=1)
    with pytest.raises(TypeError, match="dtype is 'float32'"):
        tensors(3, "float32")
