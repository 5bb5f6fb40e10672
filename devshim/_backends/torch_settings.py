"""torch's process-wide switches: TF32, determinism, cuDNN, attention and the like.

TF32 has two sets of switches. The older set is `allow_tf32` and `set_float32_matmul_precision`. The newer one, from
torch 2.9 on, is a tree of `fp32_precision` values, in which "none" inherits from the parent. An older switch writes
to the tree too, and refuses to be read once the two disagree. So the older set is written first, then the tree from
its root down, and a value that is right already is left alone.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic

from .._utils import compat
from .._utils.log import log_and_ignore


class _Switch(NamedTuple):
    read: Callable[[], Any]  # Returns None if this torch has no such switch.
    write: Callable[[Any], object]


def _attribute(owner: object, name: str) -> _Switch:
    return _Switch(functools.partial(getattr, owner, name, None), functools.partial(setattr, owner, name))


def _reduced_precision_reduction(dtype_name: str) -> _Switch:
    """Newer torches read this switch as two attributes, and write it as one pair."""
    name = f"allow_{dtype_name}_reduced_precision_reduction"

    def read() -> Any:
        is_allowed = getattr(_cuda.matmul, name)
        return is_allowed if getattr(_cuda.matmul, f"{name}_split_k", True) else (is_allowed, False)

    return _Switch(read, functools.partial(setattr, _cuda.matmul, name))


_cuda = torch.backends.cuda
_cudnn = torch.backends.cudnn
_SWITCHES = {
    "default dtype": _Switch(torch.get_default_dtype, torch.set_default_dtype),
    "determinism": _Switch(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "fill new memory": _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
    "anomaly detection": _Switch(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda flags: torch.set_anomaly_enabled(*flags),
    ),
    "swap on conversion": _Switch(
        torch.__future__.get_swap_module_params_on_conversion, torch.__future__.set_swap_module_params_on_conversion
    ),
    "cudnn": _attribute(_cudnn, "enabled"),
    "cudnn benchmark": _attribute(_cudnn, "benchmark"),
    "cudnn benchmark limit": _attribute(_cudnn, "benchmark_limit"),
    "cudnn determinism": _attribute(_cudnn, "deterministic"),
    "cudnn depthwise kernel": _attribute(_cudnn, "depthwise_kernel"),
    "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
    "mkldnn determinism": _attribute(torch.backends.mkldnn, "deterministic"),
    "float16 accumulation": _attribute(_cuda.matmul, "allow_fp16_accumulation"),
    "float16 reduction": _reduced_precision_reduction("fp16"),
    "bfloat16 reduction": _reduced_precision_reduction("bf16"),
    "flash attention": _Switch(_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "efficient attention": _Switch(_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "cudnn attention": _Switch(_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "math attention": _Switch(_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "math attention reduction": _Switch(
        _cuda.fp16_bf16_reduction_math_sdp_allowed, _cuda.allow_fp16_bf16_reduction_math_sdp
    ),
    "attention fast path": _Switch(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
}
_MATMUL_PRECISION = _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
_CUDNN_TF32 = _attribute(_cudnn, "allow_tf32")
# Each node is a library and an operation. Parents come before their children.
_PRECISION_TREE = (
    ("generic", "all"),
    *((library, op) for library in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)


@dataclasses.dataclass(frozen=True)
class _Float32Precision:
    """Both sets of TF32 switches."""

    matmul_precision: str
    cudnn_allows_tf32: bool
    tree: dict[tuple[str, str], str]  # Empty before torch 2.9.

    @staticmethod
    def capture() -> "_Float32Precision":
        tree = {node: value for node in _PRECISION_TREE if (value := compat.get_fp32_precision(*node))}
        # An older switch that can't be read is taken to have its default, since the program uses the tree.
        return _Float32Precision(_read_older(_MATMUL_PRECISION, "highest"), _read_older(_CUDNN_TF32, True), tree)

    def apply(self) -> None:
        for switch, value in ((_MATMUL_PRECISION, self.matmul_precision), (_CUDNN_TF32, self.cudnn_allows_tf32)):
            if _read_older(switch, None) != value:
                with _without_deprecation_warnings():
                    switch.write(value)
        for node, precision in self.tree.items():
            # Reading doesn't tell an inherited value from a node's own, so inheriting is tried first.
            for candidate in ("none", precision):
                if compat.get_fp32_precision(*node) != precision:
                    compat.set_fp32_precision(*node, candidate)


def _read_older(switch: _Switch, default: Any) -> Any:
    with _without_deprecation_warnings(), log_and_ignore("read an older TF32 switch", RuntimeError):
        return switch.read()
    return default


@contextlib.contextmanager
def _without_deprecation_warnings() -> Iterator[None]:
    """torch 2.9 warns about any use of the older switches."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@dataclasses.dataclass(frozen=True)
class TorchSettings:
    """The switches of one process, in a form that can be sent to another. Neither method starts a device."""

    switches: dict[str, Any]
    float32_precision: _Float32Precision

    @staticmethod
    def capture() -> "TorchSettings":
        return TorchSettings({name: switch.read() for name, switch in _SWITCHES.items()}, _Float32Precision.capture())

    def apply(self) -> None:
        for name, value in self.switches.items():
            if _SWITCHES[name].read() != value:
                _SWITCHES[name].write(value)
        self.float32_precision.apply()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 as float32 in the block, on the CPU and on CUDA.

    By default, CUDA's convolutions and RNNs round their inputs to TF32's 10 bits, from Ampere on.
    """
    previous = _Float32Precision.capture()
    try:
        _Float32Precision("highest", cudnn_allows_tf32=False, tree=dict.fromkeys(previous.tree, "none")).apply()
        yield
    finally:
        previous.apply()
