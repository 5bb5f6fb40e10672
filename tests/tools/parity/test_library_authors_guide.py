"""Follows docs/library-authors.md with its own code, under plain pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.xla

GUIDE = (Path(__file__).parents[3] / "docs" / "library-authors.md").read_text(encoding="utf-8")
BEFORE, STEP_1, TESTS, STEP_3 = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
NO_SHRINKING = """
from hypothesis import settings
settings.register_profile("quick", phases=["generate"])
settings.load_profile("quick")
"""


def run_its_tests(folder, *library):
    (folder / "scorer.py").write_text("\n".join(library))
    (folder / "test_scorer.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    environment = os.environ | {"DEVSHIM_BACKEND": "xla", "PYTEST_ADDOPTS": ""}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_the_first_port_fails_as_the_guide_says(tmp_path):
    (tmp_path / "conftest.py").write_text(NO_SHRINKING)
    output = run_its_tests(tmp_path, BEFORE, STEP_1)
    assert "2 failed" in output
    (quoted,) = re.findall(r"```text\n(.*?)```", GUIDE, re.DOTALL)
    assert [line for line in quoted.splitlines() if line not in output] == []


def test_the_finished_port_passes(tmp_path):
    assert re.search(r"^\d+ passed", run_its_tests(tmp_path, BEFORE, STEP_1, STEP_3), re.MULTILINE)
