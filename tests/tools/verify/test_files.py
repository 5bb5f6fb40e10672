"""`verify` leaves the user's files alone. Each test plants some, and compares the whole tree before and after."""

import logging
import os
import shutil
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import devshim
from devshim._cli.verify import main

from support.worlds import wait_until

pytestmark = pytest.mark.needs("numpy")

PLANTED = ("out/epoch-7/model.pt", "out/epoch-8/model.pt", "last.pt", "last.bak", "model.pt", "results.csv", "plot.png")
TRAIN = """
import glob, os, shutil, signal, subprocess, sys, time
from pathlib import Path
import torch, devshim

model = devshim.replicate(torch.nn.Linear(4, 1))
state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), "epoch": 0}

def epochs():
    for epoch in range(state["epoch"], 4):
        model.zero_grad()
        devshim.backward(model(devshim.split(torch.arange(12.0).view(3, 4) / 9 + epoch)).square().mean())
        state["optimizer"].step()
        state["epoch"] = epoch + 1
        yield epoch

def train():
    for _ in epochs():
        pass
"""
PROGRAMS = {
    "removes older folders": """
        if found := glob.glob("out/epoch-*"):
            devshim.load(max(found) + "/model.pt", into=state)
        for epoch in epochs():
            devshim.save(state, f"out/epoch-{epoch}/model.pt")
            for old in sorted(glob.glob("out/epoch-*"))[:-1]:
                shutil.rmtree(old)
    """,
    "starts with rmtree": """
        assert os.path.exists("out/epoch-7/model.pt"), "Each run starts from the user's files."
        shutil.rmtree("out")
        os.mkdir("out")
        assert not os.listdir("out")
        train()
    """,
    "keeps a backup": """
        devshim.load("last.pt", into=state, missing_ok=True)
        for epoch in epochs():
            devshim.save(state, "new.pt")
            if os.path.exists("last.pt"):
                os.rename("last.pt", "last.bak")
            os.rename("new.pt", "last.pt")
    """,
    "writes its results": """
        train()
        torch.save(model.state_dict(), "model.pt")
        assert torch.load("model.pt").keys() == {"weight", "bias"}
        with open("results.csv", "a") as file:
            file.write("1,2")
        assert Path("results.csv").read_text() == "The user's results.csv1,2"
        os.truncate("last.pt", 0)
        os.chmod("last.bak", 0o600)
        subprocess.run("echo other > plot.png && rm -r out", shell=True, check=True)
    """,
}


