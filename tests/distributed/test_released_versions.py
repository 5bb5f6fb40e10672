"""Files from released versions carry on with the samples that were left, and their programs still run."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import devshim

from checkpoints import loader_version_2, loader_version_3, program_0_1_0
from support.loaders import flat, read, train, trained
from support.worlds import on

FOLDER = program_0_1_0.FOLDER


@pytest.fixture
def recorded():
    return torch.load(FOLDER / "results_0_1_0.pt")


@on("cpu2")
def test_a_program_for_0_1_0(ranks, recorded):
    """Its order is now the plain DataLoader's, but the epoch that it had saved ends as it did."""
    new = ranks.run(program_0_1_0.train)[0]
    resumed = ranks.run(program_0_1_0.train, FOLDER / "mid_epoch_0_1_0.pt")[0]
    assert resumed["samples"][:2] == recorded["samples"][6:8]
    assert sorted(flat(resumed["samples"][2:])) == list(range(22))
    assert sorted(flat(new["samples"])) == sorted([*range(22)] * 3)


@on("cpu2")
def test_loader_states_from_0_1_0(ranks, recorded):
    def work(_):
        passes = {}
        for name, batches in program_0_1_0.make_loaders().items():
            batches.load_state_dict(states[name])
            passes[name] = [read(map(devshim.gather, trained(batches))) for _ in range(2)]
        return passes

    states, expected = recorded["loader states"], recorded["passes"]
    assert states["leftover"]["owed"] and states["set_epoch"]["inside"]["sets_epoch"]
    passes = ranks.run(work)[0]
    assert passes["set_epoch"] == expected["set_epoch"]
    leftover, *others = flat(passes["leftover"][0])
    assert (leftover, sorted(others)) == (expected["leftover"][0][0][0], list(range(9)))


def test_version_1_opens_and_carries_on():
    batches = devshim.loader(DataLoader(range(10), 4, shuffle=True))
    model = torch.nn.Linear(1, 1)
    state = {"model": model, "batches": batches, "rng": devshim.seed(5), "expected": None}
    expected = devshim.load(FOLDER / "version_1.pt", into=state)["expected"]
    assert (model.weight.item(), batches.epoch) == (0.5, 1)
    assert [random.random(), np.random.rand(), torch.rand(()).item()] == expected["draws"]
    assert (train(batches), batches.epoch) == (expected["passes"][0], 2)


def steps_left(_, name, state):
    devshim.seed(0)  # Another seed than the file's.
    batches = loader_version_2.make_loaders()[name]
    batches.load_state_dict(state)
    epochs = range(batches.epoch, 3)
    return [(epoch, batches.step, devshim.gather(x).tolist()) for epoch in epochs for x in trained(batches)]


@on("cpu2")
def test_loader_states_of_version_2(ranks):
    for name, recorded in torch.load(loader_version_2.PATH).items():
        for steps_taken, state in recorded["states"].items():
            assert state["version"] == 2
            steps, expected = ranks.run(steps_left, name, state)[0], recorded["steps"][steps_taken:]
            num_left = -steps_taken % 3  # Each trip through the data has three steps.
            assert steps[:num_left] == expected[:num_left], name
            assert [step[:2] for step in steps] == [step[:2] for step in expected], name


@on("cpu2")
def test_loader_states_of_version_3(ranks):
    for name, recorded in torch.load(loader_version_3.PATH).items():
        for steps_taken, state in recorded["states"].items():
            assert state["version"] == 3
            assert ranks.run(steps_left, name, state)[0] == recorded["steps"][steps_taken:], name


@on("cpu1 cpu3")
def test_averages_of_version_1(ranks):
    """Two ranks saved it. They had losses of 1 and 2 with weights of 1 and 3, and 3 of 4 answers right."""

    def work(_):
        averages = devshim.Averages()
        devshim.load(FOLDER / "averages_version_1.pt", into={"averages": averages})
        return averages.result()

    assert ranks.run(work) == [{"loss": 1.75, "correct": 0.75}] * ranks.size
