"""A seeded script gives the same batches after its port, and on one rank the same weights, bit for bit."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim

from support.worlds import on


def dataset():
    features = torch.randn(150, 4, generator=torch.Generator().manual_seed(0))
    return td.TensorDataset(features, (features.sum(1) > 0).long())


def test_the_two_listings_of_the_readme(tmp_path, monkeypatch):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEVSHIM_BACKEND", "cpu")
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    weights = []
    for listing in re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[:2]:
        assert "DataLoader(dataset, 64)" in listing
        listing = listing.replace(".cuda()", "").replace("DataLoader(dataset, 64)", "DataLoader(dataset, 64, True)")
        names = {"torch": torch, "F": F, "DataLoader": DataLoader, "devshim": devshim}
        exec(listing, names | {"Net": network, "dataset": dataset()})
        weights.append(torch.load("net.pt"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not torch.equal(weights[0]["0.weight"], network()[0].weight)


class Shuffles(td.Sampler):
    """It draws from Python's and NumPy's generators, for each batch."""

    def __len__(self):
        return 24

    def __iter__(self):
        for start in np.random.permutation(range(0, 24, 6)).tolist():
            yield from random.sample(range(start, start + 6), 6)


class Batched:
    def __iter__(self):
        return iter(torch.randperm(24).view(4, 6).tolist())


LOADERS = {
    "shuffle": lambda _: {"batch_size": 7, "shuffle": True},
    "generator": lambda generator: {"batch_size": 7, "shuffle": True, "generator": generator},
    "sampler": lambda _: {"batch_size": 6, "sampler": Shuffles()},
    "batch sampler": lambda _: {"batch_sampler": Batched()},
}
WORKERS = {"": {}, "workers": {"num_workers": 1}, "persistent": {"num_workers": 1, "persistent_workers": True}}


def script(kind, workers, wrap, gather):
    """Everything that it draws is the same on every rank, and so must stay."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    generator = torch.Generator().manual_seed(1)
    batches = wrap(DataLoader(range(24), **LOADERS[kind](generator), **WORKERS[workers]))
    validation = wrap(DataLoader(range(9), 3, shuffle=True, generator=batches.generator))
    seen = [gather(next(iter(batches))).tolist()]
    for _ in range(2):
        for step, batch in enumerate(batches):
            seen.append(gather(batch).tolist())
            seen.append((torch.rand(()).item(), torch.rand((), generator=generator).item()))
            seen.append((random.random(), np.random.rand()))
            if step == 1:
                seen += [gather(batch).tolist() for batch in validation]
    return seen


@on("cpu1 cpu3 xla2 cuda1")
@pytest.mark.parametrize("workers", list(WORKERS))
@pytest.mark.parametrize("kind", list(LOADERS))
def test_the_same_batches_and_draws(ranks, kind, workers):
    original = ranks.run(lambda _: script(kind, workers, lambda data: data, lambda batch: batch))[0]
    assert ranks.run(lambda _: script(kind, workers, devshim.loader, devshim.gather)) == [original] * ranks.size


@on("cpu1 cpu3 threads2")
def test_an_iterable_that_wraps_a_data_loader(ranks):
    class Negated:
        def __iter__(self):
            return map(torch.neg, DataLoader(range(12), 6, shuffle=True))

    def work(rank):
        if rank == 0:
            torch.manual_seed(0)
        devshim.barrier()
        batches = devshim.loader(Negated(), shard=True)
        return [devshim.gather(batch).tolist() for _ in range(2) for batch in batches]

    torch.manual_seed(0)
    assert ranks.run(work) == [[batch.tolist() for _ in range(2) for batch in Negated()]] * ranks.size
