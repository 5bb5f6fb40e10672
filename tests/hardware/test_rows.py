"""The rows say "ran" only for tests that all passed on real devices."""

import textwrap
from collections import Counter
from pathlib import Path

import pytest

from . import recorder, rows
from support.worlds import python


@pytest.mark.parametrize(
    ("counts", "is_simulated", "status"),
    [
        ({"passed": 2, "skipped": 1}, False, "ran"),
        ({"passed": 2}, True, "simulated"),
        ({"skipped": 2}, False, "not run"),
        ({"passed": 2, "not reached": 1}, False, "UNFINISHED"),
        ({"passed": 2, "failed": 1}, True, "FAILED"),
    ],
)
def test_the_status(counts, is_simulated, status):
    assert rows.status(Counter(counts), is_simulated) == status


def test_a_run_that_dies_is_counted_and_a_missing_package_is_no_failure(tmp_path):
    text = """
        import os, pytest
        pytestmark = pytest.mark.cuda

        def test_passes(): pass
        def test_lacks_a_package(): raise ModuleNotFoundError("No module named 'nbformat'")
        @pytest.mark.cuda(gpus=2)
        def test_fails(): assert False
        def test_dies(): os._exit(1)
    """
    (tmp_path / "test_a.py").write_text(textwrap.dedent(text))
    (tmp_path / "test_b.py").write_text("raise ModuleNotFoundError('No module named nbformat')")
    variables = {
        recorder.FILE_VARIABLE: str(tmp_path / "outcomes"),
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    python("-m", "pytest", "-p", "hardware.recorder", cwd=tmp_path, env=variables)
    assert rows.read_outcomes((tmp_path / "outcomes").read_text().splitlines()) == {
        "one GPU": {"passed": 1, "skipped": 1, "not reached": 1},
        "several GPUs": {"failed": 1},
    }
