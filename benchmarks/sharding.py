"""What `shard` saves in memory, and what it adds to a step."""

import ctypes
import gc

import psutil
import torch
from timing import interleaved, report
from torch import nn

import devshim

M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def network(width, depth):
    return nn.Sequential(nn.Linear(16, width), *(Block(width) for _ in range(depth)), nn.LayerNorm(width))


def stepper(model, batch, backward=torch.Tensor.backward, finish=lambda: None):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        backward(model(batch()).square().mean())
        optimizer.step()
        finish()

    return step


def finish_step():
    devshim.mark_step(wait=True)


def private_bytes():
    gc.collect()
    return psutil.Process().memory_full_info().uss


def state_bytes(rank, is_sharded):
    """How much this rank's process grows by the weights, gradients and Adam's state of 101M parameters. Linux only."""
    # By default glibc keeps freed blocks of up to 32 MiB, and they would count as well.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)

    def build_and_step(width):
        with torch.device("meta" if is_sharded else "cpu"):
            model = network(width, 12)
        model = devshim.shard(model) if is_sharded else devshim.replicate(model)
        step = stepper(model, lambda: devshim.to_device(torch.ones(4, 16)), devshim.backward, finish_step)
        step()
        return step

    build_and_step(8)  # This imports and connects all that a step needs.
    before = private_bytes()
    step = build_and_step(1024)
    grown = private_bytes() - before
    del step
    return grown


def report_memory(backend, devices_in_a_process):
    # Every replica is as large as a model on one rank, and four of them would need 6.5 GB.
    [replicated] = devshim.spawn(state_bytes, (False,), nprocs=1, backend=backend)
    by_process = devshim.spawn(state_bytes, (True,), nprocs=4, backend=backend, sharded=True)
    ratio = max(by_process) / devices_in_a_process / replicated
    work = f"weights, gradients and Adam's state of 101M parameters, on each of 4 devices, {backend}"
    print(f"| {work} | one replica, {replicated / 2**20:.0f} MiB | 0.35x | devshim {ratio:.2f}x |")


def sharded_memory():
    report_memory("cpu", devices_in_a_process=1)


def sharded_memory_xla():
    report_memory("xla", devices_in_a_process=4)


def fsdp_steps(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (devshim.world_size(),))
    by_hand = network(384, 6)
    for module in (*by_hand[1:-1], by_hand):
        fully_shard(module, mesh=mesh)
    x = torch.randn(256, 16)
    contenders = {
        "FSDP2 by hand": stepper(by_hand, lambda: x),
        "devshim": stepper(devshim.shard(network(384, 6)), lambda: x, devshim.backward, devshim.mark_step),
    }
    return interleaved(contenders, calls=1, rounds=9, between=devshim.barrier)


def sharded_step():
    report("a sharded step, 2 ranks", devshim.spawn(fsdp_steps, nprocs=2, backend="cpu", sharded=True)[0], 1.05)


def spmd_steps(rank):
    import torch_xla
    import torch_xla.distributed.spmd as xs
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

    mesh = xs.get_1d_mesh("fsdp")
    by_hand = network(384, 6)
    for index in range(1, 7):
        by_hand[index] = SpmdFullyShardedDataParallel(by_hand[index], mesh=mesh)
    by_hand = SpmdFullyShardedDataParallel(by_hand, mesh=mesh)
    x = torch.randn(512, 16)

    def spread_by_hand():
        batch = x.to(torch_xla.device())
        xs.mark_sharding(batch, mesh, ("fsdp", None))
        return batch

    def finish_by_hand():
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()

    model = devshim.shard(network(384, 6))
    contenders = {
        "SPMD by hand": stepper(by_hand, spread_by_hand, finish=finish_by_hand),
        "devshim": stepper(model, lambda: devshim.to_device(x), devshim.backward, finish_step),
    }
    return interleaved(contenders, calls=2, rounds=11)


def sharded_step_xla():
    report("a sharded step, XLA, 4 devices", devshim.spawn(spmd_steps, nprocs=4, backend="xla", sharded=True)[0], 1.05)
