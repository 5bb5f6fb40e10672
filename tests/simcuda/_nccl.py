"""Gives torch.distributed the class ProcessGroupNCCL, whose instances are the backends of native/nccl.h."""

import datetime
import os
import socket

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.distributed import distributed_c10d

_CPU = torch.device("cpu")
_CUDA = torch.device("cuda")
_VERSION = (2 << 32) | (27 << 16)  # This is 2.27.0, packed as torch.cuda.nccl.version() expects.


class _MatchesNcclBackends(type):
    """Python sees the native backend as a plain Backend, but torch checks for this class."""

    def __instancecheck__(cls, instance):
        return isinstance(instance, Backend) and instance.name() == "nccl"


class ProcessGroupNCCL(metaclass=_MatchesNcclBackends):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self._timeout = datetime.timedelta(minutes=10)

    def __new__(cls, store, rank, size, options=None):
        if not isinstance(options, cls.Options | None):  # torch 2.16 no longer takes a timeout here.
            raise TypeError(f"__init__(): incompatible constructor arguments: {options!r} is no Options.")
        if torch.cuda.device_count() == 0:
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        timeout = (options or cls.Options())._timeout
        carrier = dist.ProcessGroup(store, rank, size)
        carrier._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, _new_gloo(store, rank, size, timeout))
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            torch.ops.simcuda.add_nccl(carrier.boxed())
        return carrier._get_backend(_CUDA)


def _new_gloo(store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [dist.ProcessGroupGloo.create_device(interface=_interface())]
    return dist.ProcessGroupGloo(dist.PrefixStore("simcuda", store), rank, size, options)


def _interface():
    """Loopback, unless NCCL is told to use one interface, as between network namespaces."""
    name = os.environ.get("NCCL_SOCKET_IFNAME")
    if name and name in dict(socket.if_nameindex()).values():
        return name
    return "lo"


def _refuse_gloo_all_reduce_on_devices():
    """A CPU build of gloo has no all-reduce for CUDA tensors, and torch would crash on its absence."""
    all_reduce = dist.ProcessGroup.allreduce

    def checked_all_reduce(group, tensors, *arguments, **options):
        first = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
        if first.is_cuda and group._get_backend(_CUDA).name() == "gloo":
            raise NotImplementedError("simcuda lacks gloo's all-reduce of CUDA tensors. Use 'cpu:gloo,cuda:nccl'.")
        return all_reduce(group, tensors, *arguments, **options)

    dist.ProcessGroup.allreduce = checked_all_reduce


def install():
    _refuse_gloo_all_reduce_on_devices()
    distributed_c10d._NCCL_AVAILABLE = True
    # torch logs the version whenever a collective raises.
    torch._C._nccl_version = lambda: _VERSION
    torch._C._nccl_version_suffix = lambda: b""
    for module in (dist, distributed_c10d, torch._C._distributed_c10d):
        module.ProcessGroupNCCL = ProcessGroupNCCL
