"""Writing and reading 1 GB."""

import os
import resource
import tempfile
import zipfile
from pathlib import Path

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
    theirs, ours, fresh = (Path(folder, name) for name in ("torch.pt", "devshim.pt", "fresh.pt"))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    devshim.save(state, ours)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    saves = {"torch.save and fsync": lambda: torch_save(state, fresh), "devshim": lambda: devshim.save(state, fresh)}
    report("`save` of 1 GB, to a new file", interleaved(saves, 1, 11, lambda: fresh.unlink(missing_ok=True)), 1.1)
    saves = {"torch.save and fsync": lambda: torch_save(state, theirs), "devshim": lambda: devshim.save(state, ours)}
    report("`save` of 1 GB, over the last one", interleaved(saves, 1, 11), 1.1)
    print(f"| peak memory that this `save` adds | | | {growth / 1024:.0f} MiB |")
    loads = {"torch.load and checksums": lambda: torch_load(theirs), "devshim": lambda: devshim.load(ours)}
    report("`load` of 1 GB", interleaved(loads, 1, 7), 1.0)


def files():
    with tempfile.TemporaryDirectory() as folder:
        devshim.spawn(measure, (folder,), backend="cpu")
