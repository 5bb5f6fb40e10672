"""The XLA backend of a sharded run, on torch_xla's SPMD.

One process drives every device, and sees them as one. Tensors carry an annotation that says how they are spread, and
XLA's compiler adds the collectives. Annotations change where a result is computed, and never its value.
"""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._utils import compat, pytree
from .._utils.errors import BackendError
from . import xla_compat
from .protocol import LaunchPlan, RankInfo
from .xla import XlaBackend

_AXIS = "fsdp"


class SpmdBackend(XlaBackend):
    """Implements `Backend`, which documents the methods. It stands in for XLA's when DEVSHIM_SHARDED is on."""

    def run_ranks(self, plan: LaunchPlan, process_index: int, rank_main: Callable[[RankInfo], None]) -> None:
        self.device(RankInfo())  # torch_xla's own set-up for one process would hide all chips but one.
        rank_main(RankInfo())

    def device(self, rank_info: RankInfo) -> torch.device:
        if rank_info.world_size > 1:
            raise BackendError(
                f"A sharded run on XLA is one process that drives every device, but {rank_info.world_size} ranks "
                "were started. Start it with `devshim run --sharded` or spawn(sharded=True), and no other launcher."
            )
        _hide_compiler_warnings()
        runtime = self._import_torch_xla().runtime
        if not runtime.is_spmd():
            runtime.use_spmd()
        device = super().device(rank_info)
        if runtime.process_count() > 1:
            raise BackendError(
                f"This TPU has {runtime.process_count()} hosts, and a sharded run on XLA supports one. "
                "Use a TPU with one host, or replicate() without sharded=True."
            )
        return device

    def upload(
        self, tensors: Sequence[torch.Tensor], device: torch.device, *, never_overwritten: bool = False
    ) -> Callable[[], list[torch.Tensor]]:
        copies = [_upload_spread(tensor, device, 0) if _is_batch(tensor) else tensor.to(device) for tensor in tensors]
        return lambda: copies


class SpmdSharder:
    """Implements `Sharder`, by annotating tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def shard_block(self, block: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
        for parameter in parameters:
            self._spread_parameter(parameter)
        block.register_forward_pre_hook(_before_forward, with_kwargs=True)
        block.register_forward_hook(_after_forward)

    def _spread_parameter(self, parameter: nn.Parameter) -> None:
        parameter.grad = None
        if parameter.ndim == 0 or max(parameter.shape) < num_devices():
            compat.replace_data(parameter, parameter.data.to(self._device))
            return
        longest_dim = parameter.shape.index(max(parameter.shape))  # It needs the least padding.
        compat.replace_data(parameter, _upload_spread(parameter.data.cpu(), self._device, longest_dim))


def _hide_compiler_warnings() -> None:
    """XLA warns at every compile that this kind of SPMD is deprecated, which a user can do nothing about."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # That is torch_xla's default. Errors still show at 2.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"


def num_devices() -> int:
    """Count the devices that this process's XLA runtime holds."""
    return int(importlib.import_module("torch_xla.runtime").addressable_runtime_device_count())


def _spmd() -> Any:
    return importlib.import_module("torch_xla.distributed.spmd")


def _xm() -> Any:
    return importlib.import_module("torch_xla.core.xla_model")


@functools.cache
def _sharding_spec(ndim: int, dim: int) -> Any:
    partition = tuple(_AXIS if index == dim else None for index in range(ndim))
    return _spmd().ShardingSpec(_spmd().get_1d_mesh(_AXIS), partition)


def _upload_spread(tensor: torch.Tensor, device: torch.device, dim: int) -> torch.Tensor:
    """Send each device its part of a CPU tensor. XLA pads an uneven part, unseen by the user."""
    copy: torch.Tensor = _xm().send_cpu_data_to_device([tensor], device, _sharding_spec(tensor.ndim, dim))[0]
    return copy


def _is_batch(tensor: torch.Tensor, dim: int = 0) -> bool:
    return tensor.ndim > 0 and tensor.shape[dim] > 1 and tensor.numel() > 0


def spread_by_sample(value: Any, dim: int = 0) -> None:
    """Spread an XLA tensor along `dim`, in place, unless it is spread already."""
    is_on_xla = type(value) is torch.Tensor and value.device.type == "xla"
    if is_on_xla and _is_batch(value, dim) and not xla_compat.is_tiled(value):
        spec = _sharding_spec(value.ndim, dim % value.ndim)
        _spmd().mark_sharding(value, spec.mesh, spec.partition_spec)


def _before_forward(block: nn.Module, args: Any, kwargs: Any) -> None:
    inputs = pytree.leaves((args, kwargs))
    for leaf in inputs:  # `loader` has spread its batches already. This covers those that were moved by hand.
        spread_by_sample(leaf)
    activations = [leaf for leaf in inputs if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None]
    if activations and activations[0].device.type == "xla" and torch.is_grad_enabled():
        activations[0].register_hook(functools.partial(_finish_gradients, block))


def _after_forward(block: nn.Module, args: Any, output: Any) -> None:
    # Without this, the compiler may split the activations as the weights are split, and not by sample.
    for leaf in pytree.leaves(output):
        spread_by_sample(leaf)


def _finish_gradients(block: nn.Module, input_grad: torch.Tensor | None) -> None:
    """Keep the compiler from joining all blocks' reductions into one, which would need a buffer of the model's size.

    torch_xla's own wrapper sets the same barrier, but from a module hook that forbids in-place operations.
    """
    grads = [parameter.grad for parameter in block.parameters() if parameter.grad is not None]
    if input_grad is not None:
        _xm().optimization_barrier_([*grads, input_grad])
