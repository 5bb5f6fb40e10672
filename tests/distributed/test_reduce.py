import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import devshim

from support.values import DTYPES, as_array, as_tensor, examples_for, shapes, tensors
from support.worlds import each_kind, everywhere, on, pairs

OPS = ["mean", "sum", "min", "max", "prod"]


def reduce_own(rank, values, op, weights=None):
    value = devshim.to_device(values[rank])
    result = devshim.reduce(value, op, weight=weights and weights[rank])
    assert result.device == value.device
    return result, value


def numpy_answer(values, op):
    dtype, stacked = values[0].dtype, np.stack([as_array(value) for value in values])
    if dtype.is_floating_point or dtype.is_complex:
        with np.errstate(all="ignore"):
            return as_tensor(getattr(np, op)(stacked, axis=0)).to(dtype)
    return as_tensor(getattr(np, op)(stacked if op in ("min", "max") else stacked.astype(np.int64), axis=0))


@on("cpu1 cpu3 cpu8 xla2 threads2 cuda1")
@pytest.mark.parametrize("op", OPS)
def test_equals_numpy(world, ranks, op):
    dtypes = [dtype for dtype in DTYPES if op in ("mean", "sum") or not dtype.is_complex]

    @settings(max_examples=examples_for(world))
    @given(st.data(), st.sampled_from(dtypes), shapes)
    def check(data, dtype, shape):
        values = [data.draw(tensors(shape, dtype)) for _ in range(world.size)]
        for (result, after), before in zip(ranks.run(reduce_own, values, op), values):
            tolerance = {} if result.is_floating_point() or result.is_complex() else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(result, numpy_answer(values, op), equal_nan=True, **tolerance)
            torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)

    check()


@on("cpu3 xla2 threads2")
@pytest.mark.parametrize("op", OPS)
def test_large_tensors_keep_nan_and_equal_numpy(world, ranks, op):
    values = list(torch.randn(world.size, 200_000, generator=torch.Generator().manual_seed(0)))
    values[0][0] = values[-1][1] = math.nan
    for result, _ in ranks.run(reduce_own, values, op):
        torch.testing.assert_close(result, numpy_answer(values, op), equal_nan=True)


@pairs
def test_hand_worked_values(ranks):
    def work(rank):
        def own(*choices, dtype=None):
            return devshim.to_device(torch.tensor(choices[rank], dtype=dtype))

        return {
            "by key": devshim.reduce([{"a": 1, "b": 10}, {"b": 30, "a": 3}][rank]),
            "int64": [devshim.reduce(own(2, 3), op).item() for op in ("mean", " SUM ")],
            "past float64": devshim.reduce(own(2**60 + 1, 2), "sum").item(),
            "past int64": devshim.reduce(10**30 + rank, "sum"),
            "widened": devshim.reduce(own(200, 200, dtype=torch.uint8), "sum").item(),
            "mixed numbers": devshim.reduce([0, 0.5][rank]),
            "double": devshim.reduce(1 + 1e-12),
            "half": devshim.reduce(own(60000, 60000, dtype=torch.float16)).item(),
            "count": (devshim.reduce(True, "sum"), devshim.reduce(own(True, True), "sum").item()),
            "weighted": devshim.reduce((own(1.0, 5.0), [1, 5][rank]), weight=[3, 1][rank]),
            "device weight": devshim.reduce((own(1.0, 5.0), [1, 5][rank]), weight=own(3, 1)),
            "weightless NaN": devshim.reduce((own(math.nan, 4.0), [math.nan, 4][rank]), weight=rank),
            "no weight": [math.isnan(each) for each in devshim.reduce((own(1.0, 2.0), 1), weight=0)],
        }

    expected = {
        "by key": {"a": 2.0, "b": 20.0},
        "int64": [2.5, 5],
        "past float64": 2**60 + 3,
        "past int64": 2 * 10**30 + 1,
        "widened": 400,
        "mixed numbers": 0.25,
        "double": 1 + 1e-12,
        "half": 60000,
        "count": (2, 2),
        "weighted": (2, 2),
        "device weight": (2, 2),
        "weightless NaN": (4, 4),
        "no weight": [True, True],
    }
    assert ranks.run(work) == [expected] * 2


@on("cpu2")
def test_tensors_of_many_dtypes_in_one_call(ranks):
    dtypes = [*DTYPES, torch.uint16, torch.uint32, torch.uint64]

    def work(rank):
        values = [torch.full(shape, rank).to(dtype) for dtype in dtypes for shape in ((), (0, 2), (1, 2))]
        return [each.tolist() for each in devshim.reduce(values, "sum")]

    assert ranks.run(work) == [[1, [], [[1, 1]]] * len(dtypes)] * 2


Pair = namedtuple("Pair", "array scalar")


@each_kind
def test_each_leaf_comes_back_as_its_kind(ranks):
    def work(rank):
        tracked = torch.ones(2, device=devshim.device(), requires_grad=True)
        value = {"pair": Pair(np.arange(4.0)[::-2], np.float32(1)), "rest": [tracked, torch.ones(()), 1, 1.0]}
        result = devshim.reduce(value, "sum")
        assert [result["rest"][0].device, result["rest"][1].device.type] == [tracked.device, "cpu"]
        assert not result["rest"][0].requires_grad
        return result

    result, size = ranks.run(work)[0], ranks.size
    assert type(result["pair"]) is Pair
    np.testing.assert_array_equal(result["pair"].array, [3.0 * size, size], strict=True)
    assert [type(leaf) for leaf in (result["pair"].scalar, *result["rest"][2:])] == [np.float32, int, float]


@everywhere
def test_one_rank_may_read_results_alone(ranks):
    def work(rank):
        value = devshim.to_device(torch.tensor([rank + 1.0])) * 2
        results = devshim.reduce(value, "sum"), devshim.gather(value), devshim.broadcast(value)
        return [result.tolist() for result in results] if rank == devshim.world_size() - 1 else None

    doubles = [2.0 * (rank + 1) for rank in range(ranks.size)]
    assert ranks.run(work)[-1] == [[sum(doubles)], doubles, [2.0]]
