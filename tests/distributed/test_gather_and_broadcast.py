import threading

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


@pairs
def test_lists_with_one_entry_a_sample_are_joined(ranks):
    def work(rank):
        images = [[0], [1, 2, 3]][rank]
        samples = [{"boxes": torch.full((image, 4), float(image)), "name": str(image)} for image in images]
        gathered = devshim.gather(devshim.to_device(samples), per_sample=True)
        assert {sample["boxes"].device for sample in gathered} == {devshim.device()}
        return [(sample["name"], sample["boxes"].tolist()) for sample in gathered]

    assert ranks.run(work) == [[(str(image), [[image] * 4] * image) for image in range(4)]] * 2


@on("cpu2")
def test_samples_keep_their_gradients_and_a_rank_may_have_none(ranks):
    def work(rank):
        x = torch.ones(2, requires_grad=True)
        gathered = devshim.gather([{"x": x * 3}] if rank else [], per_sample=True)
        gathered[0]["x"].sum().backward()
        return None if x.grad is None else x.grad.tolist()

    assert ranks.run(work) == [None, [6, 6]]


@on("cpu2")
def test_a_list_of_mappings_that_may_be_samples_needs_per_sample(ranks):
    def shapes_of(rank, keys, per_sample):
        gathered = devshim.gather([{key: torch.ones(1, 4)} for key in keys], per_sample=per_sample)
        return [len(rows) for entry in gathered for rows in entry.values()]

    assert "per_sample=True" in ranks.errors(TypeError, shapes_of, ["boxes", "boxes"], None)
    assert ranks.run(shapes_of, ["boxes", "boxes"], True) == [[1, 1, 1, 1]] * 2
    assert ranks.run(shapes_of, ["boxes", "boxes"], False) == [[2, 2]] * 2
    assert ranks.run(shapes_of, ["outputs", "targets"], None) == [[2, 2]] * 2


@pairs
def test_pad_fills_the_other_dimensions(ranks):
    def work(rank, options):
        ids = torch.ones(1, [1, 3][rank], dtype=torch.int64)
        gathered = devshim.gather({"ids": devshim.to_device(ids), "array": ids.numpy(), "n": rank}, **options)
        return gathered["ids"].tolist(), gathered["array"].tolist(), gathered["n"]

    expected = [[1, -100, -100], [1, 1, 1]]
    assert ranks.run(work, {"pad": -100}) == [(expected, expected, [0, 1])] * 2
    assert "pad=0" in ranks.errors(devshim.MismatchError, work, {})


@on("cpu2")
def test_all_ranks_raise_if_the_source_cannot_pickle_its_value(ranks):
    assert "pickle" in ranks.errors(TypeError, lambda rank: devshim.broadcast(None if rank else threading.Lock()))
