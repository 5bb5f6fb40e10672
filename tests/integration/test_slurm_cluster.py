"""The manual's batch script on a real Slurm, whose two nodes are namespaces that end with the test.

It needs root, and Debian's slurmctld, slurmd and slurm-client.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.worlds import script, wait_until

TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.timeout(600)

CONFIGURATION = """
    ClusterName=test
    SlurmctldHost=node1(10.0.0.1)
    SlurmUser=root
    AuthType=auth/none
    CredType=cred/none
    AuthInfo=cred_expire=5
    ProctrackType=proctrack/linuxproc
    SelectType=select/linear
    SchedulerParameters=sched_interval=1,batch_sched_delay=0
    SlurmdParameters=config_overrides
    KillWait=5
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool-%n
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/%n.pid
    NodeName=node1 NodeAddr=10.0.0.1 CPUs=1
    NodeName=node2 NodeAddr=10.0.0.2 CPUs=1
    PartitionName=all Nodes=ALL Default=YES
"""

# The first run goes on until it is stopped. The second finishes two steps later.
TRAINS = """
    import os, pathlib, signal, time, torch, devshim

    model = devshim.replicate(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    state = {"model": model, "step": 0}
    devshim.load("run.pt", into=state, missing_ok=True)
    first_step = state["step"]
    while not first_step or state["step"] < first_step + 2:
        optimizer.zero_grad()
        devshim.backward(-model(torch.tensor([1.0 + 2 * devshim.rank()])).mean())
        optimizer.step()
        state["step"] += 1
        devshim.save(state, "run.pt", every=3600, on_signal=True)
        pathlib.Path("training").touch()
        if devshim.broadcast(os.path.exists("crash")):
            # As before the first save. Slurm ends the busy rank with SIGTERM, and srun then exits with 143.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep([100, 1][devshim.rank()])
            raise ValueError("a fault of the program")
        time.sleep(0.2)
    devshim.save(state | {"first_step": first_step}, "final.pt")
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Gives a function that runs a command on the first node."""
    if os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch"])):
        pytest.skip("needs root and Slurm")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder).replace("    ", ""))
    launcher = folder / "devshim"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m devshim "$@"\n')
    launcher.chmod(0o755)
    variables = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "DEVSHIM_BACKEND": "cpu",
    }
    variables.pop("GLOO_SOCKET_IFNAME", None)
    namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    nodes = ["sh", TESTS / "support" / "two_nodes.sh", "slurmctld && exec slurmd -D", "exec slurmd -D"]
    cluster = subprocess.Popen([*namespaces, *nodes], env=variables)

    def run(*command, cwd=None):
        in_network = ["nsenter", f"--target={cluster.pid}", "--net", *command]
        return subprocess.run(in_network, env=variables, cwd=cwd, capture_output=True, text=True).stdout.strip()

    try:
        wait_until(lambda: (folder / "node1.pid").exists())  # Only then is `run` sure to be in the namespace.
        wait_until(lambda: run("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        yield run
    finally:
        cluster.kill()
        cluster.wait()


@pytest.fixture
def job(slurm, tmp_path):
    """The id of a job that is training."""
    manual = (TESTS.parent / "docs" / "launching.md").read_text(encoding="utf-8")
    text = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "job.sh").write_text(text.replace("--ntasks-per-node=8 --gpus-per-node=8", "--ntasks-per-node=1"))
    script(tmp_path, TRAINS).rename(tmp_path / "train.py")
    job = slurm("sbatch", "--parsable", "--output=log", "job.sh", cwd=tmp_path)
    wait_until((tmp_path / "training").exists, seconds=120)
    yield job
    slurm("scancel", job)


def outcome(slurm, job):
    """Wait until the job has ended or been requeued. Return its state and its number of restarts."""
    fields = dict(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "job", job)))
    return None if fields["JobState"] in ("RUNNING", "COMPLETING") else (fields["JobState"], int(fields["Restarts"]))


def test_near_the_time_limit_the_job_saves_is_requeued_and_finishes(slurm, job, tmp_path):
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    assert wait_until(lambda: outcome(slurm, job), seconds=120) == ("PENDING", 1)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    saved_step = torch.load(tmp_path / "run.pt")["step"]
    wait_until((tmp_path / "final.pt").exists, seconds=240)
    assert wait_until(lambda: outcome(slurm, job)) == ("COMPLETED", 1)
    final = torch.load(tmp_path / "final.pt")
    assert final["first_step"] == saved_step
    assert final["model"]["weight"].item() == 2 * (saved_step + 2)  # Each step adds the mean of 1 and 3.


def test_a_crash_is_not_requeued(slurm, job, tmp_path):
    (tmp_path / "crash").touch()
    assert wait_until(lambda: outcome(slurm, job)) == ("FAILED", 0)
    assert "a fault of the program" in (tmp_path / "log").read_text()


def test_a_cancelled_job_is_not_requeued(slurm, job):
    slurm("scancel", job)
    assert wait_until(lambda: outcome(slurm, job)) == ("CANCELLED", 0)
