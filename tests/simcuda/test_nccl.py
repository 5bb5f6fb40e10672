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
    """For each rank, the traceback of each case, or None if it passed there."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", nccl_cases.__name__, folder, str(RANKS)]
    result = subprocess.run(command, env=os.environ | build.environment(RANKS), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("case", nccl_cases.CASES)
def test_on_every_rank(failures, case):
    for rank, tracebacks in enumerate(failures):
        assert tracebacks[case] is None, f"On rank {rank}:\n{tracebacks[case]}"


# This program binds its group to a device, which makes NCCL connect at once.
BOUND_RANK = """
import os, pathlib, sys, simcuda, torch, torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
ones = torch.ones(1, device=device)
dist.all_reduce(ones)
dist.barrier()
pathlib.Path(sys.argv[1], os.environ["RANK"]).write_text(f"{ones.item()} on {simcuda.contexts()}")
dist.destroy_process_group()
"""


def test_torchrun_gives_each_rank_its_gpu(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(BOUND_RANK)
    options = ["--nproc-per-node=gpu", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, program, tmp_path]
    result = subprocess.run(command, env=os.environ | build.environment(2), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [(tmp_path / str(rank)).read_text() for rank in range(2)] == ["2.0 on [0]", "2.0 on [1]"]
