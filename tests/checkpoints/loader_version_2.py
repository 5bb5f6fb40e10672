"""Wrote `loader_version_2.pt`: loader states of version 2 from two ranks, and the samples that came after each.

The file stands for users' checkpoints, so it is never written again. A new version gets a new file.
"""

from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

import devshim

PATH = Path(__file__).with_suffix(".pt")


def make_loaders():
    data = range(12)
    return {
        "shuffled": devshim.loader(DataLoader(data, 4, shuffle=True)),
        "steps": devshim.loader(DataLoader(data, 4, shuffle=True), steps=2),
        "set_epoch": devshim.loader(DataLoader(data, 2, sampler=DistributedSampler(data, 2, devshim.rank()))),
        "own data": devshim.loader(DataLoader(data, 4, shuffle=True), shard=False),
    }


def record(rank):
    devshim.seed(11 + rank)
    recorded = {}
    for name, batches in make_loaders().items():
        states = {}
        steps = []
        for epoch in range(3):
            for x in batches:
                steps.append((epoch, batches.step, devshim.gather(x).tolist()))
                states[len(steps)] = batches._state_dict_of_all_ranks()
        recorded[name] = {"steps": steps, "states": {taken: states[taken] for taken in (3, 4)}}
    return recorded


if __name__ == "__main__":
    torch.save(devshim.spawn(record, nprocs=2, backend="cpu")[0], PATH)
