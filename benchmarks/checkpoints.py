"""Writing and reading 1 GB, the pause for a background save, and the memory that sharded checkpoints need."""

import os
import re
import resource
import tempfile
import time
import zipfile
from pathlib import Path

import torch
from timing import duration, interleaved, report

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


def measure_pause(rank, folder):
    torch.manual_seed(0)
    state = {f"layer {n}": torch.rand(2_500_000) for n in range(100)}
    theirs, ours, small = (Path(folder, name) for name in ("torch.pt", "devshim.pt", "small.pt"))

    def settle():
        devshim.save(None, small)  # This waits for the background write.
        if rank == 0:
            theirs.unlink(missing_ok=True)

    start = time.perf_counter()
    devshim.save(state, ours, wait=False)
    first_pause = time.perf_counter() - start
    pauses = {
        "torch.save": lambda: rank == 0 and torch.save(state, theirs),
        "devshim": lambda: devshim.save(state, ours, wait=False),
    }
    measured = interleaved(pauses, 1, 7, settle)
    settle()
    not_due = interleaved({"devshim": lambda: devshim.save(state, ours, every=1e9, on_signal=True)}, 500, 4)
    if rank == 0:
        ranks = f"{devshim.world_size()} rank{'s' * (devshim.world_size() > 1)}"
        report(f"pause for `save(wait=False)` of 1 GB, {ranks}", measured, 0.3)
        print(f"| the first such pause, which allocates the copy | | | {duration(first_pause)} |")
        print(f"| a `save(every=, on_signal=True)` that isn't due | | | {duration(min(not_due['devshim']))} |")


def background_saves():
    for nprocs in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            devshim.spawn(measure_pause, (folder,), nprocs=nprocs, backend="cpu")


def extra_bytes(work):
    """How far this process's resident memory rises during `work`. Linux only."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def measure_sharded(rank, path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (devshim.world_size(),))
    model = torch.nn.Sequential(*(fully_shard(torch.nn.Linear(3000, 3000), mesh=mesh) for _ in range(4)))
    fully_shard(model, mesh=mesh)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    model(torch.ones(1, 3000)).sum().backward()
    state["optimizer"].step()
    devshim.barrier()
    extra = {
        "save": extra_bytes(lambda: devshim.save(state, path)),
        "load": extra_bytes(lambda: devshim.load(path, into=state)),
    }
    sizes = [parameter.numel() * parameter.element_size() for parameter in model.parameters()]
    return extra, 3 * sum(sizes), max(sizes)


def sharded_files():
    with tempfile.TemporaryDirectory() as folder:
        results = devshim.spawn(measure_sharded, (Path(folder, "run.pt"),), nprocs=4, backend="cpu")
    (on_rank_zero, state_bytes, largest_bytes), *others = results
    for call in ("save", "load"):
        work = f"extra memory for a sharded `{call}` on 4 ranks"
        ratio = on_rank_zero[call] / state_bytes
        print(f"| {work}, rank 0 | the state, {state_bytes / 1e6:.0f} MB | 1x | {ratio:.2f}x |")
        ratio = max(extra[call] for extra, _, _ in others) / largest_bytes
        print(f"| {work}, other ranks | the largest tensor, {largest_bytes / 1e6:.0f} MB | 1x | {ratio:.2f}x |")
