"""From launch to resume, on a stand-in that keeps TorchTPU's rules."""

import json
import os
from pathlib import Path

import pytest

from support.worlds import python, script

PROGRAM = """
    import json, os, torch, devshim
    import torch.distributed as dist
    from devshim._backends import select_backend, xla

    def draw():
        return torch.rand(1, generator=torch.tpu.default_generators[devshim.device().index]).item()

    def work(rank):
        state = {"rng": devshim.seed(0)}
        draw()
        devshim.save(state, "run.pt")
        unbroken = draw()
        devshim.seed(1)
        devshim.load("run.pt", into=state)
        return str(devshim.device()), dist.get_backend_config(), dist.get_rank(), draw() == unbroken

    def refusal(**options):
        try:
            devshim.spawn(work, **options)
        except (ValueError, devshim.BackendError) as error:
            return str(error)

    xla.has_tpu = lambda: True  # torch_xla and libtpu are installed too, but don't suit this torch.
    answers = {"backend": select_backend().backend.name, "ranks": devshim.spawn(work), "three": refusal(nprocs=3)}
    os.environ["TORCH_TPU_SLICEBUILDER_ADDRESSES"] = "localhost:1,localhost:2"
    answers["set up for two"] = refusal()
    os.environ["TPU_WORKER_HOSTNAMES"] = "first,second"
    answers["two hosts"] = refusal()
    devshim.device()
    answers["held"] = refusal()
    print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch_tpu")
    path = [str(Path(__file__).parents[1] / "support" / "torch_tpu"), os.environ.get("PYTHONPATH", "")]
    result = python(script(folder, PROGRAM), cwd=folder, env={"PYTHONPATH": os.pathsep.join(path)})
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def test_each_chip_gets_a_rank_that_resumes_its_generator(outcome):
    answers, stderr = outcome
    assert answers["backend"] == "tpu"
    assert answers["ranks"] == [[f"tpu:{rank}", "cpu:gloo,tpu:tpu_dist", rank, True] for rank in range(4)]
    assert "barrier" not in stderr


@pytest.mark.parametrize(
    ("case", "cure"),
    [("three", "Leave it out"), ("set up for two", "Pass 2"), ("two hosts", "torchrun"), ("held", "Restart Python")],
)
def test_a_launch_that_would_hang_is_refused(outcome, case, cure):
    assert cure in outcome[0][case]
