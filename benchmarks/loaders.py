"""What `loader` adds to the DataLoader: for a pass, for a sample that draws, and at 30 million samples."""

import random
import statistics
import subprocess
import sys

import numpy as np
import torch
from timing import duration, interleaved, report
from torch.utils.data import DataLoader, TensorDataset

import devshim

NUM_SAMPLES = 8192
FIRST_BATCH = """
import resource, time, torch, devshim
data = torch.utils.data.DataLoader(range(30_000_000), 64, shuffle=True)
start = time.perf_counter()
next(iter({}))
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


class DrawsNothing(TensorDataset):
    """As cheap as a dataset gets, but only watching it shows that it draws nothing."""


class Draws(TensorDataset):
    def __getitem__(self, index):
        return *super().__getitem__(index), torch.rand(()), np.random.rand(), random.random()


def time_passes(kind):
    data = DataLoader(kind(torch.randn(NUM_SAMPLES, 64), torch.arange(NUM_SAMPLES)), 32, shuffle=True)
    passes = {"DataLoader": data, "devshim": devshim.loader(data)}
    return interleaved({name: lambda each=each: sum(1 for _ in each) for name, each in passes.items()}, 1, 41)


def loading():
    report("a pass through `loader`, over a `TensorDataset`", time_passes(TensorDataset), 1.1)
    report("the same over a class that draws nothing", time_passes(DrawsNothing), 1.15)
    plain, ported = time_passes(Draws).values()
    extra = statistics.median(ours - theirs for theirs, ours in zip(plain, ported)) / NUM_SAMPLES
    print(f"| seeding a sample that draws | | 30 µs | {duration(extra)} |")


def first_batch():
    seconds, memory = {"DataLoader": [], "devshim": []}, {"DataLoader": [], "devshim": []}
    for _ in range(5):
        for name, expression in (("DataLoader", "data"), ("devshim", "devshim.loader(data)")):
            figures = subprocess.check_output([sys.executable, "-c", FIRST_BATCH.format(expression)]).split()
            seconds[name].append(float(figures[0]))
            memory[name].append(float(figures[1]))
    report("the first batch of 30 million shuffled samples", seconds, 1.0)
    report("the peak memory for that", memory, 1.0, unit=lambda mebibytes: f"{mebibytes:,.0f} MiB")
