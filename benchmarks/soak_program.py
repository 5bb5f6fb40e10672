"""The training run that `soak.py` interrupts. It prints each phase as it begins, and each step as it ends."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim


def say(*words):
    devshim.print("soak:", *words, flush=True)


def train(rank, path, num_steps):
    rng = devshim.seed(0)
    model = devshim.replicate(nn.Sequential(nn.Linear(64, 4096), nn.Dropout(0.1), nn.Linear(4096, 64)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    dataset = TensorDataset(torch.randn(100, 64, generator=torch.Generator().manual_seed(0)))
    batches = devshim.loader(DataLoader(dataset, 16, shuffle=True, num_workers=1))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng, "step": 0}
    say("load")
    devshim.load(path, into=state, missing_ok=True)
    while state["step"] < num_steps:
        for (x,) in batches:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), x)
            say("collective")
            devshim.backward(loss)
            optimizer.step()
            state["step"] += 1
            say("step", state["step"])
            say("save")
            is_due = state["step"] % 3 == 0 or state["step"] == num_steps
            devshim.save(state, path, every=None if is_due else 1000, on_signal=True, wait=state["step"] % 2 == 0)
            say("watching")
            if state["step"] == num_steps:
                return
            time.sleep(0.01)


if __name__ == "__main__":
    say("start")
    devshim.spawn(train, (sys.argv[1], int(sys.argv[2])), nprocs=2, backend="cpu")
