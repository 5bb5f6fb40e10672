"""devshim beside plain torch and DDP on this machine's accelerator. `python tests/hardware` runs it."""

import argparse

import torch
import torch.nn.functional as F
from timing import interleaved, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim
from devshim._backends import select_backend

BATCH_SIZE = 64


def network(width):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def epoch_of(model, make_batches, backward):
    """Return a function that trains for one pass, and waits until the device has finished."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def epoch():
        for x, y in make_batches():
            optimizer.zero_grad()
            backward(F.cross_entropy(model(x), y))
            optimizer.step()
            devshim.mark_step()
        devshim.mark_step(wait=True)

    return epoch


def time_epochs(_, width, steps, rounds, loads_data):
    device = devshim.device()
    world_size = devshim.world_size()
    dataset = TensorDataset(torch.randn(BATCH_SIZE * steps, width), torch.randint(10, (BATCH_SIZE * steps,)))
    data = DataLoader(dataset, BATCH_SIZE, pin_memory=device.type == "cuda")
    if loads_data:
        batches = devshim.loader(data, shard=False)

        def plain_batches():
            return ((x.to(device, non_blocking=True), y.to(device, non_blocking=True)) for x, y in data)
    else:
        batches = devshim.to_device(list(data))
        plain_batches = batches.__iter__

    name, plain_model = "plain", network(width).to(device)
    if world_size > 1:
        name, plain_model = "DDP", nn.parallel.DistributedDataParallel(plain_model)
    model = devshim.replicate(network(width))
    contenders = {
        name: epoch_of(plain_model, plain_batches, torch.Tensor.backward),
        "devshim": epoch_of(model, batches.__iter__, devshim.backward),
    }
    times = interleaved(contenders, 1, rounds, devshim.barrier)
    return {name: [seconds / steps for seconds in each_round] for name, each_round in times.items()}


def time_all(rank, tiny):
    steps, rounds, large = (2, 2, 128) if tiny else (50, 11, 4096)
    return {
        "a small step": time_epochs(rank, 64, steps, rounds, loads_data=False),
        "a large step": time_epochs(rank, large, steps, rounds, loads_data=False),
        "a large step that loads its batch": time_epochs(rank, large, steps, rounds, loads_data=True),
    }


def accelerator(tiny=False):
    # Only the eager backends have DDP to compare with.
    backend = select_backend().backend
    num_devices = 1 if backend.is_lazy else backend.plan_launch(None).num_processes
    for nprocs in sorted({1, num_devices}):
        for work, times in devshim.spawn(time_all, (tiny,), nprocs=nprocs)[0].items():
            report(f"{work}, {nprocs} x {backend.name}", times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    tiny = parser.parse_args().tiny
    print("| work | baseline | at most | median ratio (quartiles) |\n|---|---|---|---|")
    accelerator(tiny)
