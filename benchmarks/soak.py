"""Long runs that look for leaks and for lost files. Each fails with an AssertionError."""

import collections
import contextlib
import gc
import itertools
import os
import random
import signal
import tempfile
import threading

import psutil
import torch
from torch.utils.data import DataLoader

import devshim

FAULTS = [
    lambda: 1 / 0,
    lambda: os.kill(os.getpid(), signal.SIGKILL),
    lambda: os._exit(3),
    os.abort,
    lambda: devshim.gather(1),
]


def work(rank, data, fault):
    for batch in devshim.loader(DataLoader(data, 8, num_workers=1)):
        if rank == 1 and fault:
            fault()
        devshim.reduce(batch.sum())


def holdings(folder):
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    counts = {"processes": len(family), "descriptors": sum(each.num_fds() for each in family)}
    counts |= {"threads": threading.active_count(), "temporary files": len(os.listdir(folder))}
    return counts, sum(each.memory_info().rss for each in family) / 2**20


def launches():
    """200 launches in one process, a third of them failing, must leave nothing behind."""
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet, contextlib.redirect_stderr(quiet):
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        for launch in range(-15, 200):
            if launch == 0:
                before, outcomes = holdings(folder), collections.Counter()
            fault = None if launch % 3 else FAULTS[launch // 3 % len(FAULTS)]
            try:
                devshim.spawn(work, (torch.ones(32, 10_000), fault), nprocs=2, backend="cpu")
                outcome = "finished"
            except (ZeroDivisionError, devshim.DevshimError) as error:
                outcome = type(error).__name__
            assert (outcome == "finished") == (fault is None)
            outcomes[outcome] += 1
        after = holdings(folder)
    print(f"{dict(outcomes)}\nbefore: {before[0]}, {before[1]:.0f} MiB\nafter:  {after[0]}, {after[1]:.0f} MiB")
    assert after[0] == before[0] and after[1] < before[1] + 10


def save_until_killed(_, path, delay):
    payload = torch.empty(1_000_000)
    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    for step in itertools.count(1):
        devshim.save({"step": step, "payload": payload.fill_(step)}, path)


def kills():
    """50 kills at random moments must each leave the old checkpoint or the new one."""
    delays = random.Random(0)
    kills_in_a_write = 0
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/run.pt"
        devshim.save({"step": 0, "payload": torch.zeros(1)}, path)
        for _ in range(50):
            with contextlib.suppress(devshim.RankError):
                devshim.spawn(save_until_killed, (path, delays.uniform(0, 0.05)), backend="cpu")
            saved = devshim.load(path)
            assert saved["payload"].unique().tolist() == [saved["step"]]
            assert len(os.listdir(folder)) <= 2
            kills_in_a_write += len(os.listdir(folder)) - 1
    print(f"50 kills, {kills_in_a_write} of them in a write, and no file lost")
    assert kills_in_a_write


if __name__ == "__main__":
    kills()
    launches()
