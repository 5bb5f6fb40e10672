"""Failures that people reported with other tools, made small. Bad ids, slow XLA and dead ranks have their own files."""

import traceback

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import devshim


def test_a_batch_of_1024_is_the_whole_steps_and_the_last_epoch_ends_together():
    def script(rank):
        batches = devshim.loader(DataLoader(range(2051), batch_size=1024))
        return [(len(batch), devshim.reduce(len(batch), "sum")) for _ in range(2) for batch in batches]

    assert devshim.spawn(script, nprocs=8, backend="cpu")[0] == [(128, 1024), (129, 1027)] * 2


@pytest.mark.xla
def test_a_wrong_device_in_every_rank_is_one_traceback_that_names_it(monkeypatch, capfd):
    def script(rank):
        model = devshim.replicate(nn.Sequential(nn.Conv2d(3, 4, 3)))
        model.add_module("classifier", nn.Linear(2, 2))
        model(devshim.to_device(torch.ones(1, 3, 4, 4)))

    monkeypatch.setenv("DEVSHIM_CHECK", "1")
    with pytest.raises(devshim.DevshimError, match=r"Sequential\.classifier\.weight .* is on cpu") as caught:
        devshim.spawn(script, nprocs=2, backend="xla")
    assert "".join(traceback.format_exception(caught.value)).count(", in script") == 1
    printed = capfd.readouterr().err
    assert "Traceback" not in printed and "2 ranks on xla (CPU platform, not a TPU)" in printed


def test_a_run_on_the_cpu_beside_an_idle_tpu_says_so(monkeypatch, capfd):
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    monkeypatch.setattr("devshim._backends.hardware.accelerator_type", lambda: None)
    devshim.spawn(lambda rank: None, backend="cpu")
    [line] = [line for line in capfd.readouterr().err.splitlines() if line.startswith("devshim:")]
    assert "on cpu" in line and "has a TPU" in line
