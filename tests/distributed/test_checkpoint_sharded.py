"""State that torch's FSDP2 has sharded goes to, and comes from, the same file as a replicated model's."""

import copy
import os

import pytest
import torch
from torch import nn

import devshim

from support.values import assert_same
from support.worlds import on

# The matrices are large enough to travel in pieces, and their rows divide by neither 2 nor 3.
WIDTH = 1031


def build(seed, sharded=False, device="cpu", kind=torch.optim.Adam):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)), nn.Linear(WIDTH, 1))
        model[2].weight = model[0].weight
        model.register_buffer("table", torch.rand(WIDTH, WIDTH))
    if sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (devshim.world_size(),))
        for module in (model[1], model):
            # Asked for a mean, torch 2.8's gloo gives the sum. With this, FSDP2 divides by itself.
            fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
    return {"model": model, "optimizer": kind(model.parameters(), lr=1e-3)}


def step(model, optimizer):
    """Every rank has the same batch, so the mean of their gradients is one device's."""
    optimizer.zero_grad()
    model(torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH)).pow(2).mean().backward()
    optimizer.step()


def assert_same_file(first, second):
    first, second = (torch.load(path, weights_only=True) for path in (first, second))
    assert first["optimizer"].pop("param_groups") == second["optimizer"].pop("param_groups")
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)


@on("cpu3")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_one_file_goes_from_replicated_to_sharded_and_back(ranks, tmp_path, device):
    def work(_):
        state = devshim.load(tmp_path / "plain.pt", into=build(1, sharded=True, device=device))
        step(**state)
        devshim.save(state, tmp_path / "sharded.pt")
        return len(state["optimizer"].state[state["model"][1].weight]["exp_avg"].to_local())

    plain = build(0)
    step(**plain)
    devshim.save(plain, tmp_path / "plain.pt")
    assert ranks.run(work) == [344, 344, 343]
    step(**plain)
    devshim.save(plain, tmp_path / "plain.pt")
    assert_same_file(tmp_path / "sharded.pt", tmp_path / "plain.pt")
    weights = torch.load(tmp_path / "sharded.pt", weights_only=True)["model"]
    assert weights["0.weight"].data_ptr() == weights["2.weight"].data_ptr()


@on("cpu2")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam])
def test_going_back_to_a_checkpoint_repeats_the_run_bit_for_bit(ranks, tmp_path, kind):
    def work(rank):
        state = build(0, sharded=True, kind=kind)
        own = {"hidden": torch.full((WIDTH, WIDTH), rank)}
        extras = {"own": devshim.per_rank(own), "best": torch.ones(WIDTH, WIDTH)}
        step(**state)
        devshim.save(state | extras, tmp_path / "start.pt", wait=False)
        for name in ("first.pt", "second.pt"):
            step(**state)
            devshim.save(state, tmp_path / name)
            with torch.no_grad():  # This leaves the outermost module's parameters whole.
                state["model"](torch.ones(WIDTH))
            own["hidden"].fill_(9)
            loaded = devshim.load(tmp_path / "start.pt", into=state | extras | {"best": None})
        return own["hidden"].unique().tolist(), loaded["best"].unique().tolist()

    assert ranks.run(work) == [([0], [1]), ([1], [1])]
    assert_same(devshim.load(tmp_path / "second.pt"), devshim.load(tmp_path / "first.pt"))


@on("cpu2")
def test_a_file_that_does_not_fit_changes_no_shard(ranks, tmp_path):
    def work(_):
        state = build(1, sharded=True)
        step(**state)
        devshim.save(state, tmp_path / "before.pt")
        for name, words in (("untied.pt", "share memory"), ("sgd.pt", "betas")):
            with pytest.raises(devshim.CheckpointError, match=words):
                devshim.load(tmp_path / name, into=state)
        assert devshim.load(tmp_path / "missing.pt", into=state, missing_ok=True) is state
        devshim.save(state, tmp_path / "after.pt")

    untied = build(0)
    untied["model"] = copy.copy(untied["model"].state_dict()) | {"2.weight": torch.ones(WIDTH, WIDTH)}
    devshim.save(untied, tmp_path / "untied.pt")
    devshim.save(build(0, kind=torch.optim.SGD), tmp_path / "sgd.pt")
    ranks.run(work)
    assert_same(devshim.load(tmp_path / "after.pt"), devshim.load(tmp_path / "before.pt"))


@on("cpu2")
def test_only_the_rank_that_has_the_file_reads_it(ranks, tmp_path):
    def work(rank):
        state, folder = build(1, sharded=True), os.getcwd()
        os.chdir(tmp_path / "host" if rank == 1 else tmp_path)
        try:
            devshim.load("x.pt", into=state)
        finally:
            os.chdir(folder)
        devshim.save(state, tmp_path / "again.pt")

    plain = build(0)
    step(**plain)
    devshim.save(plain, tmp_path / "host" / "x.pt")
    ranks.run(work)
    assert_same(devshim.load(tmp_path / "again.pt"), devshim.load(tmp_path / "host" / "x.pt"))
