"""The native functions that a CUDA build of torch has, and a CPU build lacks.

torch.cuda's own Python code runs unchanged on top of them, with its lazy start, its queued seeds and its errors.
Most are thin wrappers over torch.accelerator's natives, which reach native/runtime.h.
"""

import os
from typing import NamedTuple

import torch
from torch import _C
from torch._utils import _dummy_type

from . import _library

_native = _library.load()
_TOTAL_MEMORY = 16 << 30


class DeviceProperties(NamedTuple):
    major: int
    uuid: str
    minor: int = 0
    name: str = "Simulated GPU"
    total_memory: int = _TOTAL_MEMORY
    multi_processor_count: int = 1


class StreamBase(_C.Stream):
    priority = 0

    def __new__(cls, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id


class EventBase(_C.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)

    @property
    def cuda_event(self):
        return self.event_id


class StreamIdentity(NamedTuple):
    stream_id: int
    device_index: int
    device_type: int


def prepare():
    """Adds what torch.cuda looks for while it is imported."""
    natives = {
        "_CudaDeviceProperties": DeviceProperties,
        "_CudaEventBase": EventBase,
        "_CudaStreamBase": StreamBase,
        "_cuda_init": _start,
        "_cuda_isInBadFork": lambda: bool(_native.simcuda_is_in_bad_fork()),
        "_cuda_hasPrimaryContext": lambda index: bool(_native.simcuda_has_context(index)),
        "_cuda_getArchFlags": lambda: None,
        "_cuda_getDeviceCount": lambda: _native.simcuda_count_with_driver(),
        "_cuda_getDevice": _C._accelerator_getDeviceIndex,
        "_cuda_setDevice": _set_device,
        "_cuda_exchangeDevice": _exchange_device,
        # torch.compile keeps a table of these functions, and refuses one that has two names.
        "_cuda_maybeExchangeDevice": lambda index: _exchange_device(index),
        "_cuda_getCurrentStream": _current_stream,
        "_cuda_getCurrentRawStream": lambda index: _current_stream(index).stream_id,
        "_cuda_getDefaultStream": lambda index: _current_stream(index)._replace(stream_id=0),
        "_cuda_setStream": lambda **identity: _C._accelerator_setStream(_C.Stream(**identity)),
        "_cuda_isCurrentStreamCapturing": lambda: False,
        "_cuda_synchronize": lambda: _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex()),
        "_cuda_sleep": lambda cycles: None,
        "_cuda_get_sync_debug_mode": lambda: _native.simcuda_get_sync_debug_mode(),
        "_cuda_set_sync_debug_mode": lambda mode: _native.simcuda_set_sync_debug_mode(mode),
        "_cuda_emptyCache": lambda: None,
        "_cuda_clearCublasWorkspaces": lambda: None,
        "_cuda_memoryStats": _C._accelerator_getDeviceStats,
        "_cuda_resetPeakMemoryStats": _C._accelerator_resetPeakStats,
    }
    vars(_C).update(natives)
    # torch.cuda imports these by name. They raise when they are used.
    for name in ("_CUDAGraph", "_graph_pool_handle"):
        setattr(_C, name, _dummy_type(name))


def finish():
    """Replaces what torch.cuda would get from NVIDIA's libraries, and what a CPU build refuses outright."""
    _C._has_cuda = True
    torch.cuda._cudart = object()
    torch.cuda._device_count_nvml = lambda: _native.simcuda_count_without_driver()
    torch.cuda._get_device_properties = _properties
    # There is no cuDNN, and every RNN would warn about that unless it is switched off.
    _C._set_cudnn_enabled(False)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
    os.register_at_fork(after_in_child=_forget_start)


def _properties(index):
    return DeviceProperties(int(os.environ.get("SIMCUDA_MAJOR", "8")), uuid=f"GPU-{_native.simcuda_gpu_behind(index)}")


def _start():
    count = _native.simcuda_count_with_driver()
    if count == 0:
        raise RuntimeError("No CUDA GPUs are available")
    # CUDA may start inside any mode of the caller's, and the start is none of its business.
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        torch.cuda.default_generators = tuple(torch.ops.simcuda.default_generator(index) for index in range(count))


def _forget_start():
    torch.cuda._initialized = False


def _exchange_device(index):
    if index < 0:
        return -1
    return _C._accelerator_exchangeDevice(index)


def _set_device(index):
    _C._accelerator_setDeviceIndex(index)
    # Since CUDA 12, choosing a device opens its context. So does making a stream.
    _C.Stream("cuda")


def _current_stream(index):
    stream = _C._accelerator_getStream(index)
    return StreamIdentity(stream.stream_id, stream.device_index, stream.device_type)


def _new_storage(cls, *arguments, **options):
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _C.StorageBase.__new__(cls, *arguments, **options)
    content = arguments[0] if arguments else 0
    with _C._DisableTorchDispatch():
        if isinstance(content, int):
            return torch.empty(content, dtype=torch.uint8, device=device).untyped_storage()
        return torch.tensor(content, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)
    with _C._DisableTorchDispatch():
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        torch.ops.simcuda.resize_storage(tensor, size)
    return storage
