import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim

from support.loaders import Draws, OwnShare, Stream, build, flat, joined, read
from support.worlds import World, each_kind, on, pairs

KINDS = ["sequential", "shuffled", "subset", "ragged", "stream", "batches"]


@on("cpu1 cpu2 cpu3 cpu8 xla2 threads4")
@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_once_in_equal_steps(world, ranks, kind):
    def work(_, *arguments):
        batches = build(kind, *arguments)
        return None if kind == "stream" else len(batches), read(batches), batches.epoch

    @settings(max_examples=settings.default.max_examples // 3)
    @given(st.integers(world.size, 120), st.integers(1, 12), st.booleans(), st.booleans())
    def check(length, batch_size, drop_last, per_rank):
        batch_size = batch_size if per_rank or kind == "ragged" else max(batch_size, world.size)
        drop_last = drop_last and kind not in ("ragged", "batches")
        lengths, by_rank, epochs = zip(*ranks.run(work, length, batch_size, drop_last, per_rank))
        steps, whole = joined(by_rank), batch_size * (world.size if per_rank else 1)
        assert len(flat(steps)) == len(set(flat(steps))) == length - drop_last * (length % whole)
        assert all(map(all, by_rank)) and set(epochs) == {1}
        assert set(lengths) <= {len(steps), None} or (kind, world.size) == ("ragged", 1)
        if kind != "ragged":
            assert all(len(step) == whole for step in steps[:-1])
        if kind in ("sequential", "stream", "batches"):
            assert flat(steps) == sorted(flat(steps))
        if not (per_rank and kind in ("ragged", "batches")):
            assert all(max(map(len, step)) - min(map(len, step)) <= 1 for step in zip(*by_rank))

    check()


@pytest.mark.parametrize("kind", KINDS)
@given(st.data(), st.sampled_from([1, 2, 3, 8]), st.sampled_from([1, 2, 3, 8]), st.integers(8, 50), st.booleans())
@settings(max_examples=settings.default.max_examples // 2)
def test_carries_on_at_any_world_size(ranks_of, kind, data, before, after, length, per_rank):
    arguments = kind, length, data.draw(st.integers(1 if per_rank else 8, 10)), False, per_rank
    stop = data.draw(st.integers(1, 6))

    def interrupted(_):
        batches = build(*arguments)
        return read(itertools.islice(batches, stop)), batches.state_dict()

    def resumed(_, state):
        batches = build(*arguments)
        batches.load_state_dict(state)
        return flat(flat(read(batches)) for _ in range(batches.epoch, 2))

    seen, states = zip(*ranks_of(World("cpu", before)).run(interrupted))
    rest = flat(ranks_of(World("cpu", after)).run(resumed, states[0]))
    assert sorted(flat(joined(seen)) + rest) == sorted([*range(length)] * 2)


@on("cpu3 threads2")
def test_the_order_depends_on_the_seed_and_the_pass_alone(ranks, ranks_of):
    def work(rank, noise):
        devshim.seed(7)
        batches = devshim.loader(DataLoader(range(30), 6, shuffle=True))
        return [(torch.rand(noise * (rank + 1)), read(batches))[1] for _ in range(2)]

    (alone,) = ranks_of(World("cpu", 1)).run(work, 0)
    assert alone[0] != alone[1]
    assert [joined(epoch) for epoch in zip(*ranks.run(work, 5))] == alone


@pairs
@pytest.mark.parametrize("length", [5, 8, 9])
def test_gathering_each_batch_restores_the_order(ranks, length):
    def work(_):
        batches = devshim.loader(DataLoader(range(length), 4))
        assert all(batch.device == devshim.device() for batch in batches)
        return flat(read(map(devshim.gather, batches)))

    assert ranks.run(work) == [list(range(length))] * 2


@on("cpu2")
def test_samplers(ranks):
    def work(_):
        weighted = DataLoader(range(4), 2, sampler=td.WeightedRandomSampler([0, 0, 1, 1], 8))
        endless = DataLoader(range(5), 4, sampler=itertools.cycle(range(5)))
        sliced = DataLoader(torch.arange(6), None, sampler=td.BatchSampler(range(6), 4, False))
        own = devshim.loader(DataLoader(range(20), 5, sampler=td.DistributedSampler(range(20))))
        endless = itertools.islice(devshim.loader(endless), 100)
        return read(devshim.loader(weighted)), read(endless), read(devshim.loader(sliced)), read(own), read(own)

    weighted, endless, sliced, first, second = zip(*ranks.run(work))
    assert all(len(flat(own)) == 4 and set(flat(own)) <= {2, 3} for own in weighted)
    assert flat(joined(endless)) == list(range(5)) * 80
    assert joined(sliced) == [[0, 1, 2, 3], [4, 5]]
    assert sorted(flat(joined(first))) == list(range(20)) and len(first[0][0]) == 5 and first != second


@on("cpu3")
def test_a_rank_reads_only_its_own_samples_and_none_that_are_skipped(ranks):
    def work(_):
        asked = []
        data = DataLoader(range(24), 6, collate_fn=lambda samples: asked.extend(samples) or torch.tensor(samples))
        first, second = devshim.loader(data), devshim.loader(data)
        read(itertools.islice(first, 1))
        second.load_state_dict(first.state_dict())
        asked.clear()
        return flat(read(second)), asked

    for rank, (yielded, asked) in enumerate(ranks.run(work)):
        assert yielded == asked == [start + 2 * rank + offset for start in (6, 12, 18) for offset in (0, 1)]


@on("cpu2 xla2")
def test_draws_differ_everywhere_and_repeat_with_any_workers(ranks):
    def work(_, workers):
        devshim.seed(0)
        batches = devshim.loader(DataLoader(Draws(), 4, num_workers=workers, persistent_workers=workers == 1))
        return flat(flat(flat(read(batches)) for _ in range(2)))

    draws = flat(ranks.run(work, 2))
    assert len(set(draws)) == 2 * 8 * 3
    assert flat(ranks.run(work, 1)) == flat(ranks.run(work, 0)) == draws


@on("cpu2")
def test_ranks_may_have_different_numbers_of_workers(ranks):
    def work(rank):
        return flat(read(map(devshim.gather, build("sequential", 300, 2, workers=2 * rank))))

    assert ranks.run(work) == [list(range(300))] * 2


@on("cpu3")
def test_a_stream_whose_workers_each_end_short(ranks):
    assert sorted(flat(joined(ranks.run(lambda _: read(build("stream", 14, 6, workers=2)))))) == list(range(14))


@on("cpu2")
def test_split_batches_keep_their_text(ranks):
    batch = {"x": torch.arange(3), "names": ["a", "b", "c"], "tag": "t"}
    results = ranks.run(
        lambda _: [(b["x"].tolist(), b["names"], b["tag"]) for b in devshim.loader([batch], shard=True)]
    )
    assert results == [[([0, 1], ["a", "b"], "t")], [([2], ["c"], "t")]]


@on("cpu2")
def test_a_pass_inside_solo_is_whole_and_moves_nothing(ranks):
    def work(rank, peek):
        batches, whole = build("shuffled", 8, 4), None
        if rank == 0 and peek:
            with devshim.solo():
                whole = read(batches)
        return whole, read(batches), batches.epoch

    peeked, plain = ranks.run(work, True), ranks.run(work, False)
    assert list(map(len, peeked[0][0])) == [4, 4]
    assert [result[1:] for result in peeked] == [result[1:] for result in plain]


@each_kind
@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_exception_reaches_the_loop_after_the_good_batches(ranks, workers):
    def work(_):
        def collate(samples):
            return torch.tensor([1 // (3 - sample // 3) for sample in samples])

        steps = 0
        with pytest.raises(ZeroDivisionError):
            for _ in devshim.loader(DataLoader(range(15), 3, collate_fn=collate, num_workers=workers)):
                steps += 1
        return steps

    assert ranks.run(work) == [3] * ranks.size


@on("cpu3")
@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: build("sequential", 2, 4), ValueError, "2 samples, which is fewer than the 3 ranks"),
        (lambda: read(build("stream", 2, 4)), ValueError, "2 samples, which is fewer than the 3 ranks"),
        (lambda: build("sequential", 9, 2), ValueError, "per_rank=True"),
        (lambda: devshim.loader(DataLoader(Stream(9))), ValueError, "shard=True"),
        (lambda: devshim.loader([torch.ones(3)]), ValueError, "shard=False"),
        (lambda: devshim.loader(type("Own", (DataLoader,), {"__iter__": list})(range(9), 3)), ValueError, "this Own"),
        (lambda: devshim.loader(DataLoader(range(9), 3, sampler=OwnShare())), ValueError, "shard=False"),
        (lambda: devshim.loader(DataLoader(range(9), 3, in_order=False)), ValueError, "in_order"),
        (lambda: devshim.loader(build("sequential", 9, 3)), TypeError, "Pass a DataLoader"),
        (lambda: devshim.loader(Draws()), TypeError, "Pass a DataLoader"),
        (lambda: read(devshim.loader([(torch.ones(3), torch.ones(4))], shard=True)), ValueError, "one row a sample"),
    ],
)
def test_refusals(ranks, make, kind, words):
    assert words in ranks.errors(kind, lambda _: make())
