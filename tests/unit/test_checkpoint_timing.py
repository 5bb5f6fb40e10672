"""When `save` writes: `every=` and `wait=False`."""

import itertools
import os
import threading
import time
import uuid

import numpy as np
import pytest
import torch
from torch import nn

import devshim
from devshim._checkpoint import storage
from devshim._checkpoint.schedule import SaveSchedule
from devshim._runtime import current_context

from support.values import assert_same


@pytest.fixture
def seconds(monkeypatch, tmp_path):
    """Counts to n, and moves the clock on by a second each time."""
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(current_context().states, SaveSchedule, SaveSchedule())

    def count(n):
        for now[0] in range(n):
            yield now[0]

    return count


@pytest.mark.parametrize(
    "name",
    [
        lambda n: "run.pt",
        lambda n: f"step-{n}.pt",
        lambda n: f"epoch-{n // 2}/loss={1 / (n + 1):.2f}.pt",
        lambda n: f"epoch-{n // 2}.pt",
        lambda n: f"{'abcdefghij'[n]}.pt",
        lambda n: f"{uuid.uuid4()}.pt",
    ],
)
def test_a_name_that_changes_keeps_one_clock(seconds, name):
    assert [n for n in seconds(10) if devshim.save({"n": n}, name(n), every=3)] == [3, 6, 9]


@pytest.mark.parametrize("name", ["model-{index}.pt", "model-{index}-step-{n}.pt"])
def test_files_that_are_saved_side_by_side_are_all_written(seconds, name):
    models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    written = [
        (n, index)
        for n in seconds(7)
        for index, model in enumerate(models)
        if devshim.save({"model": model}, name.format(index=index, n=n), every=3)
    ]
    assert written == list(itertools.product([3, 6], [0, 1]))


@pytest.mark.parametrize("name", ["step-{n}-model-{index}.pt", "step-{n}/{index}/model.pt", "{random}.pt"])
def test_any_names_that_are_saved_in_one_training_step_are_all_written(seconds, name):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    written = []
    for n in seconds(10):
        devshim.backward(torch.ones((), requires_grad=True))
        optimizer.step()
        for index in range(2):
            if devshim.save({}, name.format(index=index, n=n, random=uuid.uuid4()), every=3):
                written.append((n, index))
    assert written == list(itertools.product([3, 6, 9], [0, 1]))


def test_a_name_for_each_micro_batch_is_written_once_an_interval(seconds):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    devshim.load("none.pt", into=[model, optimizer], missing_ok=True)
    written = []
    for n in seconds(40):
        model(torch.ones(1)).backward()
        if n % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        if devshim.save([model, optimizer], f"{n}.pt", every=10):
            written.append(n)
    assert written == [11, 23, 35]


def test_a_fixed_name_does_not_hold_up_random_ones(seconds):
    def save_both():
        devshim.save({}, "last.pt", every=3)
        return devshim.save({}, f"{uuid.uuid4()}.pt", every=3)

    assert [n for n in seconds(7) if save_both()] == [3, 6]


def test_another_file_does_not_reset_the_clock(seconds):
    for n in seconds(4):
        devshim.save(n, "best.pt")
        devshim.save(n, "last.pt", every=3)
    assert devshim.load("last.pt") == 3


@pytest.fixture
def held_write(monkeypatch):
    """An event that every write waits for."""
    release, write = threading.Event(), storage.write
    monkeypatch.setattr(storage, "write", lambda *arguments: release.wait(60) and write(*arguments))
    yield release
    release.set()


def test_a_background_write_holds_the_values_at_the_call(tmp_path, monkeypatch, held_write):
    weight, sparse, array, history, own = torch.ones(3), torch.eye(2).to_sparse(), np.ones(2), [1], {"t": torch.ones(1)}
    state = {"w": weight, "tied": weight.detach(), "sparse": sparse, "array": array, "history": history}
    monkeypatch.chdir(tmp_path)
    assert devshim.save(state | {"own": devshim.per_rank(own)}, "x.pt", wait=False) is True
    monkeypatch.chdir(tmp_path.parent)
    for value in (weight, sparse, array, history, own["t"]):
        value *= 2
    assert devshim.save(state, tmp_path / "x.pt", every=1e9, wait=False) is False  # This one doesn't wait.
    assert not os.listdir(tmp_path)

    threading.Timer(0.05, held_write.set).start()
    saved = devshim.load(tmp_path / "x.pt")
    assert saved["w"].data_ptr() == saved["tied"].data_ptr()
    assert saved.pop("sparse").to_dense().tolist() == [[1, 0], [0, 1]]
    assert_same(saved.pop("own")["ranks"], [{"t": torch.ones(1)}])
    ones = torch.ones(3)
    assert_same(saved, {"w": ones, "tied": ones, "array": torch.ones(2, dtype=torch.float64), "history": [1]})


def test_a_background_write_is_not_disturbed_by_the_next(tmp_path, held_write):
    tensor = torch.zeros(600_000)
    with torch.inference_mode():
        devshim.save([tensor], tmp_path / "0.pt", wait=False)
    threading.Timer(0.05, held_write.set).start()
    devshim.save([tensor.add_(1)], tmp_path / "1.pt", wait=False)
    assert [devshim.load(tmp_path / f"{n}.pt")[0].sum() for n in (0, 1)] == [0, 600_000]


@pytest.mark.parametrize("name", ["every{every}s/step-{n}.pt", "step-{n}-{every}.pt"])
def test_saves_with_different_intervals_never_share_a_clock(seconds, name):
    model = nn.Linear(1, 1)
    written = [
        (n, every)
        for n in seconds(11)
        for every in (2, 5)
        if devshim.save({"model": model}, name.format(every=every, n=n), every=every)
    ]
    assert written == [(2, 2), (4, 2), (5, 5), (6, 2), (8, 2), (10, 2), (10, 5)]


def test_one_state_that_goes_to_two_numbered_disks(seconds):
    written = [(n, disk) for n in seconds(7) for disk in (1, 2) if devshim.save({}, f"disk{disk}/{n}.pt", every=3)]
    assert written == list(itertools.product([3, 6], [1, 2]))


def test_a_save_with_no_interval_does_not_hold_up_a_series(seconds):
    written = [n for n in seconds(7) if devshim.save(n, f"{n}.pt", every=3) & devshim.save(n, f"{100 + n}.pt")]
    assert written == [3, 6]
