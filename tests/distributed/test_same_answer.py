"""Every world's weights against a plain one-device loop that has no devshim in it."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim

from support.worlds import World, everywhere, on

EPOCHS = 3
IGNORED = -100


@functools.cache
def problem(task):
    """101 samples, so the last batch of 24 is short."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 4))
        if task == "contrastive":
            return model, TensorDataset(torch.randn(101, 6), torch.randn(101, 6))
        if task == "tokens":
            labels = torch.randint(4, (101, 5)).masked_fill(torch.rand(101, 5) < 0.5, IGNORED)
            labels[:12] = IGNORED  # whole shares with no token at all
            return model, TensorDataset(torch.randn(101, 5, 6), labels)
        return model, TensorDataset(torch.randn(101, 6), torch.randint(4, (101,)))


def contrastive_loss(left, right):
    return -(left @ right.T).log_softmax(1).diagonal().mean()


def loss_of(task, model, x, y):
    if task == "contrastive":
        return contrastive_loss(model(x), model(y))
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def plain(task, batch_size):
    model, data = copy.deepcopy(problem(task))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        for x, y in DataLoader(data, batch_size):
            optimizer.zero_grad()
            loss_of(task, model, x, y).backward()
            optimizer.step()
    return model.state_dict()


def start(rank, model):
    if rank:  # replicate must undo this
        nn.init.zeros_(model[0].weight)
    return devshim.replicate(model), torch.optim.Adam(model.parameters(), lr=0.01)


def train(rank, task, model, data, batch_size, shuffle=False):
    model, optimizer = start(rank, model)
    generator = torch.Generator().manual_seed(5)
    batches = devshim.loader(DataLoader(data, batch_size, shuffle, generator=generator))
    for _ in range(EPOCHS):
        for x, y in batches:
            optimizer.zero_grad()
            if task == "contrastive":
                contrastive_loss(*devshim.gather((model(x), model(y)))).backward()
                devshim.reduce_gradients(model)
            else:
                loss_of(task, model, x, y).backward()
                devshim.reduce_gradients(model, weight=(y != IGNORED).sum() if task == "tokens" else len(y))
            optimizer.step()
    return model.state_dict()


def accumulate(rank, model, data):
    model, optimizer = start(rank, model)
    batches = devshim.loader(DataLoader(data, 12))
    for _ in range(EPOCHS):
        remaining = iter(batches)
        while window := list(itertools.islice(remaining, 3)):
            optimizer.zero_grad()
            tokens = devshim.reduce(sum((y != IGNORED).sum() for _, y in window), "sum")
            for x, y in window:
                (F.cross_entropy(model(x).flatten(0, -2), y.flatten(), reduction="sum") / tokens).backward()
            devshim.reduce_gradients(model, "sum")
            optimizer.step()
    return model.state_dict()


def assert_all_match(results, expected):
    for weights in results:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
        torch.testing.assert_close(weights, results[0], rtol=0, atol=0)


# Each XLA rank compiles every graph for itself, so only the first test runs on the larger XLA worlds.
nearly_everywhere = on("cpu1 cpu2 cpu3 cpu8 xla1 xla2 threads2 cuda1 cuda2 cuda3")


@everywhere
def test_weights_match_the_plain_loop(ranks):
    assert_task_matches(ranks, "classes")


@nearly_everywhere
@pytest.mark.parametrize("task", ["tokens", "contrastive"])
def test_other_losses_match_the_plain_loop(ranks, task):
    assert_task_matches(ranks, task)


def assert_task_matches(ranks, task):
    batch_size = 24 if ranks.size <= 5 else 30  # a last batch smaller than the world would join its neighbour
    assert_all_match(ranks.run(train, task, *problem(task), batch_size), plain(task, batch_size))


@nearly_everywhere
def test_accumulating_matches_one_large_batch(ranks):
    assert_all_match(ranks.run(accumulate, *problem("tokens")), plain("tokens", 36))


@nearly_everywhere
def test_shuffling_matches_one_rank(ranks, ranks_of):
    arguments = "classes", *problem("classes"), 30, True
    (expected,) = ranks_of(World("cpu", 1)).run(train, *arguments)
    assert not torch.allclose(expected["0.weight"], plain("classes", 30)["0.weight"], atol=1e-3)
    assert_all_match(ranks.run(train, *arguments), expected)


@on("cpu1")
def test_one_cpu_rank_draws_the_plain_loops_dropout_masks(ranks):
    def masks(_, shim):
        (devshim.seed if shim else torch.manual_seed)(3)
        data = DataLoader(range(10), 4)
        data = devshim.loader(data) if shim else data
        return [F.dropout(torch.ones(8)).tolist() for _ in range(2) for _ in data]

    assert ranks.run(masks, True) == [masks(0, False)]
