"""devshim's calls into NCCL's classes, against a CUDA build of torch. They bind their arguments without a GPU."""

import pytest
import torch

from support.worlds import python, script

# Without a driver, a call that is past its binding may fail, and the group's destructor aborts.
CALLS = """
    import os, sys, types
    from unittest import mock
    import torch, torch.distributed as dist
    from devshim._backends import RankInfo, process_groups

    def attempt(name, call):
        try:
            call()
        except (RuntimeError, ValueError) as error:
            kept.append(error)
        print(name, flush=True)

    kept = []
    gpu = torch.device("cuda", 1)
    rendezvous = types.SimpleNamespace(
        rank_info=RankInfo(0, 2, 0, 2), timeout=45, new_store=dist.HashStore, node_address=lambda: "127.0.0.1"
    )
    mock.patch.object(process_groups, "_check_each_rank_has_its_own_gpu").start()
    mock.patch.object(torch.accelerator, "device_index").start()

    communicator = object.__new__(process_groups.ProcessGroupCommunicator)
    attempt("group", lambda: communicator.__init__(gpu, rendezvous))
    if communicator._private_group is None:  # Before torch 2.16 none can be made. Its collectives are gloo's too.
        for name in ("allreduce", "allgather", "broadcast"):
            assert getattr(dist.ProcessGroupNCCL, name).__doc__ == getattr(dist.ProcessGroupGloo, name).__doc__
    else:
        assert communicator._private_group.options._timeout.total_seconds() == 45
        for op in ("sum", "min", "max", "prod"):
            attempt(op, lambda: communicator.all_reduce(torch.ones(2), op))
        attempt("start_sum", lambda: communicator.start_sum(torch.ones(2)))
        attempt("all_gather", lambda: communicator.all_gather(torch.ones(2)))
        attempt("broadcast", lambda: communicator.broadcast(torch.ones(2), 1))

    with mock.patch.object(dist, "init_process_group", autospec=True) as init:
        process_groups.init_default_group(gpu, rendezvous)
    assert init.call_args.args == ("cpu:gloo,cuda:nccl",) and init.call_args.kwargs["device_id"] == gpu
    print("done", flush=True)
    os._exit(0)
"""


@pytest.mark.nccl
def test_each_call_fits_this_torchs_signature(tmp_path):
    result = python(script(tmp_path, CALLS), env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.endswith("done\n"), result.stdout + result.stderr
    assert torch.__version__ < "2.16" or "broadcast" in result.stdout
