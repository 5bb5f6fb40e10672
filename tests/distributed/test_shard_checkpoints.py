"""One checkpoint serves every layout, and a sharded run resumes exactly."""

import pytest
import torch
from torch.utils.data import DataLoader

import devshim
from devshim._backends.sharding import is_spread

from support.sharded import LanguageModel, assert_close, next_token_loss, seeded, sentences, weights
from support.worlds import on, worlds

BATCHES = sentences(28).split(7)


def make_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)


def one_more_step(rank, layout, path):
    """Carry on from the file, take a step and save. Return whether the loaded optimizer's state was spread."""
    with torch.device("meta" if layout == "shard" else "cpu"):
        model = seeded(LanguageModel)
    torch.manual_seed(0)
    getattr(devshim, layout)(model)
    state = {"model": model, "optimizer": make_optimizer(model), "step": 0}
    devshim.load(path, into=state, missing_ok=True)
    loaded = state["optimizer"].state.get(model.embed.weight)
    was_spread = is_spread(loaded["exp_avg"]) if loaded else None
    devshim.backward(next_token_loss(model, devshim.to_device(devshim.split(BATCHES[state["step"]]))))
    state["optimizer"].step()
    devshim.mark_step()
    state["step"] += 1
    devshim.save(state, path)
    return was_spread


@pytest.mark.parametrize("world", worlds("cpu2 cuda3 spmd4"))
def test_one_file_goes_through_every_layout(ranks_of, world, tmp_path):
    [three_cpus] = (param.values[0] for param in worlds("cpu3"))
    path = tmp_path / "run.pt"
    stages = [(world, "shard"), (three_cpus, "replicate"), (three_cpus, "shard"), (world, "shard")]
    was_spread = [ranks_of(stage).run(one_more_step, layout, path)[0] for stage, layout in stages]
    assert was_spread == [None, False, True, True]

    model = seeded(LanguageModel)
    optimizer = make_optimizer(model)
    for ids in BATCHES:
        optimizer.zero_grad()
        next_token_loss(model, ids).backward()
        optimizer.step()
    saved = torch.load(path, weights_only=True)
    assert_close(saved["model"], model.state_dict())
    assert_close(saved["optimizer"]["state"], optimizer.state_dict()["state"])
    assert saved["model"]["head.weight"].data_ptr() == saved["model"]["embed.weight"].data_ptr()


def train_with_dropout(rank, path, stop_after):
    rng = devshim.seed(0)
    model = LanguageModel()
    model.layers.append(torch.nn.Dropout(0.2))
    devshim.shard(model)
    optimizer = make_optimizer(model)
    batches = devshim.loader(DataLoader(sentences(28), 7, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng}
    devshim.load(path, into=state, missing_ok=True)
    for ids in batches:
        optimizer.zero_grad()
        devshim.backward(next_token_loss(model, ids))
        optimizer.step()
        devshim.mark_step()
        if batches.step == stop_after:
            devshim.save(state, path)
            break
    return weights(model)


@on("cpu3 cuda3 spmd4")
def test_a_resume_on_the_same_layout_is_bit_for_bit(ranks, tmp_path):
    unbroken = ranks.run(train_with_dropout, tmp_path / "none.pt", None)[0]
    halfway = ranks.run(train_with_dropout, tmp_path / "run.pt", 1)[0]
    resumed = ranks.run(train_with_dropout, tmp_path / "run.pt", None)[0]
    assert not torch.equal(halfway["embed.weight"], unbroken["embed.weight"])
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
