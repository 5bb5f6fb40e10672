"""`devshim run`, by itself and inside a job of torchrun's or Slurm's."""

import logging
import os
import subprocess
import sys

import pytest

import devshim
from devshim import _cli
from devshim._launch import supervisor

from support.worlds import World, free_port, on, script, torchrun

WHOLE_SCRIPT = """
    import atexit, dataclasses, logging, sys, torch, devshim
    from torch.utils.data import DataLoader
    from neighbour import BASE

    @dataclasses.dataclass
    class Sample:
        value: int

    def total(samples):
        return Sample(sum(sample.value for sample in samples))

    rank = devshim.rank()
    (share,) = DataLoader([Sample(BASE), Sample(rank)], 2, collate_fn=total, num_workers=1, timeout=60)
    assert share == Sample(BASE + rank) and devshim.broadcast(share, src=1) == Sample(BASE + 1)
    sums = devshim.spawn(lambda rank: devshim.reduce(rank + 1, "sum"), nprocs=7)
    devshim.print(__name__, sys.argv[1:], sums, devshim.device().type)
    logging.basicConfig(filename="log.txt")
    logging.warning("logged")
    unclosed = open(f"rank{rank}.txt", "w")
    atexit.register(unclosed.write, "written at exit")
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `devshim ...` in this process, whose fork server saves seconds. Gives the exit code, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(logging.root, "handlers", [])  # pytest's own would take the place of the script's.
        monkeypatch.setattr(sys, "argv", ["devshim", *map(str, arguments)])
        try:
            code = _cli.main()
        except SystemExit as system_exit:
            code = system_exit.code
        out, err = capsys.readouterr()
        return code, out, err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("DEVSHIM_BACKEND", "cpu")
    return run


@on("cpu2 xla2 threads2")
def test_a_script_runs_as_main_on_each_rank(world, command, tmp_path, monkeypatch):
    for name, value in world.environment().items():
        monkeypatch.setenv(name, value)
    (tmp_path / "src").mkdir()
    script(tmp_path / "src", "BASE = 10", "neighbour.py")
    # Two threads that fork at once can fail.
    script(tmp_path / "src", WHOLE_SCRIPT.replace("num_workers=1, timeout=60", "") if world.threads else WHOLE_SCRIPT)
    code, out, err = command("run", "--nprocs", 2, "--backend", world.backend, "src/main.py", "--nprocs", "-m", "a b")
    assert (code, out) == (0, f"__main__ ['--nprocs', '-m', 'a b'] [3, 3] {world.backend}\n"), err
    assert err.count("devshim: 2 ranks on") == 1
    assert [(tmp_path / f"rank{rank}.txt").read_text() for rank in range(2)] == ["written at exit"] * 2
    assert (tmp_path / "log.txt").read_text() == "WARNING:root:logged\n" * 2


def test_a_module_runs_as_with_python_m(command, tmp_path):
    (tmp_path / "package").mkdir()
    script(tmp_path / "package", "VALUE = 3", "__init__.py")
    text = """
        import multiprocessing, os, sys
        from . import VALUE
        multiprocessing.set_start_method("spawn")
        print(__name__, VALUE, os.path.basename(sys.argv[0]), sys.argv[1:], os.environ["DEVSHIM_SHARDED"])
    """
    script(tmp_path / "package", text, "__main__.py")
    assert command("run", "--sharded", "-m", "package", "-h")[:2] == (0, "__main__ 3 __main__.py ['-h'] 1\n")
    code, _, err = command("run", "-m", "absent")
    assert code == 1 and "No module named 'absent'" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("text", "expected_code", "expected_out"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit('no data')", "no data", ""),
        ("if rank == 0: time.sleep(0.2); print('report')\nsys.exit(3)", 3, "report\n"),
        ("if rank == 1: sys.exit(4)\ndevshim.barrier()", 4, ""),
        ("if rank == 1: sys.exit(5)\ntime.sleep(1000)", 5, ""),
    ],
    ids=["zero", "message", "all ranks", "others wait", "others work"],
)
def test_the_exit_code_is_the_scripts(command, tmp_path, monkeypatch, text, expected_code, expected_out):
    monkeypatch.setattr(supervisor, "_ERROR_EXIT_SECONDS", 2)
    path = script(tmp_path, f"import sys, time, devshim\nrank = devshim.rank()\n{text}")
    code, out, err = command("run", "--nprocs", 2, path)
    assert (code, out) == (expected_code, expected_out) and "Traceback" not in err


def test_a_thread_that_outlasts_the_script_is_not_stopped_in_silence(command, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_EXIT_SECONDS", 0.1)
    path = script(tmp_path, "import threading\nthreading.Timer(1000, print).start()")
    assert "threads or atexit functions still ran" in command("run", path)[2]


def test_an_exception_gives_one_traceback_of_the_scripts_own_frames(command, tmp_path):
    script(tmp_path, "class NoData(Exception): pass", "errors_next_door.py")
    text = """
        import errors_next_door
        log = open("log.txt", "a")
        log.write("so far")
        raise errors_next_door.NoData("none")
    """
    code, _, err = command("run", "--nprocs", 3, script(tmp_path, text))
    assert code == 1 and err.count("Traceback") == err.count('File "') == 1
    assert 'main.py", line 5, in <module>, on rank' in err and "errors_next_door.NoData: none" in err
    assert "so far" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected_code", "words"),
    [
        (["--help"], 0, "run a script once for each rank"),
        (["rnu"], 2, "Did you mean `devshim run`?"),
        (["main.py"], 2, "Did you mean `devshim run main.py`?"),
        (["run"], 2, "name a script"),
        (["run", "absent.py"], 2, "absent.py can't be read: No such file"),
        (["run", "."], 2, "Is a directory"),
        (["run", "a.ipynb"], 2, "is a notebook"),
        (["run", "--nprocs", "0", "main.py"], 1, "nprocs is 0"),
        (["run", "--backend", "gpu", "main.py"], 1, "Use one of: cpu, cuda, xla"),
        (["run", "main.py"], 1, "SyntaxError: '(' was never closed"),
    ],
)
def test_help_and_mistakes(command, tmp_path, arguments, expected_code, words):
    script(tmp_path, "print(")
    code, out, err = command(*arguments)
    assert code == expected_code and words in out + err and "Traceback" not in err


@pytest.mark.xla
def test_a_sharded_launch_on_xla_is_one_process_with_all_devices():
    def work(_):
        return devshim.world_size(), os.environ["DEVSHIM_SHARDED"], os.environ["CPU_NUM_DEVICES"]

    assert World("xla", 2).spawn(work, sharded=True) == [(1, "1", "2")]


JOINS = """
    import psutil, sys, torch, devshim
    assert not psutil.Process().children()
    sums = devshim.spawn(lambda rank: devshim.reduce(torch.ones(500_000), "sum")[0].item())
    addresses = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    devshim.print(sums, set(devshim.gather(list(addresses))))
    sys.exit(int(sys.argv[1]))
"""


def test_under_torchrun_it_joins_the_job(tmp_path):
    agent = torchrun("--nproc-per-node=2", "-m", "--", "devshim", "run", "--nprocs", 5, script(tmp_path, JOINS), 0)
    output = agent.communicate()[0]
    assert agent.returncode == 0 and "[2.0, 2.0] {'127.0.0.1'}" in output, output
    assert output.count("devshim: 2 ranks on cpu") == output.count("--nprocs 5 is ignored") == 1


def test_under_srun_it_joins_the_job_on_loopback(tmp_path):
    step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "NODEID": 0}
    variables = os.environ | {f"SLURM_{name}": str(value) for name, value in step.items()}
    variables |= {"MASTER_PORT": str(free_port())}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", "devshim", "run", "--backend", "cpu", script(tmp_path, JOINS), "3"],
            env=variables | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    outputs = [task.communicate()[0] for task in tasks]
    assert [task.returncode for task in tasks] == [3, 3] and outputs[0].endswith("[2.0, 2.0] {'127.0.0.1'}\n")