def read_tree(folder):
    """Each entry's mode, time of change and contents."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my, project"
    for parent in (folder, tmp_path / "elsewhere"):
        for name in PLANTED:
            (parent / name).parent.mkdir(parents=True, exist_ok=True)
            (parent / name).write_text(f"The user's {name}")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.path", [*sys.path])
    return folder


@pytest.fixture
def verify(project, capsys):
    def verify(script, nprocs=1):
        (project / "train.py").write_text(TRAIN + textwrap.dedent(script))
        before = read_tree(project.parent)
        exit_code = main(["--backend", "cpu", "--steps", "6", "--nprocs", str(nprocs), "train.py"])
        assert read_tree(project.parent) == before
        return exit_code, capsys.readouterr().out

    return verify


def refuse(*_):
    raise PermissionError("This system doesn't allow that.")


@pytest.fixture
def without_namespaces(monkeypatch):
    """As in a container, or on macOS."""
    monkeypatch.setattr("devshim._tools.verify.sandbox.overlay.enter", refuse)


@pytest.fixture
def with_namespaces():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this system can't make mount namespaces")


@pytest.fixture(params=["with_namespaces", "without_namespaces"])
def any_system(request):
    request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_as_usual_and_changes_nothing(verify, any_system, name):
    exit_code, report = verify(PROGRAMS[name])
    assert exit_code == 0, report
    assert ("from the save at train.py" in report) == ("devshim.load" in PROGRAMS[name]), report


@pytest.mark.needs("safetensors")
@pytest.mark.parametrize(
    "write",
    [
        "torch.save({}, path)",
        "from safetensors.torch import save_file; save_file({}, path)",
        "open(path, 'w').close()",
        "os.remove(path)",
    ],
    ids=["torch", "safetensors", "open", "remove"],
)
def test_a_write_by_absolute_path_is_redirected_or_refused_and_named(verify, project, any_system, request, write):
    exit_code, report = verify(f"train()\npath = {str(project.parent / 'elsewhere/model.pt')!r}\n{write}")
    if "with_namespaces" in request.node.name:
        assert exit_code == 0, report
    else:
        assert exit_code == 1 and "train.py:22" in report and "verify refuses a write" in report, report


def test_checkpoints_outside_the_folder_and_at_urls_are_resumed_from_the_runs_own(verify, project, any_system):
    elsewhere = project.parent / "elsewhere"
    script = f"""
        devshim.load("{elsewhere}/last.pt", into={{"model": model}}, missing_ok=True)
        devshim.load("local://{elsewhere}/model.pt", into=state, missing_ok=True)
        for epoch in epochs():
            devshim.save({{"model": model}}, "{elsewhere}/last.pt")
            devshim.save(state, "local://{elsewhere}/model.pt")
    """
    exit_code, report = verify(script, nprocs=2)
    assert exit_code == 0 and "Resumed on" in report, report


def test_a_rank_that_is_killed_in_a_write(verify, any_system):
    script = """
        train()
        with open("model.pt", "w") as file:
            os.remove("last.pt")
            os.kill(os.getpid(), signal.SIGKILL)
    """
    exit_code, report = verify(script)
    assert exit_code == 1 and "SIGKILL" in report


def test_a_large_dataset_is_read_in_place(verify, project, any_system):
    (project / "images").mkdir()
    for number in range(1100):
        (project / "images" / f"{number}.jpg").write_bytes(bytes(10_000))
    (project / "tokens.bin").write_bytes(bytes(20 << 20))
    script = """
        from devshim._runtime.hooks import TOOL_HOOKS
        assert len(os.listdir("images")) == 1100 and len(Path("tokens.bin").read_bytes()) == 20 << 20
        assert Path("../elsewhere/last.pt").read_text() == "The user's last.pt"
        scratch = TOOL_HOOKS.after_save.__self__._sandbox.scratch
        names = {name for folder, _, names in os.walk(scratch) for name in names if not Path(folder, name).is_symlink()}
        assert not names & {"7.jpg", "tokens.bin"}
        train()
    """
    exit_code, report = verify(script)
    assert exit_code == 0, report


def test_a_module_that_writes_when_it_is_imported_and_a_log_of_the_callers(project, any_system, monkeypatch):
    (project / "helpers.py").write_text("open('results.csv', 'w').close()\nclass Diverged(Exception): pass")
    monkeypatch.syspath_prepend(project)
    logger = logging.getLogger("planted")
    monkeypatch.setattr(logger, "handlers", [logging.FileHandler(project / "last.bak", delay=True)])

    def train(rank):
        import helpers

        logging.getLogger("planted").error("started")
        raise helpers.Diverged("the loss is NaN")

    before = read_tree(project)
    [finding] = devshim.verify(train, backends=["cpu"]).findings
    assert "Diverged: the loss is NaN" in finding and read_tree(project) == before


def test_where_nothing_can_protect_the_files_nothing_runs(project, without_namespaces, monkeypatch):
    monkeypatch.setattr("devshim._tools.verify.sandbox.read_only.confine_writes", refuse)
    with pytest.raises(devshim.DevshimError, match="keep it from changing your files"):
        devshim.verify(lambda rank: os.remove("last.pt"))
    assert (project / "last.pt").exists()


def command(*prefix):
    return [*prefix, sys.executable, "-m", "devshim", "verify", "--backend=cpu", "--nprocs=1", "train.py"]


def test_verify_itself_is_killed(project, tmp_path_factory):
    script = "shutil.rmtree('out'); torch.save({}, 'model.pt'); os.execlp('sleep', 'sleep', '100')"
    (project / "train.py").write_text(TRAIN + script)
    before = read_tree(project)
    with subprocess.Popen(command(), env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("scratch"))}) as program:
        wait_until(lambda: any(each.name() == "sleep" for each in psutil.Process(program.pid).children(recursive=True)))
        program.kill()
    time.sleep(0.2)
    assert read_tree(project) == before


# Each starts in a namespace of its own. The folder "data" becomes a mount point, as a container's volume is.
SYSTEMS = {
    "an ordinary user": "exec setpriv --bounding-set=-sys_admin --inh-caps=-all",
    "a container's disk": "mount -t overlay none $TMPDIR -o userxattr,lowerdir=$1/a,upperdir=$1/b,workdir=$1/c && exec",
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_mount_inside_the_folder(project, with_namespaces, tmp_path_factory, system):
    layers, scratch = tmp_path_factory.mktemp("layers"), tmp_path_factory.mktemp("scratch")
    for folder in (layers / "a", layers / "b", layers / "c", project / "data"):
        folder.mkdir()
    script = PROGRAMS["writes its results"].replace(" && rm -r out", " && rm -r out/* data/last.pt")
    script += f"    torch.save({{}}, '{project.parent}/elsewhere/model.pt')"
    (project / "train.py").write_text(TRAIN + textwrap.dedent(script))
    before = read_tree(project.parent)
    setup = f'mount --bind ../elsewhere data && {SYSTEMS[system]} "${{@:2}}"'
    prefix = ["unshare", "--map-root-user", "--mount", "bash", "-c", setup, "bash", layers]
    result = subprocess.run(command(*prefix), env=os.environ | {"TMPDIR": str(scratch)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert read_tree(project.parent) == before
