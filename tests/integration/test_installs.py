"""The package as a user gets it, outside the checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.worlds import script

pytestmark = [pytest.mark.package, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]
USER = """
    import torch
    from typing_extensions import assert_type

    import devshim
    import devshim.testing

    def work(rank: int) -> float:
        assert_type(devshim.to_device({"x": torch.ones(1)}), dict[str, torch.Tensor])
        assert_type(devshim.replicate(torch.nn.Linear(1, 1)), torch.nn.Linear)
        with devshim.check():
            return devshim.reduce(float(rank))

    print(assert_type(devshim.spawn(work, nprocs=2, backend="cpu"), list[float]), devshim.__file__)
"""
PLAIN_SCRIPT = """
    import torch
    from torch.utils.data import DataLoader

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in DataLoader(torch.linspace(0, 1, 14).view(14, 1), batch_size=7):
        optimizer.zero_grad()
        loss = model(x.cuda()).square().mean()
        loss.backward()
        optimizer.step()
"""


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_two_ranks_is_typed_and_has_the_command(tmp_path, source):
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "torch==2.13.0", requirement)
    assert run(python, script(tmp_path, USER), cwd=tmp_path).startswith(f"[0.5, 0.5] {tmp_path}")
    mypy = Path(sysconfig.get_path("scripts"), "mypy")
    assert "Success" in run(mypy, "--strict", "--python-executable", python, "main.py", cwd=tmp_path)

    command = python.with_name("devshim")
    assert "devshim chooses" in run(command, cwd=tmp_path)
    script(tmp_path, PLAIN_SCRIPT, "train.py")
    refused = subprocess.run([command, "migrate", "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode != 0 and "pip install" in refused.stderr and "Traceback" not in refused.stderr
    run(python, "-m", "pip", "install", "devshim[migrate]")  # devshim is there, so this adds only the extra.
    run(command, "migrate", "--write", "train.py", cwd=tmp_path)
    assert "devshim.backward(loss)" in (tmp_path / "train.py").read_text()
    run(command, "run", "--nprocs=2", "--backend=cpu", "train.py", cwd=tmp_path)
    run(command, "verify", "train.py", cwd=tmp_path)
