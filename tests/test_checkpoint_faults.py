"""Real kills, real write errors and real rivals during `save`."""

import contextlib
import itertools
import os
import random
import resource
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from worlds import World, on, pairs

import devshim


def test_fifty_kills_leave_the_old_file_or_the_new_one(tmp_path):
    def save_until_killed(_, delay):
        payload = torch.empty(1_000_000)
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        for step in itertools.count(1):
            devshim.save({"step": step, "payload": payload.fill_(step)}, tmp_path / "x.pt")

    devshim.save({"step": 0, "payload": torch.zeros(1)}, tmp_path / "x.pt")
    delays, kills_in_a_write = random.Random(0), 0
    for _ in range(50):
        with pytest.raises(devshim.RankError, match="SIGKILL"):
            World("cpu", 1).spawn(save_until_killed, delays.uniform(0, 0.05))
        saved = devshim.load(tmp_path / "x.pt")
        assert saved["payload"].unique().tolist() == [saved["step"]]
        assert len(os.listdir(tmp_path)) <= 2
        kills_in_a_write += len(os.listdir(tmp_path)) == 2
    assert kills_in_a_write
    devshim.save(0, tmp_path / "x.pt")
    assert os.listdir(tmp_path) == ["x.pt"]


@pairs
def test_running_out_of_room_raises_on_every_rank(ranks, tmp_path):
    def work(rank):
        devshim.save({"step": 1}, tmp_path / "x.pt")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with contextlib.ExitStack() as stack:
            if rank == 0:  # the kernel then refuses a write halfway, as it does on a full disk
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
                stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
            devshim.save({"step": 2, "payload": torch.ones(100_000)}, tmp_path / "x.pt")

    assert "Free some space" in ranks.errors(devshim.CheckpointError, work)
    assert (devshim.load(tmp_path / "x.pt"), os.listdir(tmp_path)) == ({"step": 1}, ["x.pt"])


@pairs
@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o555, 0o666), (0o777, 0o444)])
def test_a_missing_permission_raises_on_every_rank(ranks, folder_mode, file_mode):
    def work(rank, path):
        with contextlib.ExitStack() as stack:
            if rank == 0 and os.getuid() == 0:  # root may write anywhere
                os.setresuid(65534, 65534, 0)
                stack.callback(os.setresuid, 0, 0, 0)
            devshim.save(2, path)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.pt")
        devshim.save(1, path)
        path.chmod(file_mode)
        path.parent.chmod(folder_mode)
        assert "that you may write to" in ranks.errors(devshim.CheckpointError, work, path)
        assert devshim.load(path) == 1


@on("cpu2")
def test_a_refused_value_raises_on_every_rank(ranks, tmp_path):
    assert "obj['f']" in ranks.errors(devshim.CheckpointError, lambda _: devshim.save({"f": len}, tmp_path / "x.pt"))


def test_jobs_in_one_folder_do_not_disturb_each_other(tmp_path):
    def job(_, name):
        for step in range(40):
            for file in (name, "both.pt"):
                devshim.save(torch.full((100_000,), step), tmp_path / file)
            assert len(devshim.load(tmp_path / "both.pt").unique()) == 1
        return devshim.load(tmp_path / name)[0].item()

    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda name: devshim.spawn(job, (name,), backend="cpu"), ["a.pt", "b.pt"])
    assert list(results) == [[39], [39]]
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt", "both.pt"]
