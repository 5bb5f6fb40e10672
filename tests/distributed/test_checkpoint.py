import contextlib
import io
import itertools
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import devshim

from support.values import assert_same
from support.worlds import each_kind, on


@each_kind
def test_plain_torch_opens_a_training_state_with_tied_weights_stored_once(ranks, tmp_path):
    def work(_):
        model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200))
        model[1].weight = nn.init.ones_(model[0].weight)
        batches = devshim.loader(DataLoader(range(9), 3))
        state = {"model": devshim.replicate(model), "batches": batches, "rng": devshim.seed(0)}
        return devshim.save(state, tmp_path / "new" / "x.pt"), (tmp_path / "new" / "x.pt").exists()

    assert ranks.run(work) == [(True, True)] * ranks.size
    saved = torch.load(tmp_path / "new" / "x.pt", weights_only=True)
    assert list(saved) == ["model", "batches", "rng"] and saved["model"]._metadata[""] == {"version": 1}
    assert saved["model"]["0.weight"].data_ptr() == saved["model"]["1.weight"].data_ptr()
    assert_same(saved["model"]["1.weight"], torch.ones(200, 200))


@on("cpu2")
def test_wrappers_leave_no_prefix_and_load_again(ranks, tmp_path):
    def work(_):
        def wrapped():
            inner = nn.ModuleDict({"module": torch.compile(nn.Linear(1, 1))})
            return torch.compile(nn.parallel.DistributedDataParallel(inner))

        first, second = wrapped(), wrapped()
        devshim.save(first, tmp_path / "x.pt")
        devshim.load(tmp_path / "x.pt", into=second)
        return list(devshim.load(tmp_path / "x.pt")), all(map(torch.equal, first.parameters(), second.parameters()))

    assert ranks.run(work) == [(["module.weight", "module.bias"], True)] * 2


@on("cpu2")
def test_ranks_with_no_disk_in_common_get_rank_zeros_file(ranks):
    def work(rank):
        devshim.save(
            None if rank else {"t": torch.tensor(5)}, "memory://own.pt"
        )  # each process has a memory of its own
        return devshim.load("memory://own.pt")["t"].item()

    assert ranks.run(work) == [5, 5]


@on("cpu2")
def test_every_follows_rank_zeros_clock(ranks, tmp_path):
    def work(rank):
        clock, real, wrote = [0], time.monotonic, []
        time.monotonic = lambda: real() + clock[0]
        try:
            for jump in (0, 400, 400, 400, 400):
                clock[0] += jump * (rank == 0)
                wrote.append(devshim.save(jump, tmp_path / "x.pt", every=600))
        finally:
            time.monotonic = real
        return wrote

    assert ranks.run(work) == [[False, False, True, False, True]] * 2


@on("cpu1 xla1 cuda1")
def test_views_of_one_tensor_keep_their_own_values(ranks, tmp_path):
    def views(square):
        return {"rows": list(square), "whole": square, "turned": square.T, "column": square[:, 1]}

    square = torch.arange(9.0).view(3, 3)
    ranks.run(lambda _: devshim.save(views(devshim.to_device(square)), tmp_path / "x.pt"))
    assert_same(devshim.load(tmp_path / "x.pt"), views(square))


def devshim_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if warning.category is devshim.DevshimWarning]


@on("cpu3 xla2 threads2 cuda1")
def test_per_rank_gives_each_rank_its_own_back(ranks, tmp_path):
    def build(n):
        model = nn.Linear(1, 1, bias=False).requires_grad_(False)
        model.weight.fill_(n)
        return {"hidden": devshim.to_device(torch.full((2,), n)), "count": n, "seen": [n] * n}, devshim.to_device(model)

    def work(rank):
        devshim.save([devshim.per_rank(part) for part in build(rank)], tmp_path / "x.pt")
        own, model = build(9)
        hidden = own["hidden"]
        devshim.load(tmp_path / "x.pt", into=[devshim.per_rank(own), devshim.per_rank(model)])
        return hidden.tolist(), own["count"], own["seen"], model.weight.item()

    assert ranks.run(work) == [([rank] * 2, rank, [rank] * rank, rank) for rank in range(ranks.size)]
    stored = torch.load(tmp_path / "x.pt", weights_only=True)[0]
    assert (stored["kind"], stored["version"], len(stored["ranks"])) == ("per_rank", 1, ranks.size)


