"""A run with everything that a resume can get wrong: dropout, shuffling, augmentation, a scheduler and a scaler."""

import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import devshim

EPOCHS, STEPS_AN_EPOCH = 3, 4


class Augmented(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.randn(3) + index / 9 + np.random.rand() + random.random(), index % 2


def train(rank, path, workers=0, save_at=None, kill_at=None, every=None):
    """Returns the weights, how often the code after the inner loop has run, and the step at which this run began."""
    rng = devshim.seed(0)
    model = devshim.replicate(nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scaler = torch.amp.GradScaler(devshim.device().type, init_scale=4.0, growth_interval=3)
    batches = devshim.loader(DataLoader(Augmented(), 6, shuffle=True, num_workers=workers))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    state |= {"batches": batches, "rng": rng, "step": 0, "epoch ends": 0}
    began = devshim.load(path, into=state, missing_ok=True)["step"]
    for _ in range(batches.epoch, EPOCHS):
        for x, y in batches:
            optimizer.zero_grad()
            noise = devshim.to_device(torch.rand(()) + random.random() + np.random.rand())
            scaler.scale(nn.functional.cross_entropy(model(x + noise), y)).backward()
            devshim.reduce_gradients(model, weight=len(y))
            scaler.step(optimizer)
            scaler.update()
            devshim.mark_step()
            state["step"] += 1
            if state["step"] == save_at or every is not None:
                devshim.save(state, path, every=every)
            if state["step"] == kill_at and rank == devshim.world_size() - 1:
                os.kill(os.getpid(), signal.SIGKILL)
        scheduler.step()
        state["epoch ends"] += 1
    return model.state_dict(), (state["epoch ends"], scaler.get_scale()), began
