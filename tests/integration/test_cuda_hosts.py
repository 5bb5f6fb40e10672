"""Which GPU each rank takes and touches, under another launcher and inside another program."""

import json
import os
from pathlib import Path

import pytest

from support.worlds import python, script, torchrun

pytestmark = pytest.mark.cuda(gpus=3)
VARIABLES = {
    "DEVSHIM_BACKEND": "",
    "PYTHONPATH": os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[1])]),
}


@pytest.fixture(scope="module")
def answers():
    result = python(Path(__file__).with_name("cuda_hosts.py"), env=VARIABLES)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('["')]
    return {(host, rank): answer for host, rank, answer in rows}


@pytest.mark.parametrize(
    ("host", "devices", "current_devices"),
    [
        ("chose cuda:0 on each node", [0, 0], [0, 0]),
        ("only moved its tensors", [2, 0], [0, 0]),
        ("chose nothing", [0, 1], [0, 0]),
        ("chose other devices", [1, 2], [1, 2]),
        ("bound its group", [1, 0], [0, 0]),
        ("shows each rank one GPU", [0, 0], [0, 0]),
        ("makes its group later", [0, 1], [0, 1]),
    ],
)
def test_a_rank_takes_the_hosts_gpu_and_touches_no_other(answers, host, devices, current_devices):
    expected = [{"device": i, "current": current, "contexts": [i]} for i, current in zip(devices, current_devices)]
    assert [answers[host, 0], answers[host, 1]] == expected


def test_asking_for_the_rank_starts_no_gpu(answers):
    assert answers["only asks for its rank", 1] == {"contexts": [], "started": False}


@pytest.mark.parametrize("host", ["has one GPU", "has one GPU and a group"])
def test_two_ranks_on_one_gpu_hear_why_and_what_to_do(answers, host):
    for rank in range(2):
        message = answers[host, rank]["error"]
        assert message.startswith("BackendError: Ranks 0 and 1 use the same GPU") and "DEVSHIM_BACKEND=cpu" in message


def test_under_torchrun_leftover_cuda_calls_and_pinned_memory_use_the_ranks_gpu(tmp_path):
    text = """
        import torch, devshim
        from support.devices import gpus_with_a_context

        data = torch.utils.data.DataLoader(torch.arange(6.0), 4, num_workers=1, pin_memory=True)
        total = sum(devshim.reduce(batch.sum() * torch.ones(()).cuda(), "sum") for batch in devshim.loader(data))
        results = devshim.spawn(lambda rank: (total.item(), gpus_with_a_context()))
        devshim.print(f"results: {results}")
    """
    agent = torchrun("--nproc-per-node=2", script(tmp_path, text), env=VARIABLES)
    output = agent.communicate()[0]
    assert agent.returncode == 0 and "results: [(15.0, [0]), (15.0, [1])]" in output, output