@on("cpu2 cpu3")
def test_version_1_of_per_rank_loads_on_its_own_world_size_and_warns_on_another(ranks):
    def work(_, path):
        own = {"hidden": torch.full((2,), -1.0), "count": -1}
        state = {"step": 0, "own": devshim.per_rank(own)}
        messages = devshim_warnings(lambda: devshim.load(path, into=state))
        return state["step"], own["hidden"].tolist(), own["count"], messages

    results = ranks.run(work, Path(__file__).parents[1] / "checkpoints" / "per_rank_version_1.pt")
    if ranks.size == 2:
        assert results == [(7, [0, 0], 10, []), (7, [1, 1], 11, [])]
    else:
        assert "saved by 2 ranks, but this run has 3" in results[0][3].pop()
        assert results == [(7, [-1, -1], -1, [])] * 3


@on("cpu2")
def test_a_misfit_on_one_rank_changes_nothing_on_any(ranks, tmp_path):
    def work(rank):
        devshim.save({"step": 1, "own": devshim.per_rank({"h": torch.ones(2)})}, tmp_path / "x.pt")
        into = {"step": 0, "own": devshim.per_rank({"h": torch.zeros(2 + rank)})}
        with pytest.raises(devshim.CheckpointError, match=r"does not fit on rank 1: into\['own'\]\['h'\]"):
            devshim.load(tmp_path / "x.pt", into=into)
        with pytest.raises(devshim.CheckpointError, match=r"obj\['f'\] is"):
            devshim.save(devshim.per_rank({"f": len if rank else 0}), tmp_path / "x.pt")
        return into["step"], into["own"]["h"].sum().item()

    assert ranks.run(work) == [(0, 0)] * 2


@on("cpu2 xla2")
def test_a_value_that_differs_between_ranks_is_an_error_after_the_write(ranks, tmp_path):
    def work(rank):
        state = {
            "carried": {"same": torch.ones(2), "h": devshim.to_device(torch.full((2,), rank))},
            "order": devshim.to_device(torch.arange(20_000).roll(rank)),
            "local loss": 0.5 + rank,
            "agreed": [float("nan"), {"a", "b", "c"}, torch.eye(2).to_sparse(), devshim.device(), [1, 0.5] * 99],
        }
        state["losses"] = [0.5] * 999 + [float(rank)]
        devshim.save(state, tmp_path / "x.pt", wait=False)

    message = ranks.errors(devshim.CheckpointError, work)
    assert "obj['carried']['h'], obj['order'], obj['local loss'], obj['losses']," in message and "per_rank" in message
    assert devshim.load(tmp_path / "x.pt")["local loss"] == 0.5


@on("cpu3 xla2 threads2")
def test_a_correct_run_saves_without_a_warning(ranks, tmp_path):
    def work(rank):
        rng = devshim.seed(0)
        model = devshim.replicate(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()))
        optimizer = torch.optim.Adam(model.parameters())
        batches = devshim.loader(DataLoader(torch.arange(14.0).view(7, 2) + rank, 7), shard=False)
        for x in batches:
            model(x).pow(3).mean().backward()
            devshim.reduce_gradients(model)
            optimizer.step()
            model(x)  # The running statistics now differ, as they do under DDP.
        state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng}
        return devshim_warnings(lambda: [devshim.save(obj, tmp_path / "x.pt") for obj in (state, None if rank else 1)])

    assert ranks.run(work) == [[]] * ranks.size


@on("cpu3")
@pytest.mark.parametrize("newest", [1, 2])
def test_with_no_shared_disk_the_lowest_rank_supplies_the_file_unless_another_is_newer(ranks, tmp_path, newest):
    def work(rank):
        folder = os.getcwd()
        os.chdir(tmp_path / f"{rank}")
        try:
            return devshim.load("x.pt", into={"step": 0}, missing_ok=True)["step"]
        finally:
            os.chdir(folder)

    for rank in range(3):
        (tmp_path / f"{rank}").mkdir()
    for rank in (1, 2):
        torch.save({"step": rank}, tmp_path / f"{rank}" / "x.pt")
    os.utime(tmp_path / f"{3 - newest}" / "x.pt", (1, 1))
    if newest == 1:
        assert ranks.run(work) == [1] * 3
    else:
        assert "rank 2's is newer than rank 1's" in ranks.errors(devshim.CheckpointError, work)


@on("cpu2")
def test_ranks_agree_on_a_file_that_another_job_keeps_replacing(ranks, tmp_path):
    def keep_saving():
        for step in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            torch.save(step, tmp_path / "next.pt")
            (tmp_path / "next.pt").replace(tmp_path / "x.pt")

    torch.save(-1, tmp_path / "x.pt")
    is_over = threading.Event()
    threading.Thread(target=keep_saving).start()
    try:
        first, second = ranks.run(lambda _: [devshim.load(tmp_path / "x.pt") for _ in range(100)])
    finally:
        is_over.set()
    assert first == second and len(set(first)) > 1


