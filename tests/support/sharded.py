"""A small language model with tied weights, and what the tests of `shard` ask about it."""

import torch
import torch.nn.functional as F
from torch import nn

from devshim._backends.sharding import gather_whole, is_spread

VOCABULARY, WIDTH = 11, 7  # No number of devices divides these.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def sentences(count):
    return torch.randint(VOCABULARY, (count, 5), generator=torch.Generator().manual_seed(1))


def next_token_loss(model, ids, reduction="mean"):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten(), reduction=reduction)


def whole(tensor):
    if tensor is None:
        return None
    return (gather_whole(tensor) if is_spread(tensor) else tensor.detach()).to("cpu", copy=True)


def weights(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def gradients(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
