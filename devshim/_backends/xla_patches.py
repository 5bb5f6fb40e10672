"""Makes common things work on XLA as they do on every other device, where torch_xla alone does not.

- `torch.utils.checkpoint` looks for `torch.xla`, as it does for `torch.cuda`, to repeat a block's dropout.
- The backward pass of batch normalisation fails in eval mode, as in fine-tuning with frozen statistics.
- Batch normalisation's running variance is the biased estimate, so a trained model evaluates differently.
- Under `autocast`, attention and a few other operators don't convert their inputs, and fail on mixed dtypes.
- A slice that begins before the start, as `x[:, -n:]` does on a short sequence, is an error.
- `torch.compile`'s default backend has no code for XLA.
- `torch.inference_mode()` can't work on XLA, and its error doesn't say so. Nor does that of an exporter, such as
  `save_pretrained`, which looks for a tensor's memory.

No patch changes anything for tensors on other devices.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._utils import pytree
from .._utils.errors import EXPORT_CURE
from . import xla_compat

_INFERENCE_MODE_ERROR = "Cannot set version_counter for inference tensor"
# The operators that autocast converts on both the CPU and CUDA, and not on XLA. None stands for the low precision.
_AUTOCAST_DTYPES = {
    "scaled_dot_product_attention": None,
    "linalg_vecdot": None,
    "grid_sampler": torch.float32,
    "huber_loss": torch.float32,
    "poisson_nll_loss": torch.float32,
}


@functools.cache
def install() -> torch.library.Library:
    """Apply the patches, once torch_xla is imported. The cache keeps the result, and with it the kernel, alive."""
    if not hasattr(torch, "xla"):
        xla_compat.register_device_module(_make_device_module())
    xla_compat.call_before_checkpoint_recomputes(_keep_from_merging)
    xla_compat.skip_inductor_for_xla_graphs()
    _explain_inference_mode_errors()
    _explain_storage_errors()
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm", _batch_norm, "AutogradXLA")
    library.impl("slice.Tensor", _slice, "AutogradXLA")
    for name, dtype in _AUTOCAST_DTYPES.items():
        if not xla_compat.has_autocast_kernel(name):
            library.impl(
                name, functools.partial(_autocast, getattr(torch.ops.aten, name).default, dtype), "AutocastXLA"
            )
    return library


def _make_device_module() -> types.ModuleType:
    """Build the part of `torch.cuda`'s interface that device-generic code asks for. A rank has one XLA device."""
    torch_xla = sys.modules["torch_xla"]
    xm = torch_xla.core.xla_model

    @contextlib.contextmanager
    def device(index: object) -> Iterator[None]:
        yield

    module = types.ModuleType("torch.xla")
    vars(module).update(
        device=device,
        is_available=lambda: True,
        is_initialized=xla_compat.is_runtime_started,
        device_count=torch_xla.device_count,
        current_device=lambda: torch_xla.device().index,
        synchronize=lambda device=None: torch_xla.sync(wait=True),
        empty_cache=lambda: None,
        get_rng_state=lambda device=None: xm.get_rng_state(),
        set_rng_state=lambda state, device=None: xm.set_rng_state(state),
    )
    return module


def _explain_inference_mode_errors() -> None:
    """The block's exit sees the error, whether or not a launcher started this process."""
    stock_exit = torch.inference_mode.__exit__

    def exit_with_hint(mode: torch.inference_mode, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        stock_exit(mode, exc_type, exc_value, traceback)
        if isinstance(exc_value, RuntimeError) and str(exc_value) == _INFERENCE_MODE_ERROR:
            cure = "torch.inference_mode() doesn't work on XLA. Use torch.no_grad() in its place."
            exc_value.args = (f"{exc_value}\ndevshim: {cure}",)

    torch.inference_mode.__exit__ = exit_with_hint  # type: ignore[method-assign]


def _explain_storage_errors() -> None:
    stock_data_ptr = torch.UntypedStorage.data_ptr

    def data_ptr(storage: torch.UntypedStorage) -> int:
        try:
            return stock_data_ptr(storage)
        except RuntimeError as error:
            raise RuntimeError(f"{error}\ndevshim: a tensor on XLA has no memory to read. {EXPORT_CURE}") from None

    torch.UntypedStorage.data_ptr = data_ptr  # type: ignore[method-assign, assignment]


def _keep_from_merging(inputs: object) -> None:
    """XLA would see that a recomputation repeats the forward pass, and keep the activations after all."""
    on_xla = [leaf for leaf in pytree.leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.device.type == "xla"]
    if on_xla:
        sys.modules["torch_xla"].core.xla_model.optimization_barrier_(on_xla)


def _autocast(operator: Any, dtype: torch.dtype | None, *args: Any, **kwargs: Any) -> Any:
    def convert(value: Any) -> Any:
        is_eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64
        return value.to(dtype or torch.get_autocast_dtype("xla")) if is_eligible else value

    with xla_compat.without_autocast():
        return operator(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})


def _slice(tensor: torch.Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    """Takes the place of `aten::slice`."""
    if start is not None and start < 0:
        start = max(start, -tensor.size(dim))
    if end is not None and end < 0:
        end = max(end, -tensor.size(dim))
    return xla_compat.call_autograd_kernel(torch.ops.aten.slice.Tensor, tensor, dim, start, end, step)


def _batch_norm(
    inputs: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    """Takes the place of `aten::batch_norm`. `mean` and `variance` are the running statistics."""
    stock_kernel = torch.ops.aten.batch_norm.default.decompose
    # torch's own kernel also has the errors for statistics that are missing or don't fit.
    if mean is None or variance is None or not mean.shape == variance.shape == inputs.shape[1:2] or not inputs.numel():
        return stock_kernel(inputs, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled)
    if not training:
        return _normalize_with_frozen_statistics(inputs, weight, bias, mean, variance, eps)
    with torch.no_grad():
        other_dims = [0, *range(2, inputs.ndim)]
        batch_variance, batch_mean = torch.var_mean(_at_least_float32(inputs), other_dims, correction=1)
        mean.copy_((1 - momentum) * mean + momentum * batch_mean)
        variance.copy_((1 - momentum) * variance + momentum * batch_variance)
    return stock_kernel(inputs, weight, bias, None, None, training, momentum, eps, cudnn_enabled)


def _normalize_with_frozen_statistics(
    inputs: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    """This is plain arithmetic, which autograd can differentiate by itself."""
    per_channel = (-1, *[1] * (inputs.ndim - 2))
    inverse_deviation = (_at_least_float32(variance) + eps).rsqrt()
    outputs = (_at_least_float32(inputs) - mean.view(per_channel)) * inverse_deviation.view(per_channel)
    if weight is not None:
        outputs = outputs * weight.view(per_channel)
    if bias is not None:
        outputs = outputs + bias.view(per_channel)
    return outputs.to(inputs.dtype)


def _at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
