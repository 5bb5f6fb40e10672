"""Loops that people write, stopped at every save. Each must resume as if unbroken, or raise with the cure."""

import contextlib
import itertools
import random
import re
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import devshim

from support.loaders import Ragged, train, trained
from support.recorded import recorded_warnings
from support.worlds import on

EPOCHS = 3


class Run:
    """One run of a loop. It keeps a checkpoint from each `save()`, and notes what happens in `events`."""

    def __init__(self, checkpoint, steps, lengths):
        self.events = []
        self.checkpoints = []
        self.is_new = checkpoint is None
        self._checkpoint = checkpoint
        self._weight = torch.zeros(1, requires_grad=True)
        self._optimizer = torch.optim.SGD([self._weight])
        rng = devshim.seed(0)
        self.loaders = [devshim.loader(DataLoader(range(n), 4, shuffle=True), steps=steps) for n in lengths]
        self._stateful = [rng, *self.loaders]

    def load(self):
        for stateful, state in zip(self._stateful, self._checkpoint or ()):
            stateful.load_state_dict(state)

    def save(self):
        self.checkpoints.append((len(self.events), [stateful.state_dict() for stateful in self._stateful]))

    def train(self, *batches, updates=True):
        if updates:
            self._optimizer.step()
        self.events.append(([devshim.gather(batch).tolist() for batch in batches], updates, torch.rand(()).item()))

    def epochs(self):
        """Yields each epoch that is left, and saves after it."""
        for epoch in range(self.loaders[0].epoch, EPOCHS):
            yield epoch
            self.events.append(f"end of epoch {epoch}")
            self.save()

    def train_and_save(self, batches):
        for batch in batches:
            self.train(batch)
            self.save()


def execute(loop, checkpoint=None, steps=None, lengths=(15, 15)):
    with recorded_warnings() as messages:
        run = Run(checkpoint, steps, lengths)
        run.load()
        loop(run, *run.loaders)
    return run, messages


def assert_resumes_exactly(_, loop, num_steps, steps=None, lengths=(15, 15)):
    unbroken, messages = execute(loop, None, steps, lengths)
    assert messages == []
    assert sum(not isinstance(event, str) for event in unbroken.events) == num_steps
    assert unbroken.checkpoints
    for num_events, checkpoint in unbroken.checkpoints:
        if unbroken.events[num_events - 1] == "end of epoch 0" and loop in NEED_A_SECOND_EPOCH:
            continue
        resumed, messages = execute(loop, checkpoint, steps, lengths)
        assert (resumed.events, messages) == (unbroken.events[num_events:], []), f"saved after {num_events} events"
    return unbroken.events


def plain(run, a, _):
    for _ in run.epochs():
        run.train_and_save(a)


def zipped(run, a, b):
    for _ in run.epochs():
        for x, y in zip(a, b):
            run.train(x, y)
            run.save()


def counted_next(run, a, _):
    for _ in run.epochs():
        iterator = iter(a)
        for _ in range(len(a)):
            run.train(next(iterator))


def peek_after_load(run, a, b):
    next(iter(a))
    plain(run, a, b)


def look_with_an_iterator(run, a, b):
    iterator = iter(a)
    next(iterator)
    plain(run, a, b)


def look_with_break(run, a, _):
    for _ in run.epochs():
        for _ in tqdm(a, disable=True):
            break
        run.train_and_save(tqdm(a, disable=True))


def look_before_the_save(run, a, _):
    for _ in run.epochs():
        run.train_and_save(a)
        for step, _ in enumerate(a):
            if step == 1:
                break


def evaluation_in_mid_epoch(run, a, _):
    for _ in run.epochs():
        for x in a:
            run.train(x)
            if a.step == 1:
                assert sorted(devshim.gather(torch.cat(list(a))).tolist()) == list(range(15))
                assert a.step == 1
            run.save()


def evaluation_after_each_epoch(run, a, _):
    for _ in run.epochs():
        run.train_and_save(a)
        with torch.no_grad():
            assert devshim.reduce(sum(len(x) for x in a), "sum") == 15


def look_at_the_validation_data(run, a, validation):
    for _ in run.epochs():
        run.train_and_save(a)
        with torch.no_grad():
            assert devshim.reduce(sum(map(len, validation)), "sum") == 15
            for _ in validation:
                break


def accumulation(run, a, _):
    for _ in run.epochs():
        for x in a:
            is_update = (a.step + 1) % 3 == 0 or a.step + 1 == len(a)
            run.train(x, updates=is_update)
            run.save()


def statistics_first(run, a, b):
    assert devshim.reduce(sum(map(len, a)), "sum") == 15
    plain(run, a, b)


def peek_in_the_first_run_only(run, a, b):
    if run.is_new:
        next(iter(a))
    for _ in run.epochs():
        for x in a:
            run.train(x)
            if a.step == 1:
                run.save()


def endless(run, a, _):
    if a.epoch < EPOCHS:
        batches = (batch for _ in range(a.epoch, EPOCHS) for batch in a)
        run.train_and_save(batches)


