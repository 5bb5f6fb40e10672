"""Long runs that look for leaks and for lost files. Each fails with an AssertionError."""

import argparse
import collections
import contextlib
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time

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


PROGRAM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "soak_program.py")
# The phases that the program announces, each with the longest delay from there to the signal.
MAX_DELAY_BY_PHASE = {"start": 3.0, "load": 0.01, "collective": 0.005, "save": 0.02, "watching": 0.1}


def start_program(path, num_steps, launcher):
    command = ["-m", "devshim", "run", "--nprocs=2", "--backend=cpu"] if launcher == "run" else []
    return subprocess.Popen(
        [sys.executable, *command, PROGRAM, path, str(num_steps)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def read_until(program, phase, times):
    lines = []
    while lines.count(f"soak: {phase}\n") < times:
        lines.append(program.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def send_signal(program, target, number):
    """Signal the caller, its last rank, or every process. Return all the processes that there were."""
    caller = psutil.Process(program.pid)
    family = [caller, *caller.children(recursive=True)]
    ranks = []
    with contextlib.suppress(psutil.NoSuchProcess):
        ranks = [rank for server in caller.children() for reaper in server.children() for rank in reaper.children()]
    for process in {"caller": [caller], "rank": ranks[-1:] or [caller], "all": family}[target]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return family


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def saved_step(path):
    return devshim.load(path)["step"] if os.path.exists(path) else 0


def interrupt_once(path, phase, choices):
    """Start the program, signal it in this phase, and check what it leaves. Return what came of it."""
    step_before = saved_step(path)
    with start_program(path, 10**9, choices.choice(["spawn", "run"])) as program:
        output = read_until(program, phase, 1 if phase in ("start", "load") else choices.randint(2, 5))
        time.sleep(choices.uniform(0, MAX_DELAY_BY_PHASE[phase]))
        target = choices.choice(["caller", "rank", "all"])
        family = send_signal(program, target, choices.choice([signal.SIGTERM, signal.SIGUSR1]))
        output += program.stdout.read()
    deadline = time.monotonic() + 30
    while any(map(is_running, family)):
        assert time.monotonic() < deadline, f"processes are left: {list(filter(is_running, family))}"
        time.sleep(0.05)
    if program.returncode == 143:
        last_step = int(output.rpartition("soak: step ")[2].split()[0])
        assert saved_step(path) == last_step and "Traceback" not in output, output
        return "saved"
    # Before the first save(on_signal=True), a signal ends the program as it ends any other.
    assert phase in ("start", "load") and saved_step(path) >= step_before, output
    return "ended before its first save"


def signals():
    """One run that gets a signal at 50 random moments, and is restarted each time, must equal an unbroken one."""
    choices = random.Random(0)
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/interrupted.pt", f"{folder}/unbroken.pt"]
        for phase in itertools.islice(itertools.cycle(MAX_DELAY_BY_PHASE), 50):
            outcomes[f"{phase}: {interrupt_once(paths[0], phase, choices)}"] += 1
        num_steps = saved_step(paths[0]) + 3
        for path in paths:
            with start_program(path, num_steps, "spawn") as program:
                output = program.stdout.read()
            assert program.returncode == 0, output
        torch.testing.assert_close(*(devshim.load(path)["model"] for path in paths), rtol=0, atol=0)
    print(f"{dict(outcomes)}\nafter 50 signals and {num_steps} steps, the weights equal an unbroken run's")


if __name__ == "__main__":
    by_name = {soak.__name__: soak for soak in (kills, signals, launches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=by_name, help="the one to run (default: all)")
    name = parser.parse_args().name
    for soak in [by_name[name]] if name else by_name.values():
        soak()
