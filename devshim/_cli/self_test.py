"""`python -m devshim --test`: a short real run, against answers worked out on the CPU."""

import copy
import itertools
import math
import tempfile
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim

# A TPU multiplies matrices in bfloat16. A lost sample or step moves the weights by more than this.
_WEIGHT_TOLERANCE = 5e-3


def run(backend: str, nprocs: int | None) -> bool:
    """Print each stage's outcome, and return whether all passed."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = f"{folder}/run.pt"
        stages: list[tuple[str, Callable[..., None], tuple[Any, ...]]] = [
            ("launch and collectives", check_collectives, ()),
            ("training against the CPU, and save", check_training, (checkpoint, 2)),
            ("resume in mid-epoch", check_training, (checkpoint, None)),
        ]
        for name, fn, args in stages:
            try:
                devshim.spawn(fn, args, nprocs=nprocs, backend=backend, timeout=300)
            except Exception:
                traceback.print_exc()
                print(f"FAILED: {name}")
                return False
            print(f"ok: {name}", flush=True)
    return True


def check_collectives(rank: int) -> None:
    world_size = devshim.world_size()
    # The second element is NaN on every rank but 0, and each collective must keep that.
    value = devshim.to_device(torch.tensor([rank + 1.0, math.nan if rank else 0.0]))
    results = {op: devshim.reduce(value, op) for op in ("sum", "mean", "min", "max")}
    results["broadcast"] = devshim.broadcast(value, src=world_size - 1)
    total = world_size * (world_size + 1) / 2
    first_elements = {"sum": total, "mean": total / world_size, "min": 1, "max": world_size, "broadcast": world_size}
    second_element = math.nan if world_size > 1 else 0.0
    expected = {name: torch.tensor([first, second_element]) for name, first in first_elements.items()}

    # Rank r gives r copies of r + 1, so the lengths differ and one is 0.
    results["gather"] = devshim.gather(devshim.to_device(torch.full((rank,), rank + 1)))
    expected["gather"] = torch.arange(1, world_size + 1).repeat_interleave(torch.arange(world_size))
    torch.testing.assert_close(devshim.to_device(results, "cpu"), expected, equal_nan=True)


def check_training(rank: int, checkpoint: str, stop_after: int | None) -> None:
    """Train for `stop_after` steps, or resume and finish the epoch. Compare with a plain loop on the CPU."""
    world_size = devshim.world_size()
    generator = torch.Generator().manual_seed(0)
    # The last batch is short, and doesn't divide evenly over the ranks.
    dataset = TensorDataset(*torch.rand(2, 13 * world_size + world_size // 2, 4, generator=generator))
    batch_size = 4 * world_size
    plain_model = nn.Linear(4, 4)
    for parameter in plain_model.parameters():
        nn.init.uniform_(parameter, generator=generator)

    model = devshim.replicate(copy.deepcopy(plain_model))
    optimizer = _make_optimizer(model)
    batches = devshim.loader(DataLoader(dataset, batch_size))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": devshim.seed(0)}
    devshim.load(checkpoint, into=state, missing_ok=stop_after is not None)
    _train(model, optimizer, itertools.islice(batches, stop_after), devshim.backward)
    devshim.save(state, checkpoint)

    plain_batches = itertools.islice(DataLoader(dataset, batch_size), stop_after)
    _train(plain_model, _make_optimizer(plain_model), plain_batches, torch.Tensor.backward)
    weights = devshim.to_device(model.state_dict(), "cpu")
    torch.testing.assert_close(weights, plain_model.state_dict(), rtol=0, atol=_WEIGHT_TOLERANCE)


def _make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)


def _train(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any], backward: Callable[..., None]
) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
