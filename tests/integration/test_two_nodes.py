"""Two torchrun agents that reach each other only over a network, so the control channel has to use TCP."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.resumable import train
from support.worlds import on, script, torchrun

TESTS = Path(__file__).parents[1]


def run_on_two_nodes(first_command, second_command):
    command = ["unshare", "--map-root-user", "--net", "sh", TESTS / "support" / "two_nodes.sh"]
    variables = os.environ | {"DEVSHIM_BACKEND": "cpu"}
    variables.pop("GLOO_SOCKET_IFNAME", None)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": variables}
    return subprocess.run([*command, first_command, second_command], **options)


@pytest.fixture(scope="module")
def two_nodes():
    try:
        trial = run_on_two_nodes("true", "true")
    except FileNotFoundError as error:
        pytest.skip(f"this system has no {error.filename}")
    if trial.returncode != 0:
        pytest.skip(f"this system can't make network namespaces: {trial.stdout.strip()}")

    def run(first_node_address, *program):
        def agent(node_rank, address):
            options = ["--nnodes=2", f"--node-rank={node_rank}", f"--master-addr={address}", "--master-port=29500"]
            return shlex.join([sys.executable, "-m", "torch.distributed.run", *options, *map(str, program)])

        return run_on_two_nodes(agent(0, first_node_address), agent(1, "10.0.0.1"))

    return run


TRAINS = f"""
    import sys, torch, devshim
    sys.path.append({str(TESTS)!r})
    from support.resumable import train

    def work(rank, folder):
        try:
            devshim.reduce(torch.ones(1 + rank))
        except devshim.MismatchError as error:
            return str(error), train(rank, folder + "/run.pt", 0, 6)[0]

    devshim.save(devshim.spawn(work, (sys.argv[1],), timeout=60), sys.argv[1] + "/results.pt")
"""


@on("cpu2")
@pytest.mark.parametrize("first_node_address", ["10.0.0.1", "localhost", "node1"])
def test_two_nodes_give_one_nodes_answer_and_errors(two_nodes, ranks, tmp_path, first_node_address):
    outcome = two_nodes(first_node_address, script(tmp_path, TRAINS), tmp_path)
    assert outcome.returncode == 0, outcome.stdout
    expected = ranks.run(train, tmp_path / "never.pt")
    for (message, weights), (expected_weights, *_) in zip(torch.load(tmp_path / "results.pt"), expected, strict=True):
        assert "(1,)" in message and "(2,)" in message
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


SUMS_THROUGH_GLOO = """
    import torch, devshim
    total = torch.tensor(devshim.rank() + 1)
    torch.distributed.all_reduce(total)
    devshim.print("ranks", devshim.gather(devshim.rank()), "sum", total.item())
"""


def test_a_slurm_job_step_on_two_nodes(two_nodes, tmp_path):
    path = script(tmp_path, SUMS_THROUGH_GLOO)
    step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0"
    step += " SLURM_STEP_NODELIST='node[1-2]' SLURM_STEP_TASKS_PER_NODE='1(x2)'"
    command = shlex.join([sys.executable, "-m", "devshim", "run", str(path)])
    outcome = run_on_two_nodes(*(f"{step} SLURM_NODEID={node} SLURM_PROCID={node} {command}" for node in range(2)))
    assert outcome.returncode == 0 and "ranks [0, 1] sum 3\n" in outcome.stdout, outcome.stdout


def test_on_one_node_torchruns_ranks_listen_on_loopback_only(tmp_path):
    text = """
        import psutil, torch, devshim
        devshim.reduce(torch.ones(500_000))
        addresses = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
        devshim.print("listening on", sorted(set(devshim.gather(list(addresses)))))
    """
    output = torchrun("--nproc-per-node=2", script(tmp_path, text)).communicate()[0]
    assert "listening on ['127.0.0.1']" in output, output
