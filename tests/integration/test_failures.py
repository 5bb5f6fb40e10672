"""Every way to fail says why, and leaves nothing behind."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, random_split

import devshim
from devshim._runtime.control import coordinator

from support.worlds import World, on, pairs, script, wait_until

CPU2 = World("cpu", 2)


def line_of(marker):
    """`file:line` of the line here that ends in this comment."""
    with open(__file__) as source:
        (number,) = [n for n, line in enumerate(source, 1) if line.rstrip().endswith(f"# {marker}")]
    return f"{__file__}:{number}"


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.fixture
def failure(world, tmp_path):
    """Runs `work(rank)` in ranks that have loader workers, and returns the error once they are all gone."""

    def with_workers(rank, work):
        workers = iter(DataLoader(range(9), num_workers=1))
        for pid in (os.getpid(), workers._workers[0].pid):
            (tmp_path / str(pid)).touch()
        devshim.barrier()
        return work(rank)

    def failure(kind, work, **options):
        with pytest.raises(kind) as caught:
            world.spawn(with_workers, work, **options)
        pids = [int(path.name) for path in tmp_path.iterdir()]
        assert len(pids) > world.size and not any(map(psutil.pid_exists, pids))
        return caught.value

    return failure


@on("cpu2 cpu8 xla2 threads2")
@pytest.mark.parametrize("who", ["one", "all"])
def test_a_ranks_exception_arrives_with_one_short_traceback(failure, capsys, who):
    def deep(depth):
        return deep(depth - 1) if depth else torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(3))  # raises

    def work(rank):
        if rank == 1 or who == "all":
            deep(40)
        devshim.reduce(torch.ones(500_000))

    error = failure(RuntimeError, work)
    text = "".join(traceback.format_exception(error))
    assert type(error) is RuntimeError and "mat1 and mat2 shapes" in str(error).splitlines()[0]
    assert text.count("Traceback") == 1 and len(text.splitlines()) <= 30
    assert ("on rank 1" if who == "one" else "on rank ") in text
    assert '"{}", line {}'.format(*line_of("raises").split(":")) in text
    assert "Error" not in capsys.readouterr().err


class Awkward(Exception):
    def __init__(self, code, *, lock):
        super().__init__(f"failed with {code}")
        self.code, self.lock = code, lock


def test_an_exception_that_cannot_be_pickled_keeps_its_type_message_and_cause():
    def work(_):
        raise Awkward(7, lock=threading.Lock()) from KeyError("first")

    with pytest.raises(Awkward) as caught:
        CPU2.spawn(work)
    assert (str(caught.value), caught.value.code) == ("failed with 7", 7)
    assert "KeyError: 'first'" in caught.value.__notes__[0]


def test_a_cause_keeps_its_own_traceback():
    def work(_):
        try:
            {}["missing"]  # looks up
        except KeyError as error:
            raise ValueError("no such setting") from error

    with pytest.raises(ValueError, match="no such setting") as caught:
        CPU2.spawn(work)
    cause = caught.value.__cause__
    (frame,) = traceback.extract_tb(cause.__traceback__)
    assert (repr(cause), f"{frame.filename}:{frame.lineno}") == ("KeyError('missing')", line_of("looks up"))


def crash():
    ctypes.string_at(0)  # crashes


@pairs
@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["SIGKILL", "memory", "GiB", "batch_size"]),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), ["SIGTERM", "save(every=)"]),
        (lambda: os.abort(), ["SIGABRT", __file__]),
        (crash, ["SIGSEGV", line_of("crashes")]),
        (lambda: sys.exit(0), ["sys.exit(0)"]),
        (lambda: os._exit(17), ["exit code 17"]),
    ],
    ids=["kill", "term", "abort", "segfault", "sys.exit", "os._exit"],
)
def test_a_ranks_death_is_named(world, failure, end, words):
    def work(rank):
        if rank == 1:
            end()
        # torch's own collective breaks when a rank dies, and that must not be given as the cause.
        dist.barrier() if dist.is_initialized() else devshim.barrier()

    message = str(failure(devshim.RankError, work))
    assert ("ranks 0, 1" if world.threads and "sys.exit" not in message else "Rank 1") in message
    assert [word for word in words if word not in message] == []


def ones(*shape, **options):
    return devshim.to_device(torch.ones(shape, **options))


def split(seed):
    return random_split(range(20), [10, 10], torch.Generator().manual_seed(seed))[0]


@pairs
@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda rank: devshim.reduce(ones(2 + rank, 3 - rank)), ["(2, 3)", "(3, 2)"]),
        (lambda rank: devshim.reduce(ones(1, dtype=[torch.int64, None][rank])), ["int64", "float32"]),
        (lambda rank: devshim.reduce({"ab"[rank]: 1}), ["['a']", "['b']"]),
        (lambda rank: devshim.reduce(1, ["sum", "max"][rank]), ["'sum'", "'max'"]),
        (lambda rank: devshim.reduce(1, weight=[1, None][rank]), ["no weight"]),
        (lambda rank: devshim.gather(ones(1, 2 + rank)), ["(n, 2)", "(n, 3)"]),
        (lambda rank: devshim.broadcast(1, src=rank), ["src=0", "src=1"]),
        (lambda rank: devshim.barrier() if rank else devshim.gather(1), ["barrier()", "gather()"]),
        (lambda rank: devshim.replicate(torch.nn.Linear(1, 1 + rank)), ["weight", "(2, 1)"]),
        (lambda rank: devshim.reduce_gradients(torch.nn.Linear(1, 1, bias=rank)), ["bias"]),
        (lambda rank: devshim.load(f"{rank}.pt"), ["0.pt", "1.pt"]),
        (lambda rank: list(devshim.loader(DataLoader(range(8 + rank), 4))), ["length 8", "length 9"]),
        (lambda rank: list(devshim.loader(DataLoader(split(rank), 4))), ["Subset", "random_split"]),
        (lambda rank: list(devshim.loader(iter([torch.ones(2)] * (2 + rank)), shard=True)), ["it has ended"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_ranks_that_disagree(ranks, work, words):
    message = ranks.errors(devshim.MismatchError, work)
    assert [word for word in words if word not in message] == []
    assert message.count(f"{__file__}:") == 2
    assert ranks.run(lambda rank: devshim.reduce(rank, "sum")) == [1, 1]


@pairs
@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda rank: rank or devshim.gather(1), ["gather()", "rank 1: finished"]),
        (lambda rank: rank and devshim.save(1, "never.pt"), ["save()", "not under `if devshim.is_main():`"]),
        (lambda rank: [devshim.reduce(n) for n in devshim.loader(range(3 - rank), shard=False)], ["uneven"]),
    ],
    ids=["gather", "save", "uneven streams"],
)
def test_a_rank_that_finishes_while_another_waits(failure, work, words):
    message = str(failure(devshim.MismatchError, work))
    assert [word for word in words if word not in message] == []


def test_a_rank_that_finishes_while_another_waits_in_torchs_own_collective():
    with pytest.raises(RuntimeError) as caught:
        CPU2.spawn(lambda rank: rank and dist.barrier())
    assert "rank 0 had finished" in caught.value.__notes__[0]


@pairs
def test_a_stuck_rank_is_announced_and_then_located(failure, monkeypatch, capsys):
    def work(rank):
        if rank == 1:
            time.sleep(1000)  # sleeps
        devshim.barrier()  # waits

    monkeypatch.setattr(coordinator, "NOTICE_SECONDS", 2.5)
    message = str(failure(devshim.RankTimeout, work, timeout=3))
    assert f"Rank 1 is at {line_of('sleeps')}" in message and line_of("waits") in message
    assert capsys.readouterr().err.count("waiting for rank 1") == 1


def test_a_long_healthy_run_never_times_out():
    def work(rank):
        for _ in range(8):
            time.sleep(0.25)
            devshim.barrier()
        time.sleep(2.5 * rank)
        return rank

    assert CPU2.spawn(work, timeout=1.5) == [0, 1]


@on("cpu2 xla2")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_nothing_outlives_an_interrupted_or_killed_caller(world, tmp_path, number):
    path = script(
        tmp_path,
        f"""
        import signal, time, torch, devshim
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def work(rank):
            for _ in devshim.loader(torch.utils.data.DataLoader(range(9), 2, num_workers=2)):
                print("sleeping")
                time.sleep(1000)

        try:
            devshim.spawn(work, nprocs=2, backend={world.backend!r})
        except KeyboardInterrupt:
            print("interrupted, then", devshim.spawn(lambda rank: rank, nprocs=2, backend={world.backend!r}))
        """,
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, path], env=os.environ | {"TMPDIR": str(tmp_path)}, **options) as caller:
        assert [caller.stdout.readline() for _ in range(2)] == ["sleeping\n"] * 2
        descendants = psutil.Process(caller.pid).children(recursive=True)
        os.killpg(caller.pid, number)  # as a terminal does
        out, err = caller.communicate()
    assert len(descendants) >= 6 and "Traceback" not in err
    assert out == ("interrupted, then [0, 1]\n" if number == signal.SIGINT else "")
    wait_until(lambda: not any(is_running(process.pid) for process in descendants))
    assert not list(tmp_path.glob("devshim-*"))


def test_killed_loader_workers_leave_no_temporary_files(monkeypatch):
    def work(rank):
        for _ in devshim.loader(DataLoader(torch.ones(8, 2), 2, num_workers=1)):
            devshim.barrier()
            os._exit(3)

    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with pytest.raises(devshim.RankError):
            CPU2.spawn(work)
        assert [name for name in os.listdir(folder) if name.startswith(("pymp-", "devshim-"))] == []
