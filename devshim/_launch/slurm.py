"""Joins a Slurm job step, by describing it in torchrun's variables, from which the world is then found.

Only `devshim run` does this. Under a plain `srun python ...`, the tasks may well be independent programs.
"""

import os
import re
from collections.abc import Mapping

import torch.distributed as dist

from .._backends import LOOPBACK_ADDRESS
from .._runtime.control import rendezvous
from .._utils.errors import BackendError

# Slurm numbers its own steps from here up: a batch script, and the shell of an interactive allocation.
_FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0
# These lie below the ports that Linux gives to outgoing connections.
_PORTS = range(20_000, 32_749)

_stores: list["dist.Store"] = []  # A store serves for as long as it is referred to.


def join_job_step() -> None:
    """If `srun` started this process as one of several tasks, make it a rank of theirs."""
    variables = torchrun_variables(os.environ)
    os.environ.update(variables)
    if variables.get("RANK") == "0":
        _serve_store(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return what torchrun would have set for this task, or nothing outside a job step of several tasks."""
    # sbatch and salloc set SLURM_NTASKS and the like for a whole allocation. Only srun sets SLURM_STEP_*.
    if "SLURM_STEP_NUM_TASKS" not in environment:
        return {}
    try:
        step_id = int(environment["SLURM_STEP_ID"])
        num_tasks = int(environment["SLURM_STEP_NUM_TASKS"])
        if num_tasks == 1 or not 0 <= step_id < _FIRST_SPECIAL_STEP_ID:
            return {}
        num_local_tasks = _expand_counts(environment["SLURM_STEP_TASKS_PER_NODE"])[int(environment["SLURM_NODEID"])]
        address = LOOPBACK_ADDRESS
        if num_local_tasks < num_tasks:
            address = environment.get("MASTER_ADDR") or _first_node(environment["SLURM_STEP_NODELIST"])
        # All tasks work out the same port, and jobs or steps that share a node almost always get different ones.
        port = _PORTS[(int(environment["SLURM_JOB_ID"]) * 101 + step_id) % len(_PORTS)]
        return {
            "RANK": environment["SLURM_PROCID"],
            "WORLD_SIZE": str(num_tasks),
            "LOCAL_RANK": environment["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": str(num_local_tasks),
            "MASTER_ADDR": address,
            "MASTER_PORT": str(int(environment.get("MASTER_PORT") or port)),
        }
    except (LookupError, ValueError) as error:
        raise ValueError(
            f"This looks like a Slurm job step, but its variables can't be read: {error!r}. "
            "Pass all SLURM_ variables on to the task, or unset SLURM_STEP_NUM_TASKS to run outside the step."
        ) from None


def _expand_counts(text: str) -> list[int]:
    """Turn "2(x3),1" into [2, 2, 2, 1]."""
    counts = []
    for entry in text.split(","):
        count, _, repeats = entry.removesuffix(")").partition("(x")
        counts += [int(count)] * int(repeats or 1)
    return counts


def _first_node(node_list: str) -> str:
    """Turn "rack[2-3]-gpu[07,09-11],login" into "rack2-gpu07"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _serve_store(address: str, port: int) -> None:
    """Start the store that torch's rendezvous then shares, so that on one node it listens on loopback only."""
    try:
        if address == LOOPBACK_ADDRESS:
            _stores.append(rendezvous.serve_store(address, port))
        else:  # The node's name may resolve to another address here than on the other nodes.
            _stores.append(dist.TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True))
    except (OSError, dist.DistError) as error:
        raise BackendError(f"Rank 0 can't listen on port {port}: {error}. Set MASTER_PORT to a free one.") from None
