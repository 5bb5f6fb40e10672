import itertools
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim

from support.loaders import Stream, build, read, samples


def test_wrapping_again_gives_a_new_order_until_seeded_again():
    data = DataLoader(range(30), 30, shuffle=True)
    for seed in (devshim.seed, torch.manual_seed):
        orders = []
        for _ in range(2):
            seed(0)
            orders.append([read(devshim.loader(data)) for _ in range(2)])
        assert orders[0] == orders[1] and orders[0][0] != orders[0][1]


def test_a_last_batch_resumes_as_an_empty_pass(capsys):
    batches = build("shuffled", 8, 4)
    first, states = zip(*[(batch.tolist(), batches.state_dict()) for batch in batches])
    first = list(first)
    resumed = build("shuffled", 8, 4)
    resumed.load_state_dict(states[-1])
    assert (resumed.epoch, read(resumed), resumed.epoch) == (0, [], 1)
    assert capsys.readouterr().err.count("so this pass is empty") == 1
    assert read(resumed) == read(batches) != first


@pytest.mark.parametrize("dataset", [range(100), Stream(100)])
@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_early_leaves_no_worker_or_thread(dataset, persistent):
    threads = set(threading.enumerate())
    batches = devshim.loader(DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent))
    for _ in batches:
        assert len(multiprocessing.active_children()) == 2
        break
    assert not multiprocessing.active_children()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_repeated_peeks_differ_and_are_no_epoch():
    batches, untouched = build("shuffled", 40, 8), build("shuffled", 40, 8)
    assert len({tuple(next(iter(batches)).tolist()) for _ in range(3)}) == 3
    assert batches.epoch == 0
    assert read(batches) == read(untouched)


def test_a_pass_is_complete_once_it_has_given_its_last_batch():
    batches = build("sequential", 8, 4)
    iterator = iter(batches)
    assert [(next(iterator)[0], batches.step, batches.epoch) for _ in range(2)] == [(0, 0, 0), (4, 1, 1)]


@pytest.mark.parametrize("data", [DataLoader(range(5), 2), DataLoader(Stream(5), 2), torch.arange(5).split(2)])
def test_steps_on_any_data(data):
    batches = devshim.loader(data, steps=2)
    assert [read(batches) for _ in range(3)] == [[[0, 1], [2, 3]], [[4], [0, 1]], [[2, 3], [4]]]
    assert (len(batches), batches.epoch) == (2, 3)


def test_steps_on_an_iterator_goes_on_until_it_runs_out():
    batches = devshim.loader(iter(torch.arange(5).split(1)), steps=2)
    assert [samples(batches) for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="gives none when it starts over"):
        samples(batches)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_the_loop_may_catch_a_datasets_error_and_go_on(workers):
    data = DataLoader(range(3), collate_fn=lambda indices: 1 // (indices[0] - 1), **workers)
    iterator = iter(devshim.loader(data))
    assert next(iterator) == -1
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [1]


def test_a_pass_that_another_thread_starts_does_not_change_the_order():
    """Replica threads all start their passes at the moment when rank 0 runs the sampler."""

    def order(other_thread):
        def sampler():
            other_thread.start()
            other_thread.join(0.2)
            yield from torch.randperm(20).tolist()

        generator = torch.Generator().manual_seed(0)
        indices = samples(devshim.loader(DataLoader(range(20), 20, sampler=sampler(), generator=generator)))
        other_thread.join()
        return indices

    other = devshim.loader(DataLoader(range(1)))
    assert order(threading.Thread(target=list, args=(other,))) == order(threading.Thread())


def test_a_pass_keeps_numpys_spare_normal():
    def draws(batches):
        np.random.seed(0)
        return [np.random.randn() for _ in batches]

    data = DataLoader(range(5), collate_fn=lambda _: np.random.randn())
    assert draws(devshim.loader(data)) == draws(range(5))


@pytest.mark.parametrize("name", ["epoch", "_epoch", "hidden"])
def test_the_users_own_set_epoch_holds(name):
    class Sampler:
        def __init__(self):
            self.set_epoch(0)

        def set_epoch(self, epoch):
            setattr(self, name, epoch)

        def __iter__(self):
            return iter([getattr(self, name)])

    batches, seen = devshim.loader(DataLoader(range(9), sampler=Sampler())), []
    for epoch in (5, 7):
        batches.sampler.set_epoch(epoch)
        seen += samples(batches)
    assert seen == [5, 7]


def test_a_look_at_the_first_batch_does_not_upset_resuming_with_set_epoch():
    def build():
        return devshim.loader(DataLoader(range(12), 4, sampler=td.DistributedSampler(range(12), 1, 0)))

    first, second = build(), build()
    next(iter(first))
    for epoch, steps in ((0, None), (1, 1)):
        first.sampler.set_epoch(epoch)
        seen = samples(itertools.islice(first, steps))
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(1)
    assert sorted(seen + samples(second)) == list(range(12))
