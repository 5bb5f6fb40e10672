import time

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
        devshim.save({"t": torch.tensor(rank + 5)}, "memory://own.pt")  # each process has a memory of its own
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
