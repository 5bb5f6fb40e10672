"""`devshim verify` on whole scripts. The command runs in this process, so that all tests share one fork server."""

import re
import sys
import textwrap
from os import listdir, remove
from pathlib import Path

import pytest
import torch

import devshim
from devshim._cli.verify import main

pytestmark = pytest.mark.needs("numpy")

TRAIN = """
import os, shutil, sys, tempfile
import torch, devshim

steps_taken = []

def train(rank, x, path):
    model = devshim.replicate(torch.nn.Linear(4, 1))
    if os.path.exists("pretrained.pt"):
        devshim.load("pretrained.pt", into=model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = devshim.loader(torch.utils.data.DataLoader(x, 8, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "batches": batches}
    if os.path.isfile(path):
        devshim.load(path, into=state)
    for epoch in range(batches.epoch, 2):
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            devshim.backward(loss)
            optimizer.step()
            steps_taken.append(1)
        devshim.save(state, path)
    assert len(steps_taken) <= 6, "The module's state is that of an earlier run."
    return loss.item()
"""


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])

    def verify(script, *options, arguments=()):
        (tmp_path / "train.py").write_text(TRAIN + textwrap.dedent(script))
        exit_code = main(["--backend", "cpu", "--steps", "6", *options, "train.py", *arguments])
        return exit_code, *capsys.readouterr()

    return verify


def test_a_script_that_spawns_runs_its_top_level_once_and_on_the_ranks_of_verify(verify):
    script = """
        open(f"{sys.argv[1]}-{os.getppid()}", "x").close()  # A second rank of this run would fail here.
        losses = devshim.spawn(train, (torch.randn(40, 4), "run.pt"), nprocs=8, backend="tpu")
        print("mean loss", sum(losses) / len(losses))
    """
    exit_code, report, _ = verify(script, arguments=["x"])
    assert exit_code == 1
    assert re.search(r"1 finding\n.*train.py:\d+ gives .* \"mean loss", report, re.DOTALL)
    assert "from the save at an epoch's end" in report


def test_the_users_checkpoint_is_neither_changed_nor_resumed_from(verify, tmp_path):
    (tmp_path / "run.pt").write_text("Loading this would fail.")
    script = """
        train(devshim.rank(), devshim.broadcast(torch.randn(40, 4)), "run.pt")
        if devshim.is_main():
            assert torch.load("run.pt")["batches"]
            os.remove("run.pt")
    """
    exit_code, report, _ = verify(script, "--nprocs", "2")
    assert exit_code == 0, report
    assert "Resumed on" in report
    assert (tmp_path / "run.pt").read_text() == "Loading this would fail."
    assert {path.name for path in tmp_path.iterdir()} == {"run.pt", "train.py"}


def test_checkpoints_that_are_listed_copied_and_removed_are_those_of_the_run(verify, tmp_path):
    (tmp_path / "out").mkdir()
    names = {"epoch-7.pt", "epoch-8.pt", "best.pt"}
    for name in names:
        (tmp_path / "out" / name).write_text("Loading this would fail.")
    script = """
        import glob, pathlib
        model = devshim.replicate(torch.nn.Linear(4, 1))
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "epoch": 0}
        if found := glob.glob("out/epoch-*.pt"):
            devshim.load(max(found), into=state)
        for epoch in range(state["epoch"], 5):
            model.zero_grad()
            devshim.backward(model(torch.full((2, 4), 1.0 + epoch)).square().mean())
            state["optimizer"].step()
            devshim.save(state | {"epoch": epoch}, f"out/epoch-{epoch}.pt")
            shutil.copy(f"out/epoch-{epoch}.pt", "out/best.pt")
            for old in sorted(pathlib.Path("out").glob("epoch-*"))[:-1]:
                old.unlink()
    """
    exit_code, report, _ = verify(script, "--nprocs", "1")
    assert exit_code == 1
    assert re.search(r"1 finding\n.*Resumed .* steps are repeated", report, re.DOTALL)
    assert {path.name: path.read_text() for path in tmp_path.glob("out/*")} == dict.fromkeys(
        names, "Loading this would fail."
    )


