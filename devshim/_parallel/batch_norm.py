"""Batch normalisation over the samples of all ranks, for `replicate(sync_batchnorm=True)`.

torch's `SyncBatchNorm` needs CUDA, and replaces the module. Here the module stays, and its own `forward` runs, so
subclasses keep working. Only its call of `F.batch_norm` is taken over.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._ops import staging
from .._ops.all_gather import all_gather_tensors
from .._runtime import Call, RankContext, current_context
from .._utils import compat


def synchronize_batch_norms(model: nn.Module) -> None:
    for path, module in model.named_modules(prefix=type(model).__name__):
        if compat.is_batch_norm(module) and not is_synchronized(module):
            module.forward = SynchronizedForward(module, path)


def is_synchronized(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), SynchronizedForward)


class SynchronizedForward:
    """Stands in for one module's `forward`. As an object, it follows the module through `deepcopy` and `pickle`."""

    def __init__(self, module: nn.Module, path: str) -> None:
        self.module = module
        self.path = path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if not module.training and module.running_mean is not None:
            return type(module).forward(module, *args, **kwargs)
        # `torch.compile` can't trace the communication. Asking only now spares other programs its slow import.
        forward = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return forward(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        context = current_context()
        if context.world_size == 1:
            return type(module).forward(module, *args, **kwargs)
        # SyncBatchNorm's own forward would communicate by itself.
        forward = nn.BatchNorm1d.forward if isinstance(module, nn.SyncBatchNorm) else type(module).forward
        with _TakeOverBatchNorm(context, self.path):
            return forward(module, *args, **kwargs)  # type: ignore[arg-type]


class _TakeOverBatchNorm(TorchFunctionMode):
    def __init__(self, context: RankContext, path: str) -> None:
        super().__init__()
        self._context = context
        self._path = path

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs and kwargs.get("training"):
            with self._context.channel.lock:
                return _batch_norm(self._context, self._path, *args, **kwargs)
        return func(*args, **(kwargs or {}))


def _batch_norm(
    context: RankContext,
    path: str,
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    """`F.batch_norm` in training, written in operators that autograd differentiates, to any order."""
    dims = [0, *range(2, x.ndim)]
    per_channel = (1, -1) + (1,) * (x.ndim - 2)
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    count = x.numel() // x.shape[1]

    # Sums around each rank's own mean lose no precision, however far from 0 the values are.
    offset = values.detach().sum(dims) / max(count, 1)
    centered = values - offset.view(per_channel)
    local = torch.stack([offset, centered.sum(dims), centered.square().sum(dims)])[None]
    call = Call(f"the batch normalisation {path}", (staging.describe_tensor("statistics", local),))
    (gathered,), counts = all_gather_tensors(context, call, [local], extra=count)
    total = sum(counts)
    if total <= 1:
        raise ValueError(f"{path} needs more than one value for each channel in training, over all ranks together.")

    offsets, sums, square_sums = gathered.unbind(1)
    counts_column = torch.stack([torch.full_like(offset[:1], rank_count) for rank_count in counts])
    rough_mean = (counts_column * offsets.detach()).sum(0) / total
    shifts = offsets.detach() - rough_mean
    correction = (counts_column * shifts + sums).sum(0) / total
    shifts = shifts - correction  # From the mean of all ranks to each rank's offset.
    variance = (square_sums + 2 * shifts * sums + counts_column * shifts.square()).sum(0) / total

    if running_mean is not None and running_var is not None:
        for running, new in ((running_mean, rough_mean + correction), (running_var, variance * total / (total - 1))):
            running.data.mul_(1 - momentum).add_(new.detach().to(running.dtype), alpha=momentum)
    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight
    shift = shifts[context.rank] * scale
    if bias is not None:
        shift = shift + bias
    return torch.addcmul(shift.view(per_channel), centered, scale.view(per_channel)).to(x.dtype)
