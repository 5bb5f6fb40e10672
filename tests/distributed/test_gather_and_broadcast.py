import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import devshim

from support.values import DTYPES, as_array, as_tensor, examples_for, shapes, tensors
from support.worlds import on, pairs

some_worlds = on("cpu1 cpu3 cpu8 xla2 threads2 cuda1")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@some_worlds
def test_gather_equals_numpy(world, ranks):
    @settings(max_examples=2 * examples_for(world))
    @given(st.data(), st.sampled_from(DTYPES), shapes)
    def check(data, dtype, shape):
        ragged = [shape and (data.draw(st.integers(0, 3)), *shape[1:]) for _ in range(world.size)]
        values = [data.draw(tensors(own, dtype)) for own in ragged]
        expected = as_tensor((np.concatenate if shape else np.stack)(list(map(as_array, values)))).to(dtype)
        for result in ranks.run(lambda rank: devshim.gather(devshim.to_device(values[rank]))):
            assert_same(result, expected)

    check()


@some_worlds
def test_broadcast_gives_the_sources_value(world, ranks):
    def work(rank, value, src):
        result = devshim.broadcast({"t": devshim.to_device(value), "s": "é"} if rank == src else None, src)
        assert (result["t"].device, result["s"]) == (devshim.device(), "é")
        return result["t"]

    @settings(max_examples=2 * examples_for(world))
    @given(st.data(), st.sampled_from(DTYPES), shapes, st.integers(0, world.size - 1))
    def check(data, dtype, shape, src):
        value = data.draw(tensors(shape, dtype))
        for result in ranks.run(work, value, src):
            assert_same(result, value)

    check()


@pairs
def test_large_tensors(ranks):
    def work(rank):
        own = devshim.to_device(torch.arange(300_000 + rank).bfloat16() + rank)
        return devshim.gather(own), devshim.broadcast([own, own.long()], src=1)

    parts = [torch.arange(300_000 + rank).bfloat16() + rank for rank in range(2)]
    for result in ranks.run(work):
        assert_same(result, (torch.cat(parts), [parts[1], parts[1].long()]))


@pairs
def test_gather_of_nests_and_plain_values(ranks):
    def work(rank):
        value = {
            "rows": devshim.to_device(torch.ones(3 * rank, 4)),
            "names": [[], ["a", "b"]][rank],
            "pair": (np.array([rank]), f"r{rank}"),
            "other": [None, 2][rank],
        }
        return devshim.gather(dict(reversed(value.items())) if rank else value)

    for result in ranks.run(work):
        assert_same(result.pop("rows"), torch.ones(3, 4))
        array, texts = result.pop("pair")
        assert (array.tolist(), texts) == ([0, 1], ["r0", "r1"])
        assert result == {"names": ["a", "b"], "other": [None, 2]}


@pairs
def test_broadcast_keeps_a_modules_tied_weights(ranks):
    def work(rank):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = torch.nn.init.constant_(model[0].weight, rank + 1)
        model = devshim.broadcast(model)
        return model[0].weight is model[1].weight, model[0].weight.requires_grad, model[1].weight.sum().item()

    assert ranks.run(work) == [(True, True, 4)] * 2
