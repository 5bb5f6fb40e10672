"""Programs and files from released versions still give the results that they gave then."""

import functools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import devshim

from checkpoints import loader_version_2, program_0_1_0
from support.worlds import on

FOLDER = program_0_1_0.FOLDER


@pytest.fixture
def recorded():
    return torch.load(FOLDER / "results_0_1_0.pt")


@on("cpu2")
@pytest.mark.parametrize(
    ("checkpoint", "first_step"), [(None, 0), (FOLDER / "mid_epoch_0_1_0.pt", 6)], ids=["new", "resumed"]
)
def test_a_program_for_0_1_0(ranks, recorded, checkpoint, first_step):
    def with_the_upgrade_step(rank):
        with mock.patch.object(devshim, "replicate", functools.partial(devshim.replicate, sync_batchnorm=False)):
            return program_0_1_0.train(rank, checkpoint)

    assert ranks.run(program_0_1_0.train, checkpoint)[0]["samples"] == recorded["samples"][first_step:]
    results = ranks.run(with_the_upgrade_step)[0]
    assert results["samples"] == recorded["samples"][first_step:]
    assert results["losses"] == pytest.approx(recorded["losses"][first_step:], abs=1e-5)
    torch.testing.assert_close(results["weights"], recorded["weights"], rtol=0, atol=1e-5)


@on("cpu2")
def test_loader_states_from_0_1_0(ranks, recorded):
    states = recorded["loader states"]
    assert states["leftover"]["owed"] and states["set_epoch"]["inside"]["sets_epoch"]
    assert ranks.run(program_0_1_0.resume_loaders, states)[0] == recorded["passes"]


def test_version_1_opens_and_carries_on():
    batches = devshim.loader(DataLoader(range(10), 4, shuffle=True))
    model = torch.nn.Linear(1, 1)
    state = {"model": model, "batches": batches, "rng": devshim.seed(5), "expected": None}
    expected = devshim.load(FOLDER / "version_1.pt", into=state)["expected"]
    assert (model.weight.item(), batches.epoch) == (0.5, 1)
    assert [random.random(), np.random.rand(), torch.rand(()).item()] == expected["draws"]
    assert [[batch.tolist() for batch in batches] for _ in range(2)] == expected["passes"]


@on("cpu2")
def test_loader_states_of_version_2(ranks):
    def work(_, name, state):
        devshim.seed(0)  # Another seed than the file's.
        batches = loader_version_2.make_loaders()[name]
        batches.load_state_dict(state)
        return loader_version_2.steps_left(batches)

    for name, recorded in torch.load(loader_version_2.PATH).items():
        for steps_taken, state in recorded["states"].items():
            assert state["version"] == 2
            assert ranks.run(work, name, state)[0] == recorded["steps"][steps_taken:], name
