"""What devshim adds to a training step, to a metric and to a batch."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from timing import interleaved, report
from torch import nn

import devshim


def network(width):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def stepper(model, batch, move, backward=torch.Tensor.backward, finish=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        x, y = move(batch)
        optimizer.zero_grad()
        backward(F.cross_entropy(model(x), y))
        optimizer.step()
        if finish:
            finish()

    return step


def devshim_stepper(width, batch):
    return stepper(devshim.replicate(network(width)), batch, devshim.to_device, devshim.backward, devshim.mark_step)


def peers(width, batch, size):
    import os

    import accelerate
    import lightning_fabric
    from lightning_fabric.plugins.environments import TorchElasticEnvironment

    if size > 1:  # both find the group through torchrun's variables
        rank = str(devshim.rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        os.environ.update(MASTER_PORT="1", GROUP_RANK="0")
    accelerator = accelerate.Accelerator(cpu=True)
    options = {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]} if size > 1 else {"devices": 1}
    fabric = lightning_fabric.Fabric(accelerator="cpu", **options)
    fabric.launch()
    steps = {}
    for name, set_up, move, backward in [
        ("Accelerate", accelerator.prepare, lambda b: accelerate.utils.send_to_device(b, "cpu"), accelerator.backward),
        ("Fabric", fabric.setup, fabric.to_device, fabric.backward),
    ]:
        model = network(width)
        model, optimizer = set_up(model, torch.optim.SGD(model.parameters(), lr=1e-4))
        steps[name] = stepper(model, batch, move, backward, optimizer=optimizer)
    return steps


def time_steps(_, width, calls, rounds=21):
    batch, size, device = (torch.randn(32, width), torch.randint(10, (32,))), devshim.world_size(), devshim.device()
    name, model = (
        ("DDP", nn.parallel.DistributedDataParallel(network(width))) if size > 1 else ("plain", network(width))
    )
    contenders = {name: stepper(model, batch, lambda pair: (pair[0].to(device), pair[1].to(device)))}
    contenders |= {"devshim": devshim_stepper(width, batch), **peers(width, batch, size)}
    return interleaved(contenders, calls, rounds, devshim.barrier)


def time_metrics(_):
    metrics = {f"metric {n}": torch.rand(()) for n in range(10)}
    contenders = {
        "one all-reduce each": lambda: [dist.all_reduce(value.clone()) for value in metrics.values()],
        "devshim": lambda: devshim.reduce(metrics),
    }
    return interleaved(contenders, 50, 21, devshim.barrier)


def time_xla(_):
    import torch_xla
    from torch_xla.debug import metrics

    batch, device = (torch.randn(32, 64), torch.randint(10, (32,))), torch_xla.device()
    plain = stepper(network(64).to(device), batch, lambda b: (b[0].to(device), b[1].to(device)), finish=torch_xla.sync)
    contenders, counts = {"torch_xla by hand": plain, "devshim": devshim_stepper(64, batch)}, {}
    for name, step in contenders.items():
        metrics.clear_counters()
        for _ in range(50):
            step()
        counts[name] = [metrics.counter_value(f"{kind}Compile") or 0 for kind in ("Uncached", "Cached")]
    return interleaved(contenders, 50, 101, lambda: devshim.mark_step(wait=True)), counts


def one_rank():
    report("a small step, 1 rank", devshim.spawn(time_steps, (64, 50, 201), backend="cpu")[0], 1.03)


def two_ranks():
    report("a small step, 2 ranks", devshim.spawn(time_steps, (64, 50), nprocs=2, backend="cpu")[0], 1.0)
    report("a large step, 2 ranks", devshim.spawn(time_steps, (1024, 8, 41), nprocs=2, backend="cpu")[0], 1.0)


def metrics():
    report("`reduce` of 10 scalars, 2 ranks", devshim.spawn(time_metrics, nprocs=2, backend="cpu")[0], 0.25)


def moving():
    from accelerate.utils import send_to_device

    device = devshim.device()
    batch = {"ids": torch.ones(8, 16), "mask": torch.ones(8, 16), "extra": [torch.ones(8), (torch.ones(8), "text")]}
    contenders = {"send_to_device": lambda: send_to_device(batch, device), "devshim": lambda: devshim.to_device(batch)}
    report("`to_device` of a nested batch", interleaved(contenders, 2000, 21), 1.0)


def xla():
    times, counts = devshim.spawn(time_xla, backend="xla")[0]
    report("a steady XLA step, 1 rank", times, 1.03)
    print(f"| graphs compiled and graphs reused in 50 steps | | | {counts} |")
