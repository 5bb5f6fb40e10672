"""NCCL's rules and results on three ranks. The cases are in nccl_cases.py, and one launch runs them all."""

import json
import os
import subprocess
import sys

import pytest

from simcuda import build, nccl_cases

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]

RANKS = 3


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """For each rank, the tracebacks of the cases that failed there."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", nccl_cases.__name__, folder, str(RANKS)]
    result = subprocess.run(command, env=os.environ | build.environment(RANKS), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("case", nccl_cases.CASES)
def test_on_every_rank(failures, case):
    for rank, tracebacks in enumerate(failures):
        if case in tracebacks:
            pytest.fail(f"On rank {rank}:\n{tracebacks[case]}", pytrace=False)
