"""devshim's calls into NCCL's classes, against a CUDA build of torch. They bind their arguments without a GPU."""

import pytest
import torch.distributed as dist

from support.worlds import python, script

pytestmark = pytest.mark.nccl

# Each runs in a process of its own, since a group that finds no driver may abort.
PREAMBLE = """
    import types
    from unittest import mock
    import torch, torch.distributed as dist
    from devshim._backends import RankInfo, process_groups

    gpu = torch.device("cuda", 1)
    rendezvous = types.SimpleNamespace(
        rank_info=RankInfo(0, 2, 0, 2), timeout=45, new_store=dist.HashStore, node_address=lambda: "127.0.0.1"
    )
    mock.patch.object(process_groups, "_check_each_rank_has_its_own_gpu").start()
    mock.patch.object(torch.accelerator, "device_index").start()
"""


def test_a_private_group_takes_its_arguments_and_then_looks_for_a_gpu(tmp_path):
    text = PREAMBLE + "    process_groups.ProcessGroupCommunicator(gpu, rendezvous)"
    errors = python(script(tmp_path, text), env={"CUDA_VISIBLE_DEVICES": ""}).stderr
    assert "TypeError" not in errors, errors
    assert any(words in errors for words in ("no NVIDIA driver", "no GPUs found", "No CUDA GPUs")), errors


def test_the_default_group_is_given_the_ranks_gpu(tmp_path):
    text = """
    with mock.patch.object(dist, "init_process_group", autospec=True) as init:
        process_groups.init_default_group(gpu, rendezvous)
    print(*init.call_args.args, init.call_args.kwargs["device_id"])
    """
    result = python(script(tmp_path, PREAMBLE + text))
    assert result.stdout == "cpu:gloo,cuda:nccl cuda:1\n", result.stderr


@pytest.mark.parametrize("name", ["allreduce", "allgather", "broadcast"])
def test_a_collective_has_the_signature_of_gloos_which_the_other_tests_call(name):
    assert getattr(dist.ProcessGroupNCCL, name).__doc__ == getattr(dist.ProcessGroupGloo, name).__doc__
