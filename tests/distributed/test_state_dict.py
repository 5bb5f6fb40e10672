import torch
from torch import nn

import devshim

from support.worlds import on


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    return model


def export(_, prepare):
    return devshim.state_dict({"model": prepare(network()), "step": 3})


def assert_is_whole_and_plain(results):
    first, *others = results
    assert others == [None] * len(others) and first["step"] == 3
    assert all(type(tensor) is torch.Tensor and tensor.is_cpu for tensor in first["model"].values())
    torch.testing.assert_close(first["model"], network().state_dict(), rtol=0, atol=0)
    assert first["model"]["0.weight"].data_ptr() == first["model"]["2.weight"].data_ptr()


@on("cpu1 cpu3 xla2 cuda2")
def test_rank_0_gets_a_replicated_model(ranks):
    assert_is_whole_and_plain(ranks.run(export, devshim.replicate))


@on("cpu3 spmd2 cuda2")
def test_rank_0_gets_a_sharded_model_whole(ranks):
    assert_is_whole_and_plain(ranks.run(export, devshim.shard))


@on("cpu2")
def test_a_value_that_differs_is_refused(ranks):
    assert "obj['rank']" in ranks.errors(devshim.CheckpointError, lambda rank: devshim.state_dict({"rank": rank}))


def test_weights_on_the_cpu_are_not_copied():
    model = nn.Linear(2, 2)
    assert devshim.state_dict(model)["weight"].data_ptr() == model.weight.data_ptr()