def test_file_functions_that_were_imported_by_name_leave_the_users_checkpoint_alone(tmp_path, monkeypatch):
    def train(rank):
        model = devshim.replicate(torch.nn.Linear(4, 1))
        devshim.backward(model(devshim.split(torch.ones(2, 4))).mean())
        torch.optim.SGD(model.parameters(), 0.1).step()
        devshim.save(model, "run.pt")
        if rank == 0:
            assert listdir() == [path.name for path in Path().glob("*.pt")] == ["run.pt"]
            Path("run.pt").rename("best.pt")
            assert Path("best.pt").read_bytes().startswith(b"PK")
            remove("best.pt")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.pt").write_text("The user's own.")
    assert devshim.verify(train, nprocs=2, backends=["cpu"]).findings == []
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.pt": "The user's own."}


def test_a_script_sends_such_functions_to_the_ranks_that_it_spawns(verify, tmp_path):
    (tmp_path / "run.pt").write_text("Loading this would fail.")
    script = """
        from os import remove

        def train_and_clean_up(rank, x):
            train(rank, x, "run.pt")
            if rank == devshim.world_size() - 1:
                remove("run.pt")

        devshim.spawn(train_and_clean_up, (torch.randn(40, 4),))
    """
    exit_code, report, _ = verify(script, "--nprocs", "2")
    assert exit_code == 0, report
    assert (tmp_path / "run.pt").read_text() == "Loading this would fail."


def test_a_file_that_the_script_needs_is_not_hidden(verify, tmp_path):
    devshim.save({"x": torch.randn(40, 4)}, tmp_path / "data.pt")
    exit_code, report, _ = verify('train(0, devshim.load("data.pt")["x"], "run.pt")', "--nprocs", "1")
    assert exit_code == 0, report
    assert "can't start without data.pt" in report


def test_data_from_each_ranks_own_generator_is_a_finding(verify):
    exit_code, report, _ = verify('train(devshim.rank(), torch.randn(40, 4), "run.pt")', "--nprocs", "2")
    assert exit_code == 1
    assert re.search(r"1 finding\n.*train.py:17.*The ranks hold different data", report, re.DOTALL)


def test_gradients_that_are_all_zero_are_listed_as_not_compared(verify):
    script = """
        model = devshim.replicate(torch.nn.Linear(4, 1))
        devshim.backward(model(torch.ones(2, 4)).log_softmax(1).mean())
        torch.optim.SGD(model.parameters(), 0.1).step()
    """
    exit_code, report, _ = verify(script, "--nprocs", "1")
    assert exit_code == 0
    assert "The gradients: all are zero" in report


def test_a_script_that_refuses_its_arguments_shows_its_own_message(verify):
    exit_code, report, _ = verify("import argparse; argparse.ArgumentParser().parse_args()", arguments=["--nope"])
    assert exit_code == 1
    assert "unrecognized arguments: --nope" in report


@pytest.mark.parametrize(
    ("options", "message"), [(["--steps", "0"], "steps is 0"), (["--backend", "gpu"], "Use one of: cpu")]
)
def test_a_bad_option_is_a_usage_error(verify, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        verify("", *options)
    assert message in capsys.readouterr().err


def test_a_program_that_needs_whole_epochs_does_not_resume_from_the_users_finished_run(verify):
    script = """
        model = devshim.replicate(torch.nn.Linear(4, 1))
        batches = devshim.loader(torch.utils.data.DataLoader(torch.ones(8, 4), 2))
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "batches": batches}
        devshim.load("run.pt", into=state, missing_ok=True)
        for epoch in range(batches.epoch, 2):
            for x in batches:
                model.zero_grad()
                devshim.backward(model(x).mean())
                state["optimizer"].step()
            assert batches.step == 3
            devshim.save(state, "run.pt")
    """
    exec(TRAIN + textwrap.dedent(script), {})
    exit_code, report, _ = verify(script, "--nprocs", "1")
    assert exit_code == 0 and "Resumed on" in report, report
