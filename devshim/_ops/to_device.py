"""`to_device`."""

from typing import NamedTuple, TypeVar

import torch

from .._backends import Backend, RankInfo, get_backend, narrow_for_device
from .._runtime import RankContext, current_context
from .mover import Mover

T = TypeVar("T")


def to_device(obj: T, device: torch.device | str | int | None = None, *, dtype: torch.dtype | None = None) -> T:
    """Move every tensor in `obj` to a device. This takes the place of `.cuda()`.

    Containers keep their type and are copied, not changed. Sets, `PackedSequence`s and objects with their own `.to`
    work too, and any other leaf is passed through. A tensor that appears twice is moved once. On MPS, which has no
    float64, that becomes float32.

    Modules and optimizers move in place. Tied weights stay tied. An optimizer that was built before its module moved
    still trains it, and its state follows at its next step.

    Args:
        obj: A tensor, a module, an optimizer, or any nest of them.
        device: Where to move it. The default is this rank's device.
        dtype: A dtype to convert floating-point tensors to. Other tensors keep theirs.

    Returns:
        The same shape of thing as `obj`, on the device.

    Example:
        >>> batch = devshim.to_device({"ids": torch.ones(2, 8), "names": ["a", "b"]})
        >>> batch["ids"].device == devshim.device()
        True
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        error_type = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise error_type(f"dtype is {dtype!r}. Pass a floating-point torch dtype, such as torch.bfloat16.")
    target = current_context().device if device is None else _parse_device(device)
    if type(obj) is torch.Tensor and dtype is None:
        return narrow_for_device(obj, target).to(target)  # type: ignore[arg-type, return-value]
    if dtype is None and _is_flat_and_on(obj, target):  # Most batches are, on the CPU or after a loader.
        return type(obj)(obj)  # type: ignore[call-arg]
    moved: T = Mover(target, dtype).move(obj)
    return moved


class Target(NamedTuple):
    device: torch.device
    backend: Backend


def choose_target(context: RankContext, device: torch.device | str | int | None) -> Target:
    """Return what a `device=` argument means. Several ranks can't all have the one accelerator that it names."""
    if device is None:
        return Target(context.device, context.backend)
    chosen = _parse_device(device)
    if context.world_size > 1 and chosen.type != "cpu" and chosen != context.device:
        raise ValueError(
            f"device is {device!r}, but rank {context.rank} of {context.world_size} runs on {context.device}. "
            "Leave device= out, or pass devshim.device()."
        )
    return Target(chosen, get_backend("cpu" if chosen.type == "meta" else chosen.type))


def _is_flat_and_on(obj: object, device: torch.device) -> bool:
    """Whether this is a plain tuple or list of tensors that are on the device already."""
    if type(obj) is not tuple and type(obj) is not list:
        return False
    for item in obj:  # noqa: SIM110  A generator would take as long as the test.
        if type(item) is not torch.Tensor or item.device != device:
            return False
    return True


def _parse_device(device: torch.device | str | int) -> torch.device:
    if isinstance(device, int):
        return torch.device(current_context().device.type, device)
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device is {device!r}. Pass a torch.device or a name such as 'cpu'. A dtype goes in dtype=.")
    device_type, _, index = str(device).strip().lower().partition(":")
    if device_type in ("cpu", "meta"):
        return torch.device(device_type)
    if index and not index.isdecimal():
        raise ValueError(f"device is {device!r}. Write it as {device_type!r} or '{device_type}:0'.")
    # The backend is asked even if there is an index, because that starts a lazy device's runtime.
    backend = get_backend(device_type)
    context = current_context()
    default_device = context.device if context.backend is backend else backend.device(RankInfo())
    return torch.device(device_type, int(index)) if index else default_device
