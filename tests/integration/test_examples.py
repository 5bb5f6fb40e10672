import re
import runpy
import sys
from pathlib import Path

import pytest

from support.worlds import on

DIGITS = Path(__file__).parents[2] / "examples" / "digits.py"


@pytest.fixture
def digits(monkeypatch, capsys):
    """Runs the script in this process, whose fork server has imported torch already."""

    def digits(world, *options):
        arguments = [DIGITS, "--backend", world.backend, "--nprocs", world.size, *options]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(str(DIGITS), run_name="__main__")
        return capsys.readouterr().out

    return digits


@on("cpu2 cpu3 xla2 cuda1")
@pytest.mark.needs("sklearn")
def test_digits_resumes_and_reaches_the_one_rank_accuracy(digits, world, tmp_path):
    one_rank = world._replace(backend="cpu", size=1)
    digits(one_rank, "--epochs", 5, "--checkpoint", tmp_path / "run.pt")
    resumed = digits(world, "--epochs", 10, "--checkpoint", tmp_path / "run.pt")
    (accuracy,) = re.findall(r"test accuracy: (.*)%", resumed)
    assert "after epoch 5" in resumed and float(accuracy) >= 96
    assert digits(one_rank, "--epochs", 10).endswith(f"{accuracy}%\n")
