"""The dtypes that a device can't hold."""

import torch

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
DEVICES_WITHOUT_FLOAT64 = frozenset({"mps"})


def narrow_for_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor in single precision if `device` has no double, and otherwise as it is.

    torch would refuse the move, and the default collation makes float64 of every Python float.
    """
    if tensor.dtype in _NARROWER and device.type in DEVICES_WITHOUT_FLOAT64:
        return tensor.to(_NARROWER[tensor.dtype])
    return tensor
