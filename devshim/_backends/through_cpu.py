"""Lets `torch.distributed` on gloo take the tensors of XLA and MPS, by copying them through the CPU.

This is for other libraries, such as torchmetrics, whose tensors are small. Without it, these calls raise. On XLA it is
also the safe route, since XLA's own collectives need all ranks to end their graphs at the same places.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from .._utils import pytree

# XLA's kernels must come before functionalization, which would hide their writes.
DISPATCH_KEYS = {"xla": "AutogradXLA", "mps": "MPS"}
# Each of these writes its result into its first argument.
_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_"),
    *("allgather_", "_allgather_base_", "gather_", "scatter_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "alltoall_", "alltoall_base_"),
)


@functools.cache
def install(device_type: str) -> torch.library.Library:
    """Register the kernels. The cache keeps the result, and with it the kernels, alive."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES:
        kernel = functools.partial(_run_on_cpu, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, DISPATCH_KEYS[device_type])
    return library


@torch.no_grad()
def _run_on_cpu(collective: Any, outputs: Any, *arguments: Any) -> Any:
    cpu_outputs, cpu_arguments = pytree.map_leaves(_to_cpu, (outputs, arguments))
    result = collective(cpu_outputs, *cpu_arguments)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    for output, cpu_output in zip(pytree.leaves(outputs), pytree.leaves(cpu_outputs)):
        output.copy_(cpu_output)
    return (outputs, work) if isinstance(result, tuple) else work


def _to_cpu(value: Any) -> Any:
    return value.cpu().contiguous() if isinstance(value, torch.Tensor) else value
