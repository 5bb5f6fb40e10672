"""`python -m devshim --test`: a short real run, against answers worked out on the CPU."""

import copy
import itertools
import math
import tempfile
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim


def _collectives(rank: int) -> None:
    size, own = devshim.world_size(), devshim.to_device(torch.tensor([rank + 1.0, math.nan if rank else 0.0]))
    total, last = size * (size + 1) / 2, math.nan if size > 1 else 0.0
    uneven = devshim.to_device(torch.full((rank,), rank + 1))
    results = [devshim.reduce(own, op) for op in ("sum", "mean", "min", "max")]
    results += [devshim.broadcast(own, size - 1), devshim.gather(uneven)]
    expected = [torch.tensor([first, last]) for first in (total, total / size, 1, size, size)]
    expected.append(torch.arange(1, size + 1).repeat_interleave(torch.arange(size)))
    torch.testing.assert_close(devshim.to_device(results, "cpu"), expected, equal_nan=True)


def _descend(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any], reduce: bool) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        if reduce:
            devshim.reduce_gradients(model, weight=len(y))
        optimizer.step()


def _training(rank: int, path: str, stop: int | None) -> None:
    size, generator = devshim.world_size(), torch.Generator().manual_seed(0)
    data = TensorDataset(*torch.rand(2, 13 * size + size // 2, 4, generator=generator))
    plain = nn.Linear(4, 4)
    for parameter in plain.parameters():
        nn.init.uniform_(parameter, generator=generator)
    model, batches = devshim.replicate(copy.deepcopy(plain)), devshim.loader(DataLoader(data, 4 * size))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.3, momentum=0.5) for each in (model, plain)]
    state = {"model": model, "optimizer": optimizers[0], "batches": batches, "rng": devshim.seed(0)}
    devshim.load(path, into=state, missing_ok=stop is not None)
    _descend(model, optimizers[0], itertools.islice(batches, stop), reduce=True)
    devshim.save(state, path)
    _descend(plain, optimizers[1], itertools.islice(DataLoader(data, 4 * size), stop), reduce=False)
    # A TPU multiplies matrices in bfloat16. A lost sample or step moves the weights by more than this.
    torch.testing.assert_close(devshim.to_device(model.state_dict(), "cpu"), plain.state_dict(), rtol=0, atol=5e-3)


def passes(backend: str, nprocs: int | None) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        checks: list[tuple[str, Any, tuple[Any, ...]]] = [
            ("launch and collectives", _collectives, ()),
            ("training against the CPU, and save", _training, (f"{folder}/run.pt", 2)),
            ("resume in mid-epoch", _training, (f"{folder}/run.pt", None)),
        ]
        for name, work, args in checks:
            try:
                devshim.spawn(work, args, nprocs=nprocs, backend=backend, timeout=300)
            except Exception:
                traceback.print_exc()
                print(f"FAILED: {name}")
                return False
            print(f"ok: {name}", flush=True)
    return True