@on("cpu2")
def test_a_zero_redundancy_optimizer_carries_on(ranks, tmp_path):
    def work(_):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def build(kind, *arguments):
            model = devshim.replicate(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)))
            return {"model": model, "optimizer": kind(model.parameters(), *arguments, lr=0.1)}

        def step(model, optimizer):
            optimizer.zero_grad()
            model(torch.ones(2)).pow(2).sum().backward()
            optimizer.step()
            return model.state_dict()

        unbroken, resumed = (build(ZeroRedundancyOptimizer, torch.optim.Adam) for _ in range(2))
        step(**unbroken)
        assert devshim_warnings(lambda: devshim.save(unbroken, tmp_path / "x.pt")) == []
        plain = devshim.load(tmp_path / "x.pt", into=build(torch.optim.Adam))
        devshim.load(tmp_path / "x.pt", into=resumed)
        return step(**unbroken), step(**resumed), step(**plain)

    for unbroken, resumed, plain in ranks.run(work):
        assert_same(resumed, unbroken)
        assert_same(plain, unbroken)


@on("cpu2 xla1 threads2 cuda1")
def test_a_background_write_holds_the_device_values_at_the_call(ranks, tmp_path):
    def work(_):
        tensor = devshim.to_device(torch.zeros(1000))
        for step in range(3):
            devshim.save({"t": tensor}, tmp_path / f"{step}.pt", wait=False)
            tensor += 1
        return [devshim.load(tmp_path / f"{step}.pt")["t"].unique().tolist() for step in (2, 1, 0)]

    assert ranks.run(work) == [[[2], [1], [0]]] * ranks.size


@on("cpu1 xla1 cuda1")
def test_shared_targets_are_noticed_on_the_device_and_distinct_views_are_not(ranks, tmp_path):
    def work(_):
        model, square = devshim.to_device([nn.Linear(2, 2), torch.zeros(2, 2)])
        devshim.save({"m": nn.Linear(2, 2), "best": nn.Linear(2, 2), "rows": list(torch.eye(2))}, tmp_path / "x.pt")
        with pytest.raises(devshim.CheckpointError, match="share memory"):
            devshim.load(tmp_path / "x.pt", into={"m": model, "best": model.state_dict()})
        devshim.load(tmp_path / "x.pt", into={"rows": list(square)})
        return square.tolist()

    assert ranks.run(work) == [[[1, 0], [0, 1]]]


@on("cpu1 cpu3")
def test_a_signal_to_one_rank_makes_all_write_and_stop(ranks, tmp_path):
    def work(rank):
        # Real signals are sent in the launchers' tests. These ranks serve other tests too, and must go on living.
        module, step = sys.modules["devshim._checkpoint.save"], 0

        def received():
            return signal.SIGUSR1 if step >= 3 and rank == devshim.world_size() - 1 else None

        with (
            mock.patch.multiple(module, watch_stop_signals=lambda: None, received_stop_signal=received),
            contextlib.redirect_stderr(io.StringIO()) as stderr,
            pytest.raises(SystemExit) as caught,
        ):
            for step in range(9):
                devshim.save(step, tmp_path / "other.pt", every=1e9)
                devshim.save(step, tmp_path / "x.pt", every=1e9, on_signal=True, wait=False)
        return caught.value.code, stderr.getvalue(), torch.load(tmp_path / "x.pt")

    line = f"devshim: got SIGUSR1, saved {tmp_path / 'x.pt'}, and stopped\n"
    assert ranks.run(work) == [(143, line, 3)] + [(143, "", 3)] * (ranks.size - 1)
    assert os.listdir(tmp_path) == ["x.pt"]


@on("cpu1 cpu2")
def test_a_timed_write_in_a_last_batch_waits_for_the_next_call(ranks, tmp_path):
    def work(_):
        def writes(num_batches, **options):
            batches = devshim.loader(DataLoader(range(2 * num_batches), 2))
            path = tmp_path / ("one.pt" if num_batches == 1 else "three.pt")
            return [devshim.save({"batches": batches}, path, **options) for _ in range(2) for _ in batches]

        return writes(1, every=0), writes(3), writes(3, every=0)

    # A loader with one batch is always in its last, and must still be saved.
    assert ranks.run(work) == [([False, True], [True] * 6, [True, True, False] * 2)] * ranks.size
