"""Slurm's variables, as the manual page of srun defines them."""

import pytest

from devshim._launch.slurm import torchrun_variables

ALLOCATION = {"SLURM_JOB_ID": "4242", "SLURM_NTASKS": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = ALLOCATION | {
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "gpu[08-10],spare",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_NODEID": "0",
}


@pytest.mark.parametrize(
    "environment",
    [{}, ALLOCATION, STEP | {"SLURM_STEP_NUM_TASKS": "1"}, STEP | {"SLURM_STEP_ID": "4294967290"}],
    ids=["no slurm", "batch script", "one task", "interactive shell"],
)
def test_there_is_no_job_to_join(environment):
    assert torchrun_variables(environment) == {}


def test_tasks_on_unequal_nodes_agree_on_where_to_meet():
    sixth = torchrun_variables(STEP | {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"})
    last = torchrun_variables(STEP | {"SLURM_PROCID": "6", "SLURM_NODEID": "3"})
    common = {"WORLD_SIZE": "7", "MASTER_ADDR": "gpu08", "MASTER_PORT": last["MASTER_PORT"]}
    assert sixth == common | {"RANK": "5", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert last == common | {"RANK": "6", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    for other in ({"SLURM_STEP_ID": "2"}, {"SLURM_JOB_ID": "4243"}):
        assert torchrun_variables(STEP | other)["MASTER_PORT"] != last["MASTER_PORT"]


@pytest.mark.parametrize(
    ("node_list", "first"),
    [("a,b", "a"), ("a,b[1-2]", "a"), ("n[9,11-12],m", "n9"), ("r[2-3]-n[007,009]-ib,x[1-2]", "r2-n007-ib")],
)
def test_compressed_node_lists(node_list, first):
    assert torchrun_variables(STEP | {"SLURM_STEP_NODELIST": node_list})["MASTER_ADDR"] == first


def test_the_users_address_and_port_come_first():
    chosen = {"MASTER_ADDR": "gpu08-ib", "MASTER_PORT": "1234"}
    assert chosen.items() <= torchrun_variables(STEP | chosen).items()


def test_a_variable_that_is_missing_is_named():
    with pytest.raises(ValueError, match="SLURM_STEP_ID"):
        torchrun_variables({"SLURM_STEP_NUM_TASKS": "2"})
