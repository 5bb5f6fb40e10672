"""`backward` beside DDP where gradients are large: on a slow link, and in memory."""

import os
import resource
import shlex
import subprocess
import sys

import torch
from steps import stepper
from timing import interleaved, report
from torch import nn

import devshim

WIDTH = 1024
SLOW_LOOPBACK = "ip link set lo up && tc qdisc add dev lo root tbf rate 1500mbit burst 1mb latency 100ms"


def make_step(name, num_layers, batch_size):
    """Each layer has 4.2 MB of weights."""
    layers = [module for _ in range(num_layers) for module in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 10))
    batch = (torch.randn(batch_size, WIDTH), torch.randint(10, (batch_size,)))
    if name == "DDP":
        return stepper(nn.parallel.DistributedDataParallel(model), batch, devshim.to_device)
    return stepper(devshim.replicate(model), batch, devshim.to_device, devshim.backward)


def time_steps(_):
    return interleaved({name: make_step(name, 12, 256) for name in ("DDP", "devshim")}, 2, 9, devshim.barrier)


def slow_link():
    """Runs this file in a network namespace of its own, whose loopback is throttled."""
    command = f"{SLOW_LOOPBACK} && {shlex.join([sys.executable, __file__])}"
    subprocess.run(["unshare", "--map-root-user", "--net", "sh", "-c", command], check=True)


def measure_memory(_, name):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step = make_step(name, 48, 32)
    for _ in range(4):
        step()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def peak_memory():
    peaks = {
        name: [max(devshim.spawn(measure_memory, (name,), nprocs=2, backend="cpu")) for _ in range(3)]
        for name in ("DDP", "devshim")
    }
    report("a rank's peak memory, for a 200 MB model", peaks, 1.0, unit=lambda size: f"{size / 2**20:.0f} MiB")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    report("a 50 MB model on a 1.5 Gbit/s link, 2 ranks", devshim.spawn(time_steps, nprocs=2, backend="cpu")[0], 0.9)