# Only the second epoch shows that a loop never asks for a pass's end, or that it begins each epoch with a look.
NEED_A_SECOND_EPOCH = (counted_next, look_with_break)


@on("cpu1 cpu3")
@pytest.mark.parametrize(
    "loop",
    [
        statistics_first,
        peek_in_the_first_run_only,
        counted_next,
        look_with_an_iterator,
        look_with_break,
        look_before_the_save,
        evaluation_after_each_epoch,
        look_at_the_validation_data,
        accumulation,
        endless,
    ],
)
def test_resumes_exactly(ranks, loop):
    ranks.run(assert_resumes_exactly, loop, 12)


@on("cpu1 cpu3 xla2 cuda2")
@pytest.mark.parametrize("loop", [zipped, peek_after_load, evaluation_in_mid_epoch])
def test_resumes_exactly_on_each_backend(ranks, loop):
    ranks.run(assert_resumes_exactly, loop, 12)


@on("cpu1 cpu2")
@pytest.mark.parametrize("steps", [3, 6])
def test_steps_goes_on_through_the_data_and_replaces_a_zip_of_unequal_loaders(ranks, steps):
    events = ranks.run(assert_resumes_exactly, zipped, EPOCHS * steps, steps, (15, 8))[0]
    long, short = zip(*(event[0] for event in events if not isinstance(event, str)))
    for batches, length, steps_per_sweep in ((long, 15, 4), (short, 8, 2)):
        first, second = (list(itertools.chain(*batches[i : i + steps_per_sweep])) for i in (0, steps_per_sweep))
        assert sorted(first) == sorted(second) == list(range(length))
        assert first != second


def sliced(run, a, _):
    for _ in range(EPOCHS):
        run.train_and_save(itertools.islice(a, 3))


def cycled(run, a, _):
    run.train_and_save(itertools.islice(itertools.cycle(a), 9))


def zipped_with_itself(run, a, _):
    zipped(run, a, a)


def cycled_through_tqdm(run, a, _):
    run.train_and_save(itertools.islice(itertools.cycle(tqdm(a, disable=True)), 9))


def listed(run, a, _):
    for _ in run.epochs():
        run.train_and_save(list(a))


def statistics_in_the_first_run_only(run, a, b):
    (statistics_first if run.is_new else plain)(run, a, b)


def statistics_in_the_resumed_run_only(run, a, b):
    (plain if run.is_new else statistics_first)(run, a, b)


def prefetched_by_a_thread(run, a, _):
    iterator = iter(a)
    batches = []
    thread = threading.Thread(target=lambda: batches.extend(itertools.islice(iterator, 2)))
    thread.start()
    thread.join()
    run.train_and_save(batches)


def two_loops_over_one_loader(run, a, _):
    for _ in run.epochs():
        run.train_and_save(a)
        for x in a:
            run.train(x)


def two_loops_over_two_loaders(run, a, b):
    for _ in run.epochs():
        run.train_and_save(a)
        run.train_and_save(b)


def first_checkpoints(loop):
    """Those of a run that goes on until it ends or is refused."""
    run = Run(None, None, (15, 15))
    with contextlib.suppress(devshim.CheckpointError):
        loop(run, *run.loaders)
    return [checkpoint for _, checkpoint in run.checkpoints]


@on("cpu1 cpu2")
@pytest.mark.parametrize(
    ("loop", "resumes_at", "words"),
    [
        (sliced, None, "left one training pass early and began another.*steps="),
        (cycled, None, "itertools.cycle.*steps="),
        (cycled_through_tqdm, None, "itertools.cycle.*steps="),
        (cycled_through_tqdm, 0, "itertools.cycle.*steps="),
        (listed, None, r"list\(\)"),
        (zipped_with_itself, None, "two passes over it at once.*second loader"),
        (prefetched_by_a_thread, None, "another thread reads it.*num_workers="),
        (statistics_in_the_first_run_only, 1, "made more passes.*of their own"),
        (statistics_in_the_resumed_run_only, 1, "trained nothing.*of their own"),
        (two_loops_over_one_loader, None, r"take turns over it, at \S+test_resume_loops.py:\d+ and"),
        (two_loops_over_two_loaders, None, "second training loop of an epoch.*between epochs"),
        (two_loops_over_two_loaders, 5, "before it got there.*between epochs"),
    ],
)
def test_a_loop_that_cannot_resume_exactly_raises(ranks, loop, resumes_at, words):
    def work(_):
        execute(loop, None if resumes_at is None else first_checkpoints(loop)[resumes_at])

    assert re.search(words, ranks.errors(devshim.CheckpointError, work))


def new_loader_for_each_epoch(_, path):
    def make():
        return devshim.loader(DataLoader(range(8), 2, shuffle=True))

    state = {"batches": make()}
    devshim.load(path, into=state, missing_ok=True)
    state["batches"] = make()
    for _ in trained(state["batches"]):
        if state["batches"].step == 1:
            devshim.save(state, path)


