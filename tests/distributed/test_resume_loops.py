"""Loops that people write, stopped at every save. Each must resume as if unbroken, or warn with the cure."""

import itertools
import re

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import devshim

from support.recorded import recorded_warnings
from support.worlds import on

EPOCHS = 3


class Run:
    """One run of a loop. It keeps a checkpoint from each `save()`, and notes what happens in `events`."""

    def __init__(self, checkpoint, steps, lengths):
        self.events = []
        self.checkpoints = []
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


def endless(run, a, _):
    if a.epoch < EPOCHS:
        batches = (batch for _ in range(a.epoch, EPOCHS) for batch in a)
        run.train_and_save(batches)


@on("cpu1 cpu3")
@pytest.mark.parametrize(
    "loop",
    [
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


def statistics_first(run, a, b):
    sum(len(x) for x in a)
    plain(run, a, b)


def two_loops_over_one_loader(run, a, _):
    for _ in run.epochs():
        run.train_and_save(a)
        for x in a:
            run.train(x)


def two_loops_over_two_loaders(run, a, b):
    for _ in run.epochs():
        run.train_and_save(a)
        run.train_and_save(b)


@on("cpu1 cpu2")
@pytest.mark.parametrize(
    ("loop", "resumes_at", "words"),
    [
        (sliced, None, "left early and another was started.*steps="),
        (cycled, None, "itertools.cycle.*steps="),
        (zipped_with_itself, None, "two passes over it at once.*second loader"),
        (statistics_first, None, r"test_resume_loops.py:\d+ trained nothing.*leaves out an epoch.*of its own"),
        (statistics_first, 1, "saw only part of the data"),
        (two_loops_over_one_loader, None, "two loops take turns.*between epochs"),
        (two_loops_over_two_loaders, 5, "has trained before it got there.*between epochs"),
    ],
)
def test_a_loop_that_cannot_resume_exactly_gets_one_warning(ranks, loop, resumes_at, words):
    def work(_):
        run, messages = execute(loop)
        return messages if resumes_at is None else execute(loop, run.checkpoints[resumes_at][1])[1]

    (message,), *others = ranks.run(work)
    assert re.search(words, message)
    assert not any(others)


@on("cpu1")
@pytest.mark.parametrize("loop", [sliced, cycled, zipped_with_itself, two_loops_over_one_loader])
def test_a_loader_that_is_not_saved_gets_none(ranks, loop):
    def work(_):
        with recorded_warnings() as messages:
            run = Run(None, None, (15, 15))
            run.save = lambda: None
            loop(run, *run.loaders)
        return messages

    assert ranks.run(work) == [[]]


@on("cpu1")
def test_two_stages_that_follow_each_other_get_none(ranks):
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
