"""Ranks whose data or samplers differ get an error, and correct programs hear nothing."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim

from support.loaders import Draws, build, flat, joined, read, train
from support.recorded import recorded_warnings
from support.worlds import World, on


class OwnGenerator(td.Dataset):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, self.generator.random()


class CoinFlips(OwnGenerator):
    def __getitem__(self, index):
        return index if self.generator.random() < 0.5 else -1


class EveryNth(td.Sampler):
    def __init__(self, shuffler=None):
        self.indices = list(range(devshim.rank(), 24, devshim.world_size()))
        self.shuffler = shuffler

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices if self.shuffler is None else self.shuffler.sample(self.indices, len(self)))


class ShareOfOneShuffle:
    def __init__(self):
        self.shuffler = random.Random(0)

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(self.shuffler.sample(range(24), 24)[devshim.rank() :: 3])


class Augmented(td.Dataset):
    """Images with noise from a generator of its own, and two classes."""

    def __init__(self, indices):
        self.indices = indices.tolist()
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.indices[index] + self.generator.random(4), self.indices[index] % 2


class Curriculum(td.Sampler):
    def __init__(self):
        self.level = 0

    def __len__(self):
        return 12

    def __iter__(self):
        return (self.level for _ in range(12))


def warnings_of_two_epochs(_, make_data, options):
    devshim.seed(0)
    with recorded_warnings() as messages:
        batches = devshim.loader(make_data(), **options)
        for _ in range(2):
            list(batches)
    return messages


def seeded_by_rank():
    return torch.Generator().manual_seed(devshim.rank())


def split_by_hand(generator=None):
    return torch.arange(100.0)[torch.randperm(100, generator=generator)][:12]


@on("cpu3")
@pytest.mark.parametrize(
    ("make_data", "words"),
    [
        (lambda: DataLoader(split_by_hand(), 6), "ranks hold different data"),
        (lambda: DataLoader(split_by_hand(), 6, num_workers=1), "ranks hold different data"),
        (lambda: list(split_by_hand().split(6)), "ranks hold different data"),
        (lambda: DataLoader(range(24), 4, sampler=EveryNth()), "shard=False"),
        (lambda: DataLoader(range(24), 4, sampler=EveryNth(random.Random())), "shard=False"),
        (lambda: DataLoader(range(99), 6, sampler=td.SubsetRandomSampler(split_by_hand().long())), "samplers take"),
        (lambda: DataLoader(range(24), batch_sampler=list(td.BatchSampler(EveryNth(), 4, True))), "shard=False"),
        (lambda: DataLoader(range(24), 4, sampler=ShareOfOneShuffle()), "shard=False"),
        (lambda: DataLoader(Augmented(torch.randperm(100)[:40]), 6), "][1] is not the same"),
    ],
    ids=["split", "workers", "list", "share", "shuffled share", "in the sampler", "batches", "one shuffle", "labels"],
)
def test_an_error_with_the_cure(ranks, make_data, words):
    assert words in ranks.errors(devshim.MismatchError, warnings_of_two_epochs, make_data, {"shard": True})


@on("cpu3")
@pytest.mark.parametrize(
    ("make_data", "options"),
    [
        (lambda: DataLoader(split_by_hand(torch.Generator().manual_seed(0)), 6, shuffle=True), {}),
        (lambda: DataLoader(Draws(), 4), {}),
        (lambda: DataLoader(Draws(), 4, num_workers=1), {}),
        (lambda: DataLoader(OwnGenerator(np.random.default_rng()), 6), {}),
        (lambda: DataLoader(CoinFlips(np.random.default_rng(devshim.rank())), 6), {}),
        (lambda: DataLoader(range(24), 6, sampler=td.WeightedRandomSampler([1] * 24, 12)), {}),
        (lambda: DataLoader(range(24), 6, sampler=td.SubsetRandomSampler(range(8))), {}),
        (lambda: DataLoader(range(24), 4, sampler=EveryNth()), {"shard": False}),
        (lambda: DataLoader(split_by_hand(), 6), {"shard": False}),
        (lambda: DataLoader(Augmented(torch.arange(40)), 6), {}),
        (lambda: DataLoader(torch.linspace(1, 2, 48).view(12, 4) * (1 + 2e-7 * devshim.rank()), 6), {}),
        (lambda: DataLoader(range(24), 6, sampler=td.RandomSampler(range(24), False, 8, seeded_by_rank())), {}),
    ],
    ids=[
        *("seeded", "augmented", "workers", "generator", "coin", "weighted", "subset", "own share", "own data"),
        *("own noise", "rounding", "random subset"),
    ],
)
def test_a_correct_program_hears_nothing(ranks, make_data, options):
    assert ranks.run(warnings_of_two_epochs, make_data, options) == [[], [], []]


@on("cpu2")
@pytest.mark.parametrize(
    ("make_dataset", "words"),
    [(lambda: range(8 + devshim.rank()), "length 9"), (lambda: td.random_split(range(20), [12, 8])[0], "a Subset")],
    ids=["length", "random_split"],
)
def test_another_length_or_random_split_is_an_error(ranks, make_dataset, words):
    message = ranks.errors(devshim.MismatchError, warnings_of_two_epochs, lambda: DataLoader(make_dataset(), 4), {})
    assert words in message


@on("cpu2")
def test_a_peek_on_one_rank_points_to_solo(ranks):
    def work(rank):
        batches = build("sequential", 8, 4)
        if rank == 0:
            next(iter(batches))
        read(map(devshim.gather, batches))

    assert "even for a look at one" in ranks.errors(devshim.MismatchError, work)


@on("cpu1 cpu2 xla1 cuda2")
def test_a_sampler_that_the_loop_steers_is_followed_at_once(ranks):
    def work(_):
        sampler = Curriculum()
        seen = []
        for batch in devshim.loader(DataLoader(range(9), 2, sampler=sampler)):
            seen.append(batch[0].item())
            sampler.level += 1
        return seen

    assert ranks.run(work) == [list(range(6))] * ranks.size


@on("cpu2")
def test_steering_a_batch_sampler_that_runs_ahead_is_refused(ranks):
    class Batched(Curriculum):
        def __iter__(self):
            return ([level, level] for level in super().__iter__())

    def work(_):
        sampler = Batched()
        for _ in devshim.loader(DataLoader(range(20), batch_sampler=sampler)):
            sampler.level += 1

    assert "changed Batched.level" in ranks.errors(devshim.DevshimError, work)


@on("cpu2")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["", "workers"])
def test_settings_may_change_between_epochs(ranks, options):
    def work(_):
        data = DataLoader(range(8), 4, **options)
        batches = devshim.loader(data)
        first = read(batches)
        data.batch_sampler.batch_size = 6
        data.collate_fn = lambda samples: -torch.tensor(samples)
        return first, read(batches)

    first, second = map(joined, zip(*ranks.run(work)))
    assert (first, second) == ([[0, 1, 2, 3], [4, 5, 6, 7]], [[0, -1, -2, -3, -4, -5], [-6, -7]])


@on("cpu2")
def test_a_subclass_that_only_sets_collate_fn_is_split_by_its_indices(ranks):
    class GraphLoader(DataLoader):
        def __init__(self, graphs, batch_size):
            super().__init__(graphs, batch_size, collate_fn=torch.cat)

    graphs = [torch.full((size,), size) for size in (1, 2, 3)]
    assert ranks.run(lambda _: read(devshim.loader(GraphLoader(graphs, 3)))) == [[[1, 2, 2]], [[3, 3, 3]]]


@on("cpu2")
def test_a_list_with_one_tensor_for_each_sample_is_not_cut(ranks):
    images = [torch.zeros(2, 5) for _ in range(4)]
    assert "devshim.split()" in ranks.errors(ValueError, lambda _: list(devshim.loader([images], shard=True)))


@on("cpu2 xla1")
def test_a_deep_copy_is_a_loader_of_its_own(ranks):
    def work(_):
        batches = build("shuffled", 8, 4)
        train(batches)
        twin = copy.deepcopy(batches)
        assert train(twin) == train(batches)
        train(twin)
        return batches.epoch, twin.epoch

    assert ranks.run(work) == [(2, 3)] * ranks.size


@on("cpu1 cpu3")
def test_two_loaders_and_a_loader_made_anew_have_their_own_orders_and_draws(ranks):
    def work(_):
        devshim.seed(0)
        pair = [devshim.loader(DataLoader(range(30), 30, shuffle=True)) for _ in range(2)]
        orders = [read(batches) for batches in pair]
        orders += [read(devshim.loader(DataLoader(range(30), 30, shuffle=True))) for _ in range(2)]
        draws = [read(devshim.loader(DataLoader(Draws(), 8))) for _ in range(2)]
        return orders, flat(flat(flat(draws)))

    results = ranks.run(work)
    orders = [joined(by_rank)[0] for by_rank in zip(*(orders for orders, _ in results))]
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert len(set(map(tuple, orders))) == 4
    assert len(set(flat(draws for _, draws in results))) == 2 * 8 * 3
    assert ranks.run(work) == results


@on("cpu2")
def test_a_position_from_a_dataset_of_another_length_is_refused(ranks):
    def work(_):
        small, large = build("shuffled", 100, 20), build("shuffled", 200, 20)
        large.load_state_dict([small.state_dict() for _ in small][2])
        train(large)

    assert "100 samples, and now has 200" in ranks.errors(devshim.CheckpointError, work)


def test_fewer_samples_left_than_ranks_join_the_next_pass(ranks_of):
    def resumed(_, state):
        batches = build("sequential", 9, 4)
        batches.load_state_dict(state)
        with recorded_warnings() as messages:
            return train(batches), train(batches), messages

    batches = build("sequential", 9, 4)
    state = [batches.state_dict() for _ in batches][1]
    rest, following, ((message,), _) = zip(*ranks_of(World("cpu", 2)).run(resumed, state))
    assert (joined(rest), joined(following)) == ([], [[8, 0, 1, 2, 3], [4, 5, 6, 7, 8]])
    assert "1 sample left" in message
