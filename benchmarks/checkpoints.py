"""Writing and reading 1 GB."""

import os
import resource
import tempfile
import zipfile

import torch
from timing import interleaved, report

import devshim


def torch_save(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def torch_load(path):
    with zipfile.ZipFile(path) as archive:
        archive.testzip()
    return torch.load(path, weights_only=True)


def measure(_, folder):
    state = {f"layer {n}": torch.randn(2_500_000) for n in range(100)}
    theirs, ours = f"{folder}/torch.pt", f"{folder}/devshim.pt"
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    devshim.save(state, ours)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    saves = {"torch.save and fsync": lambda: torch_save(state, theirs), "devshim": lambda: devshim.save(state, ours)}
    report("`save` of 1 GB", interleaved(saves, 1, 7), 1.1)
    print(f"| peak memory that this `save` adds | | | {growth / 1024:.0f} MiB |")
    loads = {"torch.load and checksums": lambda: torch_load(theirs), "devshim": lambda: devshim.load(ours)}
    report("`load` of 1 GB", interleaved(loads, 1, 7), 1.0)


def files():
    with tempfile.TemporaryDirectory() as folder:
        devshim.spawn(measure, (folder,), backend="cpu")
