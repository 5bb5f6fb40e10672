"""Datasets, samplers and helpers for the loader's tests."""

import itertools
import random

import numpy as np
import torch
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim


class Stream(td.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        worker = td.get_worker_info()
        return iter(range(worker.id, self.length, worker.num_workers) if worker else range(self.length))


class Ragged:
    """Shuffled batches of 1 to `most` samples."""

    def __init__(self, length, most):
        self.length, self.most = length, most

    def __len__(self):
        return self.length

    def __iter__(self):
        order = random.sample(range(self.length), self.length)
        while order:
            yield [order.pop() for _ in range(min(random.randint(1, self.most), len(order)))]


class OwnShare(list):
    num_replicas = 3


class Draws(td.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()], dtype=torch.float64)


def build(kind, length, batch_size, drop_last=False, per_rank=False, workers=0):
    options = {"batch_size": batch_size, "drop_last": drop_last, "num_workers": workers}
    generator = torch.Generator().manual_seed(1)
    data = {
        "sequential": lambda: DataLoader(range(length), **options),
        "shuffled": lambda: DataLoader(range(length), shuffle=True, generator=generator, **options),
        "subset": lambda: DataLoader(
            range(length), sampler=td.SubsetRandomSampler(range(length), generator), **options
        ),
        "ragged": lambda: DataLoader(range(length), batch_sampler=Ragged(length, batch_size), generator=generator),
        "stream": lambda: DataLoader(Stream(length), **options),
        "batches": lambda: list(DataLoader(range(length), **options)),
    }[kind]()
    return devshim.loader(data, per_rank=per_rank, shard=True if kind in ("stream", "batches") else None)


def read(batches):
    return [batch.tolist() for batch in batches]


def trained(batches):
    """Yields the batches, and takes an optimizer's step on each, so that the pass counts."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for batch in batches:
        optimizer.step()
        yield batch


def train(batches, steps=None):
    return read(itertools.islice(trained(batches), steps))


def joined(by_rank):
    """Each step's samples, from every rank's shares."""
    return [[sample for share in step for sample in share] for step in zip(*by_rank, strict=True)]


def flat(steps):
    return [sample for step in steps for sample in step]


def samples(batches):
    return [sample for batch in batches for sample in batch.tolist()]
