import itertools
import json
import multiprocessing
import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim
from devshim._runtime import current_context
from devshim._runtime.training_calls import Training

from support.loaders import Stream, build, flat, read, samples, train, trained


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
    assert train(resumed) == train(batches) != first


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
    batches = build("shuffled", 40, 8)
    assert len({tuple(next(iter(batches)).tolist()) for _ in range(3)}) == 3
    assert (batches.epoch, batches.step) == (0, 0)


def test_a_pass_is_over_once_it_is_dropped_after_its_last_batch():
    batches = build("sequential", 8, 4)
    iterator = trained(batches)
    assert [(next(iterator)[0], batches.step, batches.epoch) for _ in range(2)] == [(0, 0, 0), (4, 1, 0)]
    del iterator
    assert batches.epoch == 1


@pytest.mark.parametrize("data", [DataLoader(range(5), 2), DataLoader(Stream(5), 2), torch.arange(5).split(2)])
def test_steps_on_any_data(data):
    batches = devshim.loader(data, steps=2)
    assert read(batches) == read(batches) == [[0, 1], [2, 3]]
    assert [train(batches) for _ in range(3)] == [[[0, 1], [2, 3]], [[4], [0, 1]], [[2, 3], [4]]]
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

        torch.manual_seed(0)
        indices = samples(devshim.loader(DataLoader(range(20), 20, sampler=sampler())))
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
        seen = flat(train(first, steps))
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(1)
    assert sorted(seen + flat(train(second))) == list(range(12))


class Recording(td.Sampler):
    def __init__(self):
        self.epoch = 0
        self.calls = []

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.calls.append(epoch)

    def __iter__(self):
        return iter([self.epoch] * 2)


@pytest.mark.parametrize("steps", [None, 2])
def test_a_set_epoch_that_repeats_a_number_stands(steps):
    sampler = Recording()
    batches = devshim.loader(DataLoader(range(9), 1, sampler=sampler), steps=steps)
    seen = []
    for epoch in (0, 0, 0, 1, 1):
        sampler.set_epoch(epoch)
        seen.append(train(batches)[0][0])
    assert seen == sampler.calls == [0, 0, 0, 1, 1]
    assert pickle.loads(pickle.dumps(sampler)).set_epoch.__func__ is Recording.set_epoch
    del batches
    assert "set_epoch" not in vars(sampler)


@pytest.mark.parametrize("wraps_anew", [False, True])
def test_otherwise_set_epoch_gets_the_number_of_the_training_pass(wraps_anew):
    data = DataLoader(range(9), 1, sampler=Recording())
    batches = devshim.loader(data)
    seen = []
    for _ in range(3):
        batches = devshim.loader(data) if wraps_anew else batches
        read(batches)
        seen.append(train(batches)[0][0])
    assert seen == [0, 1, 2]


def by_hand(weight):
    with torch.no_grad():
        weight -= weight.grad


def through_data(weight):
    weight.data -= weight.grad


@pytest.mark.parametrize(("update", "epochs"), [(by_hand, 2), (through_data, 2), (lambda _: None, 0)])
def test_a_pass_counts_if_it_updates_the_weights_by_hand(update, epochs):
    with devshim.solo():
        current_context().states.pop(Training, None)  # As in a new process.
        model = devshim.replicate(torch.nn.Linear(1, 1))
        batches = devshim.loader(DataLoader(torch.ones(4, 1), 2))
        for _ in range(2):
            for x in batches:
                model(x).sum().backward()
                for weight in model.parameters():
                    update(weight)
                    weight.grad = None
        assert batches.epoch == epochs


class Rare(td.Dataset):
    """Only one sample is augmented, long after the dataset has seemed to draw nothing."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return float(np.random.randn()) if index == 9 else 0.0


def test_a_late_draw_is_the_samples_own_too():
    def run(batch_size):
        devshim.seed(0)
        np.random.randn()  # This leaves a spare normal number, which the dataset must not take.
        return samples(devshim.loader(DataLoader(Rare(), batch_size))), np.random.randn()

    assert run(1) == run(4) == run(12)
    assert run(1)[1] == np.random.RandomState(0).randn(2)[1] != run(1)[0][9] != 0


def change_the_first_sample(_):
    td.get_worker_info().dataset[0] = 7


def test_a_worker_finds_the_users_own_dataset():
    data = DataLoader([0, 1], num_workers=1, worker_init_fn=change_the_first_sample)
    assert samples(devshim.loader(data)) == [7, 1]


def test_the_state_is_small_and_plain():
    batches = devshim.loader(DataLoader(range(100_000), 10, shuffle=True))
    for _ in itertools.islice(trained(batches), 500):
        pass
    text = json.dumps(batches.state_dict())
    assert len(text) < 25_000
    batches.load_state_dict(json.loads(text))
    assert len(train(batches)) == 9_500
