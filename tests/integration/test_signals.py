"""A stop signal leads to one more write and exit code 143, whichever process gets it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import devshim
from devshim._runtime import signals

from support.worlds import World, free_port, on, script, wait_until

CPU1, CPU2 = World("cpu", 1), World("cpu", 2)


@pytest.fixture(autouse=True)
def restore_handlers():
    before = {number: signal.getsignal(number) for number in signals.STOP_SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def kill_loader_workers(number):
    """As a scheduler does: torch's workers treat a signal from their own parent differently."""
    pids = [str(worker.pid) for worker in multiprocessing.active_children()]
    assert pids
    subprocess.run(["sh", "-c", f"kill -{int(number)} {' '.join(pids)}"], check=True)


@on("cpu2 xla2 threads2 cuda2")
@pytest.mark.parametrize("target", ["caller", "last rank"])
def test_a_signal_to_one_process_stops_all_after_a_write(world, target, tmp_path, capsys):
    caller = os.getpid()
    number = signal.SIGTERM if target == "caller" else signal.SIGUSR1

    def work(rank):
        try:
            for step in range(10_000):
                devshim.save({"step": step}, tmp_path / "run.pt", every=1000, on_signal=True)
                if step == 3 and rank == 1:
                    os.kill(caller if target == "caller" else os.getpid(), number)
                time.sleep(0.002)
        finally:
            (tmp_path / f"rank{rank}").write_text(str(step))

    with pytest.raises(SystemExit) as caught:
        world.spawn(work)
    step = torch.load(tmp_path / "run.pt")["step"]
    assert caught.value.code == 143 and step > 3
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == [str(step)] * 2
    assert capsys.readouterr().err.count("run.pt") == 1


def test_the_users_own_handlers_run_whenever_they_were_set(tmp_path):
    caller = os.getpid()
    noticed = []
    signal.signal(signal.SIGTERM, lambda *_: noticed.append("caller"))

    def work(rank):
        for step in range(10_000):
            if step == rank:  # Rank 1's comes after devshim's, and calls it.
                previous = signal.getsignal(signal.SIGTERM)

                def handler(*arguments, previous=previous):
                    (tmp_path / f"rank{rank}").touch()
                    if callable(previous):
                        previous(*arguments)

                signal.signal(signal.SIGTERM, handler)
            devshim.save({}, tmp_path / "run.pt", every=1000, on_signal=True)
            if step == 2 and rank == 0:
                os.kill(caller, signal.SIGTERM)
            time.sleep(0.002)

    with pytest.raises(SystemExit):
        CPU2.spawn(work)
    assert noticed == ["caller"] and sorted(path.name for path in tmp_path.iterdir()) == ["rank0", "rank1", "run.pt"]


def test_a_signal_after_the_last_save_waits_for_the_next_launchs(tmp_path):
    caller = os.getpid()

    def work(_, should_signal):
        devshim.save({}, tmp_path / "run.pt", every=1000, on_signal=True)
        if should_signal:
            os.kill(caller, signal.SIGTERM)
        return "finished"

    before = signal.getsignal(signal.SIGTERM)
    assert CPU1.spawn(work, True) == ["finished"] and signal.getsignal(signal.SIGTERM) == before
    with pytest.raises(SystemExit):
        CPU1.spawn(work, False)
    assert CPU1.spawn(work, False) == ["finished"]


def test_until_a_rank_watches_its_loader_workers_die_of_a_signal_as_always():
    def work(_):
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        kill_loader_workers(signal.SIGTERM)
        time.sleep(100)

    with pytest.raises(RuntimeError, match=r"DataLoader worker .* killed by signal"):
        CPU1.spawn(work)


def test_loader_workers_old_and_new_survive_and_other_children_can_still_be_ended(tmp_path):
    def work(_):
        earlier = iter(DataLoader(range(100), num_workers=2))
        devshim.save({}, tmp_path / "run.pt", every=1000, on_signal=True)
        later = iter(DataLoader(range(100), num_workers=2))
        for number in signals.STOP_SIGNALS:
            kill_loader_workers(number)
        totals = [sum(batches).item() for batches in (earlier, later)]

        child = multiprocessing.Process(target=time.sleep, args=(1000,))
        child.start()
        while child.is_alive():
            child.terminate()
            child.join(0.1)
        return totals, child.exitcode

    assert CPU1.spawn(work) == [([4950, 4950], -signal.SIGTERM)]


