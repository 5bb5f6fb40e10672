"""The collectives that a TPU gets, on replica threads of XLA's CPU platform: their graphs, and their results."""

import contextlib
import re
import sys
import threading
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devshim
from devshim._backends import REDUCE_FUNCTIONS, RankInfo
from devshim._backends.xla import XlaBackend
from devshim._backends.xla_communicator import XlaCommunicator
from devshim._parallel.replicas import Replicas
from devshim._runtime import Call, current_context
from devshim._runtime.control import rendezvous

from support.one_device import Plain, assert_equals_one_device, gradients
from support.worlds import on


def as_on_a_tpu(graphs, steps=None):
    """Return a communicator that takes the TPU's route, and appends each all-reduce's HLO to `graphs`."""
    import torch_xla
    import torch_xla.core.xla_model as xm

    steps = [] if steps is None else steps
    context = current_context()
    # On the CPU platform an all-reduce deadlocks unless the replicas compile one at a time.
    lock = vars(sys).setdefault("compile_lock_of_tests", threading.Lock())
    barrier = vars(sys).setdefault("barrier_of_tests", threading.Barrier(2, timeout=60))

    def end_step(device, wait):
        steps.append(None)
        barrier.wait()
        with lock:
            context.backend.end_step(device)
        context.backend.end_step(device, wait=True)

    def all_reduce(*args, **kwargs):
        result = xm.all_reduce(*args, **kwargs)
        graphs.append(torch_xla._XLAC._get_xla_tensors_hlo(result if isinstance(result, list) else [result]))
        barrier.wait()
        return result

    backend = types.SimpleNamespace(end_step=end_step)
    communicator = XlaCommunicator(backend, context.device, context.rendezvous_info(), [0, 1], on_cpu_platform=False)
    communicator._xm = types.SimpleNamespace(all_reduce=all_reduce)
    return communicator


def reducing_op(graph):
    return re.search(r"ROOT \S+ = \S+ (add|maximum|minimum|multiply)\(", graph)[1]


@on("threads2")
@pytest.mark.parametrize(
    ("dtype", "op", "in_graph"),
    [
        (torch.int64, "max", "add"),
        (torch.int64, "min", "add"),
        (torch.int64, "prod", "add"),
        (torch.int64, "sum", "add"),
        (torch.float64, "max", "add"),
        (torch.float32, "max", "maximum"),
    ],
)
def test_64_bit_values_are_only_ever_summed(ranks, dtype, op, in_graph):
    values = torch.tensor([[2**40 + 1, -5, 0], [3, -7, 9]]).to(dtype)

    def work(rank):
        graphs = []
        return as_on_a_tpu(graphs).all_reduce(devshim.to_device(values[rank]), op).cpu(), graphs

    for result, (graph,) in ranks.run(work):
        assert torch.equal(result, REDUCE_FUNCTIONS[op](*values))
        assert reducing_op(graph) == in_graph


@on("threads2")
def test_ranks_with_unequal_batches_compile_the_same_collectives(ranks):
    def work(rank):
        graphs = []
        communicator = as_on_a_tpu(graphs)

        def pending():
            batch = devshim.to_device(torch.ones(2 + rank, 2))
            return (batch @ batch.T @ batch).sum(0)

        results = [
            communicator.all_reduce(pending(), "sum"),
            communicator.all_gather(pending()),
            communicator.broadcast(pending(), src=1),
        ]
        return [result.tolist() for result in results], graphs

    (results, graphs), (other_results, other_graphs) = ranks.run(work)
    assert results == other_results == [[26, 26], [[8, 8], [18, 18]], [18, 18]]
    assert graphs == other_graphs and len(graphs) == 3
    assert not any(" dot(" in graph for graph in graphs)


@on("cpu2")
def test_on_a_pod_every_rank_asks_for_the_masters_address_and_all_get_a_group_store(ranks):
    """The runtime's two calls are collectives on a pod. Here they raise if any rank leaves one out."""

    def work(rank):
        launched = current_context()

        def collective(name, value):
            return launched.channel.all_gather(Call(name), value)

        backend = object.__new__(XlaBackend)
        backend._module = types.SimpleNamespace(
            runtime=types.SimpleNamespace(
                process_count=lambda: 2, get_master_ip=lambda: collective("get_master_ip", "first-host")[0]
            ),
            core=types.SimpleNamespace(
                xla_model=types.SimpleNamespace(xla_rendezvous=lambda data: collective("xla_rendezvous", data))
            ),
        )
        rank_info = RankInfo(rank, 2, 0, 1)
        address = backend.share_coordinator_address(rank_info, lambda host: f"{host}:1")
        store = rendezvous.open_store(launched.channel)
        store.set(f"from {rank}", str(rank))
        heard = store.get(f"from {1 - rank}")
        devshim.barrier()
        return address, store.host, heard

    assert ranks.run(work) == [("first-host:1", "127.0.0.1", b"1"), ("first-host:1", "127.0.0.1", b"0")]


@on("xla2 threads2")
def test_a_step_inside_the_profilers_trace(ranks):
    def work(rank):
        import torch_xla.debug.profiler as xp

        model = devshim.replicate(torch.nn.Linear(1, 1))
        with xp.Trace("backward"):
            devshim.backward(model(devshim.to_device(torch.full((1, 1), float(rank)))).mean())
        return model.weight.grad.item()

    assert ranks.run(work) == [0.5, 0.5]


@on("threads2")
@pytest.mark.parametrize(("num_layers", "weight"), [(1, None), (3, None), (1, "tokens")])
def test_on_equal_shares_backward_ends_the_step_twice(ranks, num_layers, weight):
    """With the optimizer's, that makes three graphs. The denominators and the statistics stay in the first."""

    def case(api):
        layers = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(num_layers)]
        model = api.replicate(nn.Sequential(*layers, nn.Linear(4, 3)))
        x, y = api.share((torch.randn(6, 4), torch.tensor([0, 1, 2, 0, -100, -100])))
        options = {"weight": (y != -100).sum()} if weight else {}
        if api is Plain:
            api.backward(F.cross_entropy(model(x), y))
            return gradients(model)
        devshim.mark_step(wait=True)  # The CPU platform needs the very same graph on each rank.
        context, cuts = current_context(), []
        context.state(Replicas).num_reductions = 2  # The third reduction doesn't compare the weights.
        with (
            mock.patch.dict(context._communicators, {False: as_on_a_tpu([], cuts)}),
            mock.patch("devshim._parallel.reducer.MAX_BUCKET_BYTES", 1)
            if devshim.is_main()
            else contextlib.nullcontext(),
        ):
            devshim.barrier()
            api.backward(F.cross_entropy(model(x), y), **options)
        assert len(cuts) == 2
        return gradients(model)

    assert_equals_one_device(ranks, case, tolerance=1e-4)