@on("cpu1 cpu2")
def test_a_loaded_loader_that_is_replaced_raises(ranks, tmp_path):
    ranks.run(new_loader_for_each_epoch, tmp_path / "run.pt")
    assert "Make the loader once" in ranks.errors(
        devshim.CheckpointError, new_loader_for_each_epoch, tmp_path / "run.pt"
    )


@on("cpu2")
def test_a_save_that_is_refused_is_written_first_and_loads_without_its_loader(ranks, tmp_path):
    def work(_):
        state = {"batches": devshim.loader(DataLoader(range(8), 2)), "work": 7}
        for _ in range(2):
            train(state["batches"], steps=2)
        with pytest.raises(devshim.CheckpointError, match=r"steps=.*No work is lost"):
            devshim.save(state, tmp_path / "run.pt")
        with pytest.raises(devshim.CheckpointError, match="leave the loader out"):
            devshim.load(tmp_path / "run.pt", into=state)
        return devshim.load(tmp_path / "run.pt", into={"work": 0})

    assert ranks.run(work) == [{"work": 7}] * 2


@on("cpu1 cpu2")
def test_a_validation_loader_that_is_saved_and_left_early_starts_afresh(ranks):
    def loop(run, a, validation):
        for _ in run.epochs():
            for x in a:
                run.train(x)
            for step, x in enumerate(validation):
                run.events.append(str((step, len(devshim.gather(x)))))
                validation.state_dict()
                if step == 1:
                    break

    ranks.run(assert_resumes_exactly, loop, 12)


def test_a_timed_save_counts_a_pass_whether_or_not_it_writes(tmp_path):
    batches = devshim.loader(DataLoader(range(8), 2))
    for _ in batches:
        assert not devshim.save({"batches": batches}, tmp_path / "run.pt", every=1e9)
    for _ in batches:
        assert not devshim.save({"other": 1}, tmp_path / "other.pt", every=1e9)
    assert batches.epoch == 1


class OwnShuffle:
    def __init__(self, seed):
        self.generator = random.Random(seed)

    def __iter__(self):
        return iter(self.generator.sample(range(40), 40))


class OwnStream(OwnShuffle, IterableDataset):
    pass


def hand_rolled(_):
    class Batches:
        def __iter__(self):
            yield from torch.from_numpy(np.random.permutation(40)).split(4)

    return Batches()


@on("cpu1 cpu2")
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: DataLoader(range(40), 4, sampler=OwnShuffle(seed)),
        lambda seed: DataLoader(OwnStream(seed), 4),
        lambda _: DataLoader(range(40), batch_sampler=Ragged(40, 5)),
        hand_rolled,
    ],
    ids=["sampler", "stream", "batch sampler", "no DataLoader"],
)
def test_other_generators_resume_too(ranks, make):
    def work(_):
        def epochs(seed, saved=None):
            devshim.seed(seed)
            batches = devshim.loader(make(seed), shard=True)
            if saved:
                batches.load_state_dict(saved)
            return [(x.tolist(), batches.state_dict()) for _ in range(batches.epoch, 2) for x in trained(batches)]

        unbroken, states = zip(*epochs(0))
        for step, state in enumerate(states):
            assert [x for x, _ in epochs(1, state)] == list(unbroken[step + 1 :])

    ranks.run(work)


@on("cpu1 cpu2")
@pytest.mark.parametrize("is_stream", [False, True])
def test_an_order_that_does_not_repeat_raises(ranks, is_stream):
    def work(_):
        def make(seed):
            class Hidden(IterableDataset):
                def __iter__(self):
                    return iter(OwnShuffle(seed))

            data = DataLoader(Hidden(), 4) if is_stream else DataLoader(range(40), 4, sampler=Hidden())
            return devshim.loader(data, shard=True)

        first, second = make(0), make(1)
        train(first, steps=3)
        second.load_state_dict(first.state_dict())
        train(second)

    assert "Seed every generator" in ranks.errors(devshim.CheckpointError, work)


@on("cpu1")
@pytest.mark.parametrize("loop", [sliced, cycled, zipped_with_itself, two_loops_over_one_loader])
def test_a_loader_that_is_not_saved_is_never_refused(ranks, loop):
    def work(_):
        with recorded_warnings() as messages:
            run = Run(None, None, (15, 15))
            run.save = lambda: None
            loop(run, *run.loaders)
        return messages

    assert ranks.run(work) == [[]]


@on("cpu1")
def test_two_stages_that_follow_each_other_resume(ranks):
    def stages(run, a, _):
        for _ in range(a.epoch, 1):
            for x in a:
                run.train(x)
        for _ in run.epochs():
            run.train_and_save(a)

    ranks.run(assert_resumes_exactly, stages, 12)


@on("cpu2")
def test_a_pass_that_stopped_for_a_time_limit_carries_on(ranks):
    def stopped(run, a, _):
        for x in a:
            run.train(x)
            if a.step == 1:
                break
        run.save()

    def work(_):
        first, first_messages = execute(stopped)
        second, second_messages = execute(plain, first.checkpoints[0][1])
        assert first.events + second.events == execute(plain)[0].events
        return first_messages + second_messages

    assert ranks.run(work) == [[], []]
