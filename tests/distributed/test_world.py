"""How the world is found, and the small companions."""

import os
import random
import time

import numpy as np
import pytest
import torch

import devshim

from support.worlds import each_kind, on, pairs, python, script


def test_without_spawn_it_is_a_world_of_one(monkeypatch):
    monkeypatch.setenv("DEVSHIM_BACKEND", " CPU ")
    assert devshim.world() == devshim.World(0, 1, 0, torch.device("cpu"), "cpu")
    assert (devshim.reduce(3), devshim.gather("a"), devshim.broadcast(2), devshim.barrier()) == (3.0, ["a"], 2, None)


@pytest.mark.xla
def test_early_calls_start_no_runtime_and_xla_is_only_used_on_request(tmp_path):
    text = """
        import os, sys, torch, devshim
        assert devshim.device().type != "xla"
        state = {"rng": devshim.seed(0), "batches": devshim.loader([1])}
        devshim.save(state, "x.pt")
        os.environ["DEVSHIM_BACKEND"] = "xla"
        devshim.rank(), devshim.world_size(), devshim.is_main(), devshim.seed(0), devshim.print("early")
        devshim.load("x.pt", into=state)
        print("torch_xla" in sys.modules, devshim.spawn(lambda _: devshim.device().type, nprocs=2))
    """
    result = python(script(tmp_path, text), cwd=tmp_path)
    assert result.stdout == "early\nFalse ['xla', 'xla']\n", result.stderr


@on("cpu3 xla2")
def test_seeds_agree_for_decisions_and_differ_for_noise(ranks):
    def work(_):
        devshim.seed(11)
        on_device = torch.rand((), device=devshim.device()).item()
        devshim.seed(11)
        return random.random(), np.random.rand(), torch.rand(()).item(), on_device

    python_draws, numpy_draws, torch_draws, device_draws = zip(*ranks.run(work))
    assert set(python_draws) == {random.Random(11).random()}
    assert set(numpy_draws) == {np.random.RandomState(11).rand()}
    assert torch_draws[0] == torch.rand((), generator=torch.Generator().manual_seed(11))
    assert len(set(torch_draws)) == len(set(device_draws)) == ranks.size
    assert [draws[3] for draws in ranks.run(work)] == list(device_draws)


@each_kind
def test_autocast(ranks):
    def work(_):
        x, dtypes = devshim.to_device(torch.ones(2, 2)), []
        for context in (devshim.autocast(), devshim.autocast(enabled=False)):
            with context:
                dtypes.append((x @ x).dtype)
        devshim.mark_step(wait=True)
        return dtypes

    assert ranks.run(work)[0] == [torch.bfloat16, torch.float32]


@on("xla1")
def test_mark_step_runs_the_graph_so_far(ranks):
    def work(_):
        import torch_xla

        pending = devshim.to_device(torch.ones(2)) + 1
        before = torch_xla._XLAC._check_tensor_need_materialization([pending])
        devshim.mark_step(wait=True)
        return before, torch_xla._XLAC._check_tensor_need_materialization([pending])

    assert ranks.run(work) == [([True], [False])]


@on("cpu3 threads2")
def test_main_first_and_barrier(ranks, tmp_path):
    def work(rank):
        with devshim.main_first(), devshim.main_first():
            if not (found := (tmp_path / "download").exists()):
                time.sleep(0.2)
                (tmp_path / "download").touch()
        time.sleep(0.1 * rank)
        (tmp_path / str(rank)).touch()
        devshim.barrier()
        return found, len(os.listdir(tmp_path))

    assert ranks.run(work) == [(rank > 0, ranks.size + 1) for rank in range(ranks.size)]


@pairs
def test_solo(ranks, tmp_path):
    def work(rank):
        alone, device = None, devshim.device()
        if rank == 1:
            with devshim.solo():
                assert (devshim.rank(), devshim.world_size(), devshim.device()) == (0, 1, device)
                alone = devshim.reduce(devshim.to_device(torch.tensor(5)), "sum").item()
                devshim.save(alone, tmp_path / "x.pt")
        return alone, devshim.reduce(rank, "sum"), devshim.load(tmp_path / "x.pt")

    assert ranks.run(work) == [(None, 1, 5), (5, 1, 5)]
