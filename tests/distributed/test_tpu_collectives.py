"""The collectives that a TPU gets, on replica threads of XLA's CPU platform: their graphs, and their results."""

import re
import sys
import threading
import types

import pytest
import torch

import devshim
from devshim._backends import REDUCE_FUNCTIONS
from devshim._backends.xla_communicator import XlaCommunicator
from devshim._runtime import current_context

from support.worlds import on


def as_on_a_tpu(graphs):
    """Return a communicator that takes the TPU's route, and appends each all-reduce's HLO to `graphs`."""
    import torch_xla
    import torch_xla.core.xla_model as xm

    context = current_context()
    # On the CPU platform an all-reduce deadlocks unless the replicas compile one at a time.
    lock = vars(sys).setdefault("compile_lock_of_tests", threading.Lock())

    def end_step(device, wait):
        with lock:
            context.backend.end_step(device)
        context.backend.end_step(device, wait=True)

    def all_reduce(*args, **kwargs):
        result = xm.all_reduce(*args, **kwargs)
        graphs.append(torch_xla._XLAC._get_xla_tensors_hlo([result]))
        devshim.barrier()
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
