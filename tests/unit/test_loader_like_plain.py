"""On one rank, a random sequence of things that people do to a DataLoader goes as with the plain DataLoader.

That includes every shuffle, and the numbers that the loop draws between batches.

For a longer search, run this file with `--hypothesis-profile=deep`.
"""

import itertools
import random
import warnings

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim


class Table(td.Dataset):
    """Its samples can change, and it can fail at some of them."""

    def __init__(self, length):
        self.values = list(range(length))
        self.broken = set()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("a damaged sample")
        return self.values[index]


class Lines(td.IterableDataset):
    def __init__(self, table):
        self.table = table

    def __iter__(self):
        return map(self.table.__getitem__, range(len(self.table)))


class Steered(td.Sampler):
    def __init__(self, table):
        self.table = table
        self.offset = 0

    def __len__(self):
        return len(self.table)

    def __iter__(self):
        return ((index + self.offset) % len(self) for index in range(len(self)))


class Pairs:
    """A batch sampler with no length."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = iter(self.sampler)
        while batch := list(itertools.islice(indices, 2)):
            yield batch


class DrawsAtOnce:
    """A batch sampler that shuffles when `iter` is called, and not when it is first asked."""

    def __iter__(self):
        return iter(torch.randperm(6).view(3, 2).tolist())


class DrawsEach(Steered):
    def __iter__(self):
        return (random.randrange(len(self)) * int(torch.rand(()) < 0.9) for _ in range(len(self)))


class OwnIter(DataLoader):
    def __iter__(self):
        return map(torch.neg, super().__iter__())


def seeded():
    return torch.Generator().manual_seed(0)


class WithCollate(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, 3, collate_fn=torch.tensor)


KINDS = {
    "in order": lambda table, sampler: DataLoader(table, 3),
    "sampler": lambda table, sampler: DataLoader(table, 3, sampler=sampler),
    "batch sampler": lambda table, sampler: DataLoader(table, batch_sampler=Pairs(sampler)),
    "no batches": lambda table, sampler: DataLoader(table, None),
    "subclass": lambda table, sampler: WithCollate(table),
    "stream": lambda table, sampler: DataLoader(Lines(table), 3),
    "shuffled": lambda table, sampler: DataLoader(table, 3, shuffle=True),
    "generator": lambda table, sampler: DataLoader(table, 3, shuffle=True, generator=seeded()),
    "drop_last": lambda table, sampler: DataLoader(table, 2, shuffle=True, generator=seeded(), drop_last=True),
    "replacement": lambda table, sampler: DataLoader(table, 9, sampler=td.RandomSampler(table, True, 70, seeded())),
    "weighted": lambda table, sampler: DataLoader(table, 3, sampler=td.WeightedRandomSampler([1] * len(table), 7)),
    "draws at once": lambda table, sampler: DataLoader(table, batch_sampler=DrawsAtOnce()),
    "draws each": lambda table, sampler: DataLoader(table, 3, sampler=DrawsEach(table)),
    "own __iter__": lambda table, sampler: OwnIter(table, 3, shuffle=True),
    "shuffled, no batches": lambda table, sampler: DataLoader(table, None, shuffle=True),
}


class User:
    """Each public method is one thing to do. It returns all that it saw."""

    def __init__(self, kind, length, wrap):
        self.table = Table(length)
        self.sampler = Steered(self.table)
        self.batches = wrap(KINDS[kind](self.table, self.sampler))
        self.other = wrap(DataLoader(range(7), 2, shuffle=True, generator=self.batches.generator))
        self.iterators = {}
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    def train(self, _):
        return [(batch, self.optimizer.step(), torch.rand(()), random.random()) for batch in self.batches]

    def evaluate(self, _):
        with torch.no_grad():
            return list(self.batches)

    def peek(self, _):
        return next(iter(self.batches))

    def leave_early(self, n):
        seen = []
        for batch in self.batches:
            seen.append(batch)
            if len(seen) > n:
                break
        return seen

    def zip(self, n):
        return list(zip(*[(self.batches, self.other), (self.other, self.batches), (self.batches,) * 2][n % 3]))

    def nest(self, n):
        return [(outer, list(itertools.islice(self.batches, n))) for outer in self.batches]

    def cycle(self, n):
        return list(itertools.islice(itertools.cycle(self.batches), 3 * n))

    def next_of_kept_iterator(self, n):
        if n % 2 not in self.iterators:
            self.iterators[n % 2] = iter(self.batches)
        return next(self.iterators[n % 2], "the end")

    def skip_errors(self, _):
        iterator = iter(self.batches)
        return [attempt(next, iterator) for _ in range(12)]

    def steer(self, n):
        seen = []
        for batch in self.batches:
            seen.append(batch)
            self.sampler.offset += n
        return seen

    def length(self, _):
        return len(self.batches)

    def break_a_sample(self, n):
        self.table.broken ^= {n}

    # The changes below come between passes, so they drop the kept iterators.

    def change_collate_fn(self, n):
        self.iterators.clear()
        self.batches.collate_fn = lambda samples: torch.tensor(samples) + 100 * n

    def change_batch_size(self, n):
        self.iterators.clear()
        self.batches.batch_sampler.batch_size = n + 1

    def change_drop_last(self, n):
        self.iterators.clear()
        self.batches.batch_sampler.drop_last = n % 2 == 0

    def resize_dataset(self, n):
        self.iterators.clear()
        self.table.values = list(range(50, 50 + 2 * n))


ACTIONS = [name for name in vars(User) if not name.startswith("_")]
action_lists = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 4)), min_size=4, max_size=10)


def attempt(function, argument):
    try:
        return repr(function(argument))
    except Exception as error:
        return type(error)


@given(st.sampled_from(list(KINDS)), st.integers(1, 9), action_lists)
@settings(max_examples=8 * settings.default.max_examples)
@example("in order", 9, [("break_a_sample", 4), ("skip_errors", 0), ("train", 0)])
@example("in order", 9, [("train", 0), ("change_collate_fn", 1), ("change_batch_size", 3), ("train", 0)])
@example("in order", 0, [("train", 0), ("length", 0)])
@example("sampler", 9, [("steer", 1)])
def test_whatever_works_with_a_data_loader(kind, length, actions):
    def run(wrap):
        devshim.seed(0)
        user = User(kind, length, wrap)
        return [(action, attempt(getattr(user, action), n), torch.rand(()).item()) for action, n in actions]

    with warnings.catch_warnings():
        warnings.simplefilter("error", devshim.DevshimWarning)
        assert run(devshim.loader) == run(lambda data: data)
