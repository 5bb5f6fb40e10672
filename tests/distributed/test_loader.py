import itertools
import queue
import random
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim
from devshim._data import splitting
from devshim._runtime import current_context
from devshim._runtime.hooks import step_hook

from support.loaders import Draws, OwnShare, Stream, build, flat, joined, read, train
from support.worlds import World, each_kind, on, pairs

KINDS = ["sequential", "shuffled", "subset", "ragged", "stream", "batches"]


@on("cpu1 cpu2 cpu3 cpu8 xla2 threads4")
@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_once_in_equal_steps(world, ranks, kind):
    def work(_, *arguments):
        batches = build(kind, *arguments)
        return None if kind == "stream" else len(batches), train(batches), batches.epoch

    @settings(max_examples=settings.default.max_examples // 3)
    @given(st.integers(world.size, 120), st.integers(1, 12), st.booleans(), st.booleans())
    def check(length, batch_size, drop_last, per_rank):
        batch_size = batch_size if per_rank or kind == "ragged" else max(batch_size, world.size)
        drop_last = drop_last and kind not in ("ragged", "batches")
        lengths, by_rank, epochs = zip(*ranks.run(work, length, batch_size, drop_last, per_rank))
        steps, whole = joined(by_rank), batch_size * (world.size if per_rank else 1)
        assert len(flat(steps)) == len(set(flat(steps))) == length - drop_last * (length % whole)
        assert all(map(all, by_rank)) and set(epochs) == {int(bool(steps))}
        assert set(lengths) <= {len(steps), None} or (kind, world.size) == ("ragged", 1)
        if kind != "ragged":
            assert all(len(step) == whole for step in steps[:-1])
        if kind in ("sequential", "stream", "batches"):
            assert flat(steps) == sorted(flat(steps))
        if kind != "ragged" and not (per_rank and kind == "batches"):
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
        return train(batches, stop), batches.state_dict()

    def resumed(_, state):
        batches = build(*arguments)
        batches.load_state_dict(state)
        return flat(flat(train(batches)) for _ in range(batches.epoch, 2))

    seen, states = zip(*ranks_of(World("cpu", before)).run(interrupted))
    rest = flat(ranks_of(World("cpu", after)).run(resumed, states[0]))
    assert sorted(flat(joined(seen)) + rest) == sorted([*range(length)] * 2)


@on("cpu3 threads2")
def test_with_a_generator_the_order_is_the_plain_one_whatever_the_loop_draws(ranks):
    def make():
        return DataLoader(range(30), 6, shuffle=True, generator=torch.Generator().manual_seed(7))

    def work(rank):
        batches = devshim.loader(make())
        return [(torch.rand(5 * (rank + 1)), read(batches))[1] for _ in range(3)]

    plain = make()
    assert [joined(epoch) for epoch in zip(*ranks.run(work))] == [read(plain) for _ in range(3)]


def one_batch_each(sizes, num_ranks, per_rank):
    starts = itertools.accumulate(sizes, initial=0)
    batches = [list(range(start, start + size)) for start, size in zip(starts, sizes)]
    grouping = splitting.Grouping(per_rank, keeps_batches_apart=True)
    steps = splitting.group_into_steps(batches, num_ranks, grouping)
    shares = [share for step in steps for share in splitting.share_out(step, num_ranks, grouping)]
    assert all(shares) and flat(shares) == flat(batches)
    return all(any(set(share) <= set(batch) for batch in batches) for share in shares)


@given(st.lists(st.integers(1, 4), max_size=9), st.integers(2, 5), st.booleans())
def test_no_rank_gets_samples_of_two_batches(sizes, num_ranks, per_rank):
    assert one_batch_each([2 * num_ranks, *sizes], num_ranks, per_rank)


def test_unless_there_is_no_other_way():
    assert not one_batch_each([1, 1, 1], 2, False)


@on("cpu2")
def test_the_last_step_is_known_even_if_the_length_was_not(ranks):
    class Locked(list):
        def __deepcopy__(self, memo):
            raise TypeError("cannot pickle a lock")

    def work(_):
        batches = devshim.loader(DataLoader(range(9), batch_sampler=Locked([[0], [1, 2, 3], [4, 5, 6, 7], [8]])))
        return len(batches), [batches.step + 1 == len(batches) for _ in batches]

    assert ranks.run(work) == [(4, [False, True])] * 2  # Each single sample joins its neighbour.


@on("cpu2")
def test_a_thread_may_prefetch_a_long_pass(ranks):
    def work(_):
        ready = queue.Queue(2)
        batches = devshim.loader(DataLoader(range(300), 2, shuffle=True))
        threading.Thread(target=lambda: [ready.put(batch) for batch in itertools.chain(batches, [None])]).start()
        return sum(devshim.reduce(batch.sum().item(), "sum") for batch in iter(ready.get, None))

    assert ranks.run(work) == [sum(range(300))] * 2


@on("cpu2")
def test_a_token_budget_holds_when_a_short_batch_shares_a_step(ranks):
    def work(_):
        texts = [torch.ones(2)] * 8 + [torch.ones(16)]
        batches = devshim.loader(DataLoader(texts, batch_sampler=[list(range(8)), [8]], collate_fn=pad_sequence))
        return len(batches), [batch.numel() for batch in batches]

    assert ranks.run(work) == [(1, [16]), (1, [16])]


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
        return read(devshim.loader(weighted)), read(endless), read(devshim.loader(sliced)), train(own), train(own)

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
        train(first, 1)
        second.load_state_dict(first.state_dict())
        asked.clear()
        return flat(train(second)), asked

    for rank, (yielded, asked) in enumerate(ranks.run(work)):
        assert yielded == asked == [start + 2 * rank + offset for start in (6, 12, 18) for offset in (0, 1)]


WRAPPED_DRAWS = {
    "plain": Draws,
    "subset": lambda: td.Subset(td.Subset(Draws(), range(8)), range(8)),
    "concatenated": lambda: td.ConcatDataset([td.Subset(Draws(), range(4))] * 2),
}


def draws_of_two_epochs(rank, kind, workers):
    devshim.seed(0)
    batches = devshim.loader(DataLoader(WRAPPED_DRAWS[kind](), 5, num_workers=workers, persistent_workers=workers == 1))
    draws = []
    for _ in range(2):
        for batch in batches:
            torch.rand(len(batch))  # Like dropout, this depends on the share.
            draws += devshim.gather(batch).flatten().tolist()
    return draws


@on("cpu3 xla2")
@pytest.mark.parametrize(("kind", "workers"), [("plain", 0), ("plain", 1), ("subset", 2), ("concatenated", 0)])
def test_a_samples_draws_are_the_same_on_any_number_of_ranks_and_workers(world, ranks, ranks_of, kind, workers):
    alone = ranks_of(World(world.backend, 1)).run(draws_of_two_epochs, kind, 0)[0]
    assert len(set(alone)) == 2 * 8 * 3
    assert ranks.run(draws_of_two_epochs, kind, workers) == [alone] * ranks.size


@on("cpu2")
def test_draws_in_collate_fn_differ_between_ranks(ranks):
    def work(_):
        devshim.seed(0)
        return list(devshim.loader(DataLoader(range(8), 4, collate_fn=lambda _: random.random())))

    assert len(set(flat(ranks.run(work)))) == 4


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
        batches, whole = build("sequential", 8, 4), None
        if rank == 0 and peek:
            with devshim.solo():
                whole = train(batches)
        return whole, train(batches), batches.epoch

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


@on("xla1 xla2 cuda2")
def test_batches_may_stay_on_the_cpu_and_each_step_still_ends(ranks):
    def work(_):
        model = devshim.replicate(torch.nn.Linear(1, 1), device=devshim.device().type)
        steps = []
        with step_hook(current_context(), steps.append):
            devices = {x.device.type for x in devshim.loader(DataLoader(torch.ones(6, 1), 2), device="CPU")}
        return devices, len(steps), model.weight.device == devshim.device()

    assert ranks.run(work) == [({"cpu"}, 3, True)] * ranks.size


@on("cuda2")
def test_several_ranks_cannot_all_take_the_device_that_is_named(ranks):
    first, second = ranks.outcomes(lambda _: bool(devshim.loader([torch.ones(2)], shard=False, device="cuda:0")))
    assert first is True and "runs on cuda:1" in str(second)
    assert "backend='cpu'" in ranks.errors(ValueError, lambda _: devshim.replicate(torch.nn.Linear(1, 1), device="cpu"))


@on("cuda1 xla1")
def test_one_rank_takes_any_device(world, ranks):
    def work(_, device):
        model = devshim.replicate(torch.nn.Linear(1, 1), device=device)
        (batch,) = devshim.loader([torch.ones(1)], device=device)
        return model(batch).device.type

    assert [ranks.run(work, device)[0] for device in ("cpu", world.backend)] == ["cpu", world.backend]
