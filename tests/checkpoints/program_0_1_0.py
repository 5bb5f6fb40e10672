"""A program written for devshim 0.1.0. It must keep working, so don't update it.

Run as a script with that release, it wrote `mid_epoch_0_1_0.pt` and `results_0_1_0.pt`. It trains in
float64, because batch normalisation over so few samples magnifies the rounding that differs between processors.
"""

import itertools
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import devshim

FOLDER = Path(__file__).parent


class Noisy(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, torch.randn(3, dtype=torch.float64) + index / 9 + random.random(), index % 2


def train(rank, resume_from=None, save_to=None):
    rng = devshim.seed(0)
    first, last = nn.Linear(3, 8, dtype=torch.float64), nn.Linear(8, 2, dtype=torch.float64)
    model = devshim.replicate(nn.Sequential(first, nn.BatchNorm1d(8, dtype=torch.float64), nn.Dropout(0.3), last))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    batches = devshim.loader(DataLoader(Noisy(), 6, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng, "step": 0}
    if resume_from:
        devshim.load(resume_from, into=state)
    samples = []
    losses = []
    for _ in range(batches.epoch, 3):
        for ids, x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            devshim.reduce_gradients(model, weight=len(y))
            optimizer.step()
            devshim.mark_step()
            samples.append(devshim.gather(ids).tolist())
            losses.append(devshim.reduce(loss.item(), weight=len(y)))
            state["step"] += 1
            if save_to and state["step"] == 6:
                devshim.save(state, save_to)
    return {"samples": samples, "losses": losses, "weights": model.state_dict()}


def make_loaders():
    """Loaders whose states use the keys that `train` leaves out."""
    devshim.seed(1)
    sampler = DistributedSampler(range(12))
    return {
        "leftover": devshim.loader(DataLoader(range(9), 4, shuffle=True)),
        "set_epoch": devshim.loader(DataLoader(range(12), 2, sampler=sampler)),
    }


def stop_loaders(rank):
    with devshim.solo():  # One rank leaves a single sample, which two ranks can't split.
        alone = devshim.loader(DataLoader(range(9), 4, shuffle=True, generator=torch.Generator().manual_seed(1)))
        list(itertools.islice(alone, 2))
    loaders = make_loaders()
    loaders["leftover"].load_state_dict(alone.state_dict())
    list(loaders["leftover"])
    list(loaders["set_epoch"])
    next(iter(loaders["set_epoch"]))
    return {name: batches.state_dict() for name, batches in loaders.items()}


def resume_loaders(rank, states):
    passes = {}
    for name, batches in make_loaders().items():
        batches.load_state_dict(states[name])
        passes[name] = [[devshim.gather(batch).tolist() for batch in batches] for _ in range(2)]
    return passes


if __name__ == "__main__":
    assert devshim.__version__ == "0.1.0"
    results = devshim.spawn(train, (None, FOLDER / "mid_epoch_0_1_0.pt"), nprocs=2, backend="cpu")[0]
    results["loader states"] = devshim.spawn(stop_loaders, nprocs=2, backend="cpu")[0]
    results["passes"] = devshim.spawn(resume_loaders, (results["loader states"],), nprocs=2, backend="cpu")[0]
    torch.save(results, FOLDER / "results_0_1_0.pt")
