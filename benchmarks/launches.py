"""What it costs to start: the import, the ranks and their memory. Each figure comes from a new Python."""

import compileall
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
from timing import report

RANKS = 8
# accelerate imports boto3 wherever that is installed, which would more than double its time.
TIMED_IMPORT = """
import gc, sys, time, torch
sys.modules["boto3"] = None
gc.disable()
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def own_memory(rank):
    dist.barrier()
    memory = psutil.Process().memory_full_info().pss
    dist.barrier()
    return memory


def torch_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.save(own_memory(rank), f"{folder}/{rank}")
    dist.destroy_process_group()


def launch_with_torch():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(torch_rank, (folder,), RANKS)
        return sum(torch.load(f"{folder}/{rank}") for rank in range(RANKS))


def launch_with_devshim():
    import devshim

    def work(rank):
        # The fork server and the ranks' parent count too.
        parents = psutil.Process().parents()[:2] if rank == 0 else []
        dist.barrier()
        return sum(parent.memory_full_info().pss for parent in parents) + own_memory(rank)

    return sum(devshim.spawn(work, nprocs=RANKS, backend="cpu"))


def measured(*arguments):
    options = {"capture_output": True, "check": True, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    return json.loads(subprocess.run([sys.executable, *arguments], **options).stdout.splitlines()[-1])


def importing():
    """Both run from compiled files, as pip leaves them. The collector is off: its pauses are for torch's objects."""
    for name in ("accelerate", "devshim"):
        compileall.compile_dir(importlib.util.find_spec(name).submodule_search_locations[0], quiet=2)
    statements = {
        "accelerate": "import accelerate",
        "devshim": "import devshim",
        "with its first call": "import devshim; devshim.rank()",
    }
    rounds = [
        {name: measured("-c", TIMED_IMPORT.format(statement)) for name, statement in statements.items()}
        for _ in range(5)
    ]
    report("`import`, after torch", {name: [each[name] for each in rounds] for name in statements}, 0.5)


def spawning():
    rounds = [(measured(__file__, "torch"), measured(__file__, "devshim")) for _ in range(3)]

    def column(launch, figure):
        theirs, ours = ([own[launch][figure] for own in side] for side in zip(*rounds))
        return {"torch.multiprocessing": theirs, "devshim": ours}

    report(f"`spawn` of {RANKS} ranks, the first", column(0, 0), 0.35)
    report(f"`spawn` of {RANKS} ranks, a later one", column(1, 0), 0.08)
    report(f"those {RANKS} ranks' memory", column(1, 1), 0.3, lambda size: f"{size / 2**20:.0f} MiB")


if __name__ == "__main__":
    figures = []
    for _ in range(2):
        start = time.perf_counter()
        memory = launch_with_torch() if sys.argv[1] == "torch" else launch_with_devshim()
        figures.append((time.perf_counter() - start, memory))
    print(json.dumps(figures))
