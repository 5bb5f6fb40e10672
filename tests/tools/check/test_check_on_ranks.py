"""One launch for each form of world. Every case runs in it, and the tests read the reports."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim

WORLDS = [
    pytest.param(("cpu", None), id="cpu"),
    pytest.param(("xla", None), id="xla", marks=pytest.mark.xla),
    pytest.param(("xla", "2"), id="xla threads", marks=pytest.mark.xla),
]


def launch(function, world, **variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"CPU_NUM_DEVICES": world[1], **variables}.items():
            if value:
                patch.setenv(name, value)
        return devshim.spawn(function, nprocs=2, backend=world[0], timeout=120)


def dataset():
    inputs = torch.arange(38 * 2.0).view(38, 2).sin()
    return DataLoader(TensorDataset(inputs, torch.arange(38) % 3), batch_size=8, shuffle=True)


def train(batches, reduces=True, poison=0.0):
    """A replicated model whose gradients aren't reduced would be an error, with or without `check()`."""
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model = devshim.replicate(model, sync_batchnorm=False) if reduces else devshim.to_device(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x + poison), y).backward()
        if reduces:
            devshim.reduce_gradients(model, weight=len(y))
        optimizer.step()
        devshim.mark_step()
    return model


def healthy():
    model = train(devshim.loader(dataset())).eval()
    for x, y in devshim.loader(dataset()):
        with torch.no_grad():
            devshim.reduce(F.cross_entropy(model(x), y), weight=len(y))
    if devshim.is_main():
        with devshim.solo(), devshim.check():
            model(x)


def every_case(rank):
    cases = {
        "healthy": healthy,
        "unreduced": lambda: train(devshim.loader(dataset()), reduces=False),
        "unsharded": lambda: train(map(devshim.to_device, dataset())),
        "nan": lambda: train([next(iter(devshim.loader(dataset())))], poison=torch.nan if rank else 0.0),
    }
    reports = {}
    for name, case in cases.items():
        with devshim.check() as reports[name]:
            case()
    return reports


@pytest.fixture(scope="module", params=WORLDS)
def reports(request):
    first, second = launch(every_case, request.param)
    assert [report.findings for report in first.values()] == [report.findings for report in second.values()]
    return first


def test_healthy_ranks_have_no_finding_and_each_step_counts_once(reports):
    assert (reports["healthy"].findings, reports["healthy"].syncs, reports["healthy"].steps) == ([], {}, 10)


def test_replicas_that_drift_apart(reports):
    [finding] = reports["unreduced"].findings
    assert "drifted apart: Sequential.0.weight" in finding and "devshim.backward" in finding


def test_ranks_that_train_on_the_same_data(reports):
    [finding] = reports["unsharded"].findings
    assert "same data" in finding and "devshim.loader" in finding


def test_a_finding_on_one_rank_reaches_all(reports):
    assert reports["nan"].findings[0].startswith("Rank 1: The first NaN is in the input of 0 (Linear")


def test_the_variable_checks_an_unedited_script_and_prints_once(capfd):
    def script(rank):
        for _ in range(2):
            train(devshim.loader(dataset()), reduces=False)

    launch(script, ("cpu", None), DEVSHIM_CHECK="1")
    assert capfd.readouterr().out.count("drifted apart") == 1


@pytest.mark.parametrize("world", [WORLDS[0], WORLDS[2]])
def test_a_bad_label_on_one_rank_is_one_error_in_the_caller(world):
    def script(rank):
        F.cross_entropy(*devshim.to_device((torch.zeros(2, 3), torch.tensor([0, 1 + 1000 * rank]))))
        devshim.barrier()

    with pytest.raises(devshim.BadIndexError, match=r"label 1001 .* 0 to 2"):
        launch(script, world, DEVSHIM_CHECK="1")


def test_a_check_on_one_rank_alone_is_told_the_cure():
    def script(rank):
        with devshim.check() if rank else contextlib.nullcontext():
            pass
        devshim.barrier()

    with pytest.raises(devshim.MismatchError, match=r"(?s)check\(\) block.*solo"):
        launch(script, ("cpu", None))


def test_a_long_run_on_eight_ranks_prints_one_small_bar(capfd):
    def script(rank):
        bar, loss = devshim.progress(range(100_000)), torch.tensor(0.25)
        for _ in bar:
            bar.set_postfix(loss=loss)
        devshim.print("done")

    devshim.spawn(script, nprocs=8, backend="cpu")
    out, err = capfd.readouterr()
    assert out == "done\n" and len(err.encode()) < 20_000
    assert err.count("100000/100000") == 1 and "loss=0.25" in err
