"""timm's EfficientNet-B0 trains on two ranks as it does in a plain loop."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import devshim

from .model_support import assert_same_training, on_two_ranks, weights

pytestmark = pytest.mark.models


def problem():
    import timm

    torch.manual_seed(0)
    model = timm.create_model("efficientnet_b0", num_classes=10)
    data = TensorDataset(torch.randn(16, 3, 64, 64), torch.randint(10, (16,)))
    return model, torch.optim.SGD(model.parameters(), lr=1e-3), DataLoader(data, batch_size=8)


@functools.cache
def plain_loop():
    model, optimizer, batches = problem()
    before = weights(model)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return before, weights(model)


def train(rank):
    model, optimizer, batches = problem()
    devshim.replicate(model)
    for x, y in devshim.loader(batches):
        optimizer.zero_grad()
        devshim.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        devshim.mark_step()
    return x.device.type, devshim.to_device(model.state_dict(), "cpu")


@on_two_ranks
def test_efficientnet(ranks, world):
    (device, first), (_, second) = ranks.run(train)
    assert device == world.backend
    assert_same_training(*plain_loop(), first, share=1e-2)
    assert first["bn1.running_mean"].any()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
