"""Follows docs/library-authors.md with its own code, under plain pytest."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from support.worlds import on

GUIDE = (Path(__file__).parents[3] / "docs" / "library-authors.md").read_text(encoding="utf-8")
TRAINER, DEVICES, USER, TESTS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
NO_SHRINKING = """
from hypothesis import settings
settings.register_profile("quick", phases=["generate"])
settings.load_profile("quick")
"""


def original_trainer():
    """Undoes the port, as its marks say."""
    lines = []
    for line in TRAINER.splitlines():
        code, _, was = line.partition("  # was: ")
        if "with solo()" in line:
            lines.append("        if True:")
        elif was:
            lines.append(re.match(r" *(\S+ = )?", code)[0] + was)
        elif not line.endswith("# new"):
            lines.append(line)
    return "\n".join(lines)


def run_users_script(rank, trainer, dropout, hidden=()):
    modules = {name: types.ModuleType(name) for name in ("devices", "trainer", "train")}
    saved = {name: sys.modules[name] for name in hidden}
    sys.modules.update(modules | dict.fromkeys(hidden))
    try:
        for module, source in zip(modules.values(), (DEVICES, trainer, USER)):
            exec(source, vars(module))
    finally:
        sys.modules.update(saved)
        for name in modules:
            del sys.modules[name]
    return modules["train"].main(rank, dropout)


@pytest.mark.parametrize("hidden", [(), ("devshim",)], ids=["with devshim", "without it"])
def test_on_one_device_the_trainers_results_do_not_change_at_all(hidden):
    assert "devices" not in original_trainer()
    with mock.patch.dict(os.environ, DEVSHIM_BACKEND="cpu"):
        ported = run_users_script(0, TRAINER, 0.3, hidden)
    torch.testing.assert_close(ported, run_users_script(0, original_trainer(), 0.3), rtol=0, atol=0)


@on("cpu3 xla2 cuda2")
def test_on_several_ranks_they_are_the_same_up_to_rounding(ranks):
    expected = run_users_script(0, original_trainer(), 0.0)
    assert 0 < expected[0][0] < 19  # It stops early.
    torch.testing.assert_close(ranks.run(run_users_script, TRAINER, 0.0), [expected] * ranks.size, rtol=0, atol=1e-4)


def run_its_tests(folder, tests):
    (folder / "test_model.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    environment = os.environ | {"DEVSHIM_BACKEND": "xla", "PYTEST_ADDOPTS": ""}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


@pytest.mark.xla
def test_a_faulty_model_fails_as_the_guide_says(tmp_path):
    (tmp_path / "conftest.py").write_text(NO_SHRINKING)
    output = run_its_tests(tmp_path, TESTS.replace("nn.Tanh", "nn.ELU").replace("-length % 8", "0"))
    assert "2 failed" in output
    (quoted,) = re.findall(r"```text\n(.*?)```", GUIDE, re.DOTALL)
    assert [line for line in quoted.splitlines() if line not in output] == []


@pytest.mark.xla
def test_the_guides_tests_pass(tmp_path):
    assert re.search(r"^\d+ passed", run_its_tests(tmp_path, TESTS), re.MULTILINE)
