"""What belongs to a process: its contexts, its forks, and getting the simulator in the first place."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from simcuda import build

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]

# One interpreter answers every question, since importing torch is most of the time.
PROGRAM = """
import os, sitecustomize, simcuda, torch

def in_a_fork():
    if os.fork() == 0:
        try:
            print(torch.ones(1, device="cuda").item(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

def say(topic, *answer):
    print(topic, *answer, sep=": ", end="\\n" if answer else ": ", flush=True)

say("sitecustomize", sitecustomize.OWNER)
say("devices", torch.cuda.device_count())
say("driver after counting", simcuda.driver_has_started())
say("fork after counting")
in_a_fork()
torch.cuda.is_available()
say("driver after is_available", simcuda.driver_has_started())
say("fork after is_available")
in_a_fork()
say("contexts at first", simcuda.contexts())
weight = torch.ones(1, device="cuda:1", requires_grad=True)
(weight * 2).sum().backward()
say("contexts after training", simcuda.contexts())
torch.ones(1).pin_memory()
say("contexts after pinning", simcuda.contexts())
say("fork after training")
in_a_fork()
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """What a child says that has its own folder, PYTHONPATH and sitecustomize, and sees two of three GPUs."""
    folder = tmp_path_factory.mktemp("child")
    (folder / "sitecustomize.py").write_text("OWNER = 'the child'")
    variables = os.environ | build.environment(3) | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": "2,0"}
    variables.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(line.split(": ", 1) for line in result.stdout.splitlines())


def test_a_child_with_its_own_path_has_gpus_and_keeps_its_sitecustomize(answers):
    assert answers["devices"] == "2"
    assert answers["sitecustomize"] == "the child"


def test_a_fork_works_until_the_driver_starts(answers):
    assert answers["driver after counting"] == "False"
    assert answers["fork after counting"] == "1.0"
    assert answers["driver after is_available"] == "True"
    assert "Cannot re-initialize CUDA in forked subprocess" in answers["fork after is_available"]
    assert "Cannot re-initialize CUDA in forked subprocess" in answers["fork after training"]


def test_contexts_open_only_on_the_devices_in_use(answers):
    assert answers["contexts at first"] == "[]"
    assert answers["contexts after training"] == "[1]"
    assert answers["contexts after pinning"] == "[0, 1]"


def test_only_a_build_needs_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(build.BuildError, match=r"needs g\+\+.*apt install g\+\+"):
        build.environment(cache=tmp_path)
    assert Path(build.environment()["SIMCUDA_LIBRARY"]).exists()


def test_a_cuda_build_of_torch_is_refused(monkeypatch, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.13.0+cu130'\ncuda = '13.0'")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(build.BuildError, match=r"needs a CPU build of torch, but 2\.13\.0\+cu130.*ends in \+cpu"):
        build.environment(cache=tmp_path)


def test_the_command_passes_on_devices_and_exit_code_without_importing_torch():
    code = "import os, sys; sys.exit(int(os.environ['SIMCUDA_DEVICES']))"
    command = [sys.executable, "-X", "importtime", Path(__file__).parent, "--devices", "5", "python", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 5
    assert "torch" not in result.stderr


@pytest.mark.parametrize(("ci", "exit_code"), [("", 0), ("true", 1)])
def test_without_a_compiler_an_optional_command_says_so_and_fails_only_in_ci(tmp_path, ci, exit_code):
    variables = os.environ | {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "CI": ci}
    command = [sys.executable, Path(__file__).parent, "--optional", "pytest"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == exit_code
    assert "needs g++" in result.stdout + result.stderr
