import math

import pytest
import torch
from torch import nn

import devshim

from support.worlds import each_kind, on, pairs


def parameter(gradient, size=1):
    made = nn.Parameter(devshim.to_device(torch.zeros(size)))
    made.grad = None if gradient is None else devshim.to_device(torch.full((size,), gradient))
    return made


@pairs
@pytest.mark.parametrize("size", [1, 400_000, 600_000])
def test_missing_gradients_and_weights(ranks, size):
    def work(rank):
        results = []
        for gradients, options in [
            ((2.0, None), {}),
            ((None, None), {}),
            ((2.0, 3.0), {"op": "sum"}),
            ((1.0, 5.0), {"weight": [3, 1][rank]}),
            ((math.nan, 5.0), {"weight": devshim.to_device(torch.tensor(rank))}),
            ((math.nan, 5.0), {"weight": 0}),
        ]:
            own = parameter(gradients[rank], size)
            devshim.reduce_gradients([own], **options)
            results.append(None if own.grad is None else own.grad.cpu().unique().tolist())
        return results

    assert ranks.run(work) == [[[1], None, [5], [2], [5], [0]]] * 2


@on("cpu2")
def test_gradients_larger_than_a_bucket(ranks):
    def work(rank):
        own = [
            nn.Parameter(torch.zeros(3000, 2500)),
            nn.Parameter(torch.zeros(700, 900).T),
            nn.Parameter(torch.zeros(7, 3)),
        ]
        for each in own:
            each.grad = torch.arange(len(each))[:, None].expand_as(each) * (2.0 * rank)
        devshim.reduce_gradients(own)
        return [bool((each.grad == torch.arange(len(each))[:, None]).all()) for each in own]

    assert ranks.run(work) == [[True] * 3] * 2


@on("cpu1 cpu3")
def test_sparse_gradients(ranks):
    ids = [[1, 1], [1, 4], []][: ranks.size]

    def work(rank):
        table = nn.Embedding(5, 2, sparse=True)
        if ids[rank]:
            table(torch.tensor(ids[rank])).sum().backward()
        devshim.reduce_gradients(table)
        return table.weight.grad

    expected = torch.tensor([[sum(own.count(row) for own in ids) / ranks.size] * 2 for row in range(5)])
    for gradient in ranks.run(work):
        assert gradient.is_sparse
        torch.testing.assert_close(gradient.to_dense(), expected)


@each_kind
def test_running_statistics_stay_equal(ranks):
    def work(rank):
        norm = devshim.replicate(nn.BatchNorm1d(1, momentum=0.5), sync_batchnorm=False)
        norm(devshim.to_device(torch.tensor([[0.0], [2.0]]) + rank)).sum().backward()
        devshim.reduce_gradients(norm)
        return norm.running_mean.item(), norm.num_batches_tracked.item()

    assert ranks.run(work) == [(pytest.approx(0.5 * (1 + (ranks.size - 1) / 2)), 1)] * ranks.size


@pairs
def test_replicate_gives_rank_zeros_parameters_and_buffers(ranks):
    def work(rank):
        model = nn.BatchNorm1d(2)
        for tensor in model.state_dict().values():
            tensor.fill_(rank + 3)
        assert devshim.replicate(model) is model
        assert {tensor.device for tensor in model.state_dict().values()} == {devshim.device()}
        return {value for tensor in model.state_dict().values() for value in tensor.flatten().tolist()}

    assert ranks.run(work) == [{3}, {3}]


@on("cpu2")
def test_a_replicated_model_may_train_in_ddp(ranks):
    def work(rank):
        model = devshim.replicate(nn.Linear(1, 1, bias=False))
        nn.init.zeros_(model.weight)
        wrapper, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1.0)
        for _ in range(3):
            optimizer.zero_grad()
            wrapper(torch.full((1,), 2.0 * rank)).backward()
            optimizer.step()
        return model.weight.item()

    assert ranks.run(work) == [-3, -3]


@on("cpu2")
@pytest.mark.parametrize("size", [1, 600_000])
def test_one_tensor_as_two_gradients_is_summed_once(ranks, size):
    def work(_):
        first, second = parameter(1.0, size), parameter(None, size)
        second.grad = first.grad
        devshim.reduce_gradients([first, second], "sum")
        return first.grad.unique().tolist(), second.grad.unique().tolist()

    assert ranks.run(work) == [([2], [2])] * 2


@on("cpu2")
def test_replicate_takes_an_expanded_and_a_sparse_buffer(ranks):
    def work(rank):
        model = nn.Module()
        model.register_buffer("rows", (torch.arange(2) + rank).expand(3, 2))
        model.register_buffer("edges", torch.tensor([rank + 1.0, 0.0]).to_sparse())
        return devshim.replicate(model).rows.tolist(), model.edges.to_dense().tolist()

    assert ranks.run(work) == [([[0, 1]] * 3, [1, 0])] * 2