def test_a_thread_that_cannot_set_handlers_says_so(tmp_path, capsys):
    def work(_):
        thread = threading.Thread(target=devshim.save, args=({}, tmp_path / "run.pt"), kwargs={"on_signal": True})
        thread.start()
        thread.join()

    CPU1.spawn(work)
    assert "only the main thread" in capsys.readouterr().err


def test_the_end_of_spawn_waits_for_a_background_write_and_raises_its_error(tmp_path):
    with pytest.raises(devshim.CheckpointError, match=r"save\(wait=False\) failed.*it is a folder"):
        CPU2.spawn(lambda _: devshim.save({}, tmp_path, wait=False))


PROGRAM = """
    import itertools, time, torch, devshim
    devshim.load("run.pt", missing_ok=True)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(range(10**6), **options))
    for step in itertools.count():
        next(batches)
        devshim.save({"step": step}, "run.pt", every=1000, on_signal=True)
        if step == 0:
            devshim.print("watching", flush=True)
        for _ in range(20):  # These need the workers alive.
            next(batches)
"""
LAUNCHERS = {
    "none": [],
    "run": ["-m", "devshim", "run", "--nprocs=2"],
    "torchrun": ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_signals_to_every_process_of_a_program_again_and_again(tmp_path, launcher):
    port = [f"--master-port={free_port()}"] if launcher == "torchrun" else []
    command = [sys.executable, *LAUNCHERS[launcher], *port, script(tmp_path, PROGRAM)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"DEVSHIM_BACKEND": "cpu"}, **options) as program:
        assert program.stdout.readline() == "watching\n"
        descendants = psutil.Process(program.pid).children(recursive=True)
        if launcher == "torchrun":
            program.terminate()  # It passes this on to each rank's process group.
        while launcher != "torchrun" and program.poll() is None:
            for number in signals.STOP_SIGNALS:
                for process in (program, *descendants):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
            time.sleep(0.01)
        err = program.communicate()[1]
    assert torch.load(tmp_path / "run.pt")["step"] > 0 and err.count("run.pt") == 1
    if launcher != "torchrun":  # That has an exit code and a traceback of its own.
        assert program.returncode == 143 and "Traceback" not in err, err
    wait_until(lambda: not any(map(is_running, descendants)))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the server ends once its imports are over")
def test_a_signal_during_start_up_ends_a_fork_server_that_is_still_importing(tmp_path):
    slow_start = f"""
        import sys, time
        if "-c" in sys.orig_argv:
            open({str(tmp_path / "started")!r}, "w").close()
            time.sleep(60)
    """
    script(tmp_path, slow_start, "sitecustomize.py")
    program = script(tmp_path, "import devshim; devshim.spawn(print, backend='cpu')")
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    with subprocess.Popen([sys.executable, program], env=os.environ | {"PYTHONPATH": search_path}) as caller:
        wait_until((tmp_path / "started").exists)
        [server] = psutil.Process(caller.pid).children()
        caller.terminate()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return server.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended, seconds=20)


def reset_natively():
    """As libtpu does when its runtime starts. `signal.getsignal` can't see this."""
    ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(0))


def save_after_a_signal(rank, path, before_signal):
    for step in range(10_000):
        devshim.save({"step": step}, path, every=1000, on_signal=True)
        if step == 1:
            before_signal()
        if step == 3 and rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.002)


def test_a_native_handler_that_is_set_later_is_replaced(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        CPU1.spawn(save_after_a_signal, tmp_path / "run.pt", reset_natively)
    assert torch.load(tmp_path / "run.pt")["step"] > 3


@pytest.mark.xla
def test_a_native_handler_that_is_set_as_the_runtime_starts_is_replaced(tmp_path, monkeypatch):
    text = """
        import ctypes, sys
        if "fork_server" in str(sys.orig_argv):
            from torch_xla._internal import pjrt

            def initialize(*arguments, stock=pjrt.initialize_multiprocess):
                stock(*arguments)
                ctypes.CDLL(None).signal(15, ctypes.c_void_p(0))

            pjrt.initialize_multiprocess = initialize
    """
    script(tmp_path, text, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with pytest.raises(SystemExit, match="143"):
        World("xla", 2, threads=True).spawn(save_after_a_signal, tmp_path / "run.pt", int)
    assert torch.load(tmp_path / "run.pt")["step"] > 3
