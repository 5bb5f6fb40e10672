"""`autocast`."""

import contextlib
from typing import Any

import torch

from .._runtime import current_context


def autocast(dtype: torch.dtype | None = None, *, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Use mixed precision on this rank's device. This takes the place of `torch.autocast("cuda")`.

    Args:
        dtype: The low precision. The default is bfloat16 where the device has it, and otherwise full precision, with
            one warning. float16 is used only if you pass it, and needs a `GradScaler`.
        enabled: Pass False for full precision.

    Returns:
        A context manager.

    Example:
        >>> x = devshim.to_device(torch.ones(2, 2))
        >>> with devshim.autocast():
        ...     (x @ x).dtype
        torch.bfloat16
    """
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        error_type = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise error_type(f"dtype is {dtype!r}. Pass torch.bfloat16, torch.float16, torch.float32 or None.")
    context = current_context()
    device = context.device
    if not enabled or dtype is torch.float32:
        return _full_precision(device)
    if dtype is None and not context.backend.has_bfloat16(device):
        context.warn_once(
            "autocast",
            f"{device} has no bfloat16, so autocast() keeps full precision. "
            "For float16, pass torch.float16 and use a GradScaler.",
        )
        return _full_precision(device)
    # A weight that was cached under `no_grad` would get no gradient later in the same block.
    return torch.autocast(device.type, dtype=dtype or torch.bfloat16, cache_enabled=False)


def _full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not torch.amp.autocast_mode.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)
