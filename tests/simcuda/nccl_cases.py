"""The cases of test_nccl.py. Each runs on every rank, inside a default group made with "cpu:gloo,cuda:nccl".

As a program, `nccl_cases.py FOLDER RANKS` forks the ranks before CUDA starts, and each writes what failed to FOLDER.
"""

import copy
import datetime
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simcuda

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def full(value, length=2, **options):
    return torch.full((length,), value, device="cuda", **options)


@case
def a_result_is_there_only_after_wait(rank, size):
    ones = full(1.0)
    work = dist.all_reduce(ones, async_op=True)
    assert ones.tolist() == [1, 1]
    work.wait()
    assert ones.tolist() == [size, size]


@case
def collectives_run_in_order_and_end_with_synchronize(rank, size):
    ones = full(1.0)
    dist.all_reduce(ones, async_op=True)
    dist.all_reduce(ones, async_op=True)
    torch.cuda.synchronize()
    assert ones.tolist() == [size**2, size**2]


@case
def a_collective_does_not_make_the_host_wait(rank, size):
    torch.cuda.set_sync_debug_mode("error")
    try:
        dist.all_reduce(full(1.0))
        with pytest.raises(RuntimeError, match="synchronizing"):
            dist.barrier(device_ids=[rank])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@case
def int16_is_refused(rank, size):
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.all_reduce(full(1, dtype=torch.int16))
    dist.all_reduce(full(1, dtype=torch.int32))


@case
def bitwise_reductions_are_refused(rank, size):
    flags = full(rank == 0)
    with pytest.raises(ValueError, match="BOR"):
        dist.all_reduce(flags, dist.ReduceOp.BOR)
    dist.all_reduce(flags)
    assert flags.all()


@case
def a_strided_tensor_is_refused(rank, size):
    strided = full(1.0, length=4)[::2]
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(strided)
    dist.all_reduce(strided.contiguous())


@case
def a_cpu_tensor_needs_gloo(rank, size):
    only_nccl = dist.new_group(backend="nccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2), group=only_nccl)
    dist.all_reduce(full(1.0), group=only_nccl)
    dist.all_reduce(torch.ones(2))


@case
def gloo_says_that_it_cannot_reduce_device_tensors(rank, size):
    only_gloo = dist.new_group(backend="gloo")
    with pytest.raises(NotImplementedError, match="cuda:nccl"):
        dist.all_reduce(full(1.0), group=only_gloo)
    ones = torch.ones(2)
    dist.all_reduce(ones, group=only_gloo)
    assert ones.tolist() == [size, size]


@case
def a_backend_works_without_a_group(rank, size):
    store = dist.PrefixStore("private", dist.distributed_c10d._get_default_store())
    with pytest.raises(TypeError, match="incompatible constructor arguments"):
        dist.ProcessGroupNCCL(store, rank, size, datetime.timedelta(seconds=30))
    backend = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
    with pytest.raises(ValueError, match="must be CUDA and dense"):
        backend.allreduce([torch.ones(2)])
    ones = full(1.0)
    backend.allreduce([ones]).wait()
    assert ones.tolist() == [size, size]


@case
def tensors_are_exchanged(rank, size):
    ranks = list(range(size))
    own = full(rank, length=1)
    whole = full(-1, length=size)
    dist.all_gather_into_tensor(whole, own)
    assert whole.tolist() == ranks
    uneven = [full(-1, length=other) for other in ranks]
    dist.all_gather(uneven, full(rank, length=rank))
    assert [part.tolist() for part in uneven] == [[other] * other for other in ranks]
    dist.reduce_scatter_tensor(own, whole)
    assert own.item() == rank * size
    dist.reduce_scatter(own, list(whole.split(1)), dist.ReduceOp.MAX)
    assert own.item() == rank
    dist.all_to_all_single(whole, whole.clone())
    assert whole.tolist() == [rank] * size
    dist.broadcast(own, size - 1)
    assert own.item() == size - 1
    mean = full(float(rank), length=1)
    dist.reduce(mean, 0, dist.ReduceOp.AVG)
    assert mean.item() == (rank or (size - 1) / 2)


@case
def objects_are_exchanged(rank, size):
    group = dist.new_group(backend="nccl")
    ranks = list(range(size))
    gathered = [None] * size
    dist.all_gather_object(gathered, rank, group)
    assert gathered == ranks
    on_root = [None] * size if rank == 0 else None
    dist.gather_object(rank, on_root, 0, group)
    assert on_root in (None, ranks)
    box = [rank]
    dist.broadcast_object_list(box, size - 1, group)
    assert box == [size - 1]
    dist.scatter_object_list(box, ranks, 0, group)
    assert box == [rank]
    if rank == 0:
        for other in ranks[1:]:
            dist.send_object_list(["hello"], other, group)
    else:
        dist.recv_object_list(box, 0, group)
        assert box == ["hello"]


@case
def a_subgroup_leaves_the_others_out(rank, size):
    members = list(range(0, size, 2))
    group = dist.new_group(members)
    if rank in members:
        ones = full(1.0)
        dist.all_reduce(ones, group=group)
        assert ones.tolist() == [len(members)] * 2


def train(model, inputs):
    for _ in range(3):
        model(inputs).sin().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
    return model.state_dict()


@case
def an_autograd_hook_starts_work_that_the_caller_ends(rank, size):
    weight = full(1.0, requires_grad=True)
    works = []
    weight.register_post_accumulate_grad_hook(lambda _: works.append(dist.all_reduce(weight.grad, async_op=True)))
    (weight * 2).sum().backward()
    assert weight.grad.tolist() == [2, 2]
    works.pop().wait()
    assert weight.grad.tolist() == [2 * size] * 2


@case
def ddp_with_sync_batch_norm_matches_the_cpu(rank, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    inputs = torch.randn(size * 4, 4)
    replica = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).cuda()
    train(nn.parallel.DistributedDataParallel(replica, device_ids=[rank]), inputs.chunk(size)[rank])
    torch.testing.assert_close(replica.state_dict(), train(model, inputs), check_device=False)


@case
def fsdp2_matches_the_cpu(rank, size):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 2))
    inputs = torch.randn(size * 4, 4)
    sharded = copy.deepcopy(model)
    for module in [*sharded[:2], sharded]:
        fully_shard(module)
    shards = train(sharded, inputs.chunk(size)[rank].cuda())
    actual = {name: shard.full_tensor() for name, shard in shards.items()}
    torch.testing.assert_close(actual, train(model, inputs), check_device=False)


@case
def each_rank_has_kept_to_its_own_gpu(rank, size):
    assert simcuda.contexts() == [rank]


@case
def two_ranks_on_one_gpu_are_refused(rank, size):
    group = dist.new_group(backend="nccl")
    if size > 1:
        with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
            dist.all_reduce(torch.ones(2, device="cuda:0"), group=group)
    dist.all_reduce(full(1.0), group=group)


def run_rank(folder, rank, size):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), size)
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=size, timeout=timeout)
    failures = dict.fromkeys(CASES)
    for name, function in CASES.items():
        try:
            function(rank, size)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


def main(folder, size):
    # These take seconds to import, so the ranks share one import.
    import torch._dynamo
    import torch.distributed.fsdp  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(folder, rank, size)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
