"""How costs grow with the work, and with the world."""

import statistics
import tempfile
import time
import tracemalloc

import torch
from timing import duration, interleaved, ratio
from torch.utils.data import DataLoader

import devshim


def jobs(scale, folder):
    nest = {f"leaf {n}": torch.ones(4) for n in range(200 * scale)}
    parameters = torch.nn.ParameterList(torch.ones(10_000) for _ in range(100 * scale))
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    batches, path = devshim.loader(DataLoader(range(10_000 * scale), 64, shuffle=True)), f"{folder}/{scale}.pt"
    return {
        "`to_device`, 200 leaves": lambda: devshim.to_device(nest),
        "`reduce`, 200 leaves": lambda: devshim.reduce(nest),
        "`gather`, 200 leaves": lambda: devshim.gather(nest),
        "`reduce_gradients`, 100 parameters": lambda: devshim.reduce_gradients(parameters),
        "`loader`, 10,000 samples": lambda: sum(1 for _ in batches),
        "`save` and `load`, 4 MB": lambda: devshim.save(parameters, path) and devshim.load(path, parameters),
    }


def python_memory(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure_sizes(_, folder):
    usual, tenfold = jobs(1, folder), jobs(10, folder)
    for name in usual:
        times = interleaved({1: usual[name], 10: tenfold[name]}, 1, 9, devshim.barrier)
        memory = python_memory(tenfold[name]) / python_memory(usual[name])
        figures = f"time {ratio(times[10], times[1])}; Python's memory {memory:.1f}x"
        devshim.print(f"| tenfold {name}, 2 ranks | {duration(statistics.median(times[1]))} | 10x | {figures} |")

    batches = devshim.loader(DataLoader(range(10_000_000), 1000, shuffle=True))
    for _ in batches:
        state = batches.state_dict()
        if batches.step == 9_899:
            break
    batches.load_state_dict(state)
    start = time.perf_counter()
    rest = iter(batches)
    next(rest)
    seconds = time.perf_counter() - start
    assert sum(1 for _ in rest) == 99
    devshim.print(f"| resuming at 99% of 10 million samples | | | {duration(seconds)} |")


def time_collectives(_):
    one = torch.ones(1)
    contenders = {"gloo": lambda: torch.distributed.all_reduce(one.zero_()), "barrier": devshim.barrier}
    return interleaved(contenders | {"reduce": lambda: devshim.reduce(one)}, 30, 7, devshim.barrier)


def sizes():
    with tempfile.TemporaryDirectory() as folder:
        devshim.spawn(measure_sizes, (folder,), nprocs=2, backend="cpu")


def worlds():
    for ranks in (2, 4, 8, 16):
        times = devshim.spawn(time_collectives, nprocs=ranks, backend="cpu")[0]
        gloo, barrier, reduce = (duration(statistics.median(seconds)) for seconds in times.values())
        print(f"| one number on {ranks} ranks | gloo, {gloo} | | `barrier` {barrier}; `reduce` {reduce} |")
