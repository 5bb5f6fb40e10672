"""Names the module or the line where something happens, and who holds a tensor on the wrong device."""

import contextlib
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import _tree
from .._errors import DevshimError
from .._frames import user_line

# These move tensors, copy one's properties, work pair by pair, or take lengths that must be on the CPU.
_MAY_MIX = ("to", "copy_", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_", "is_same_size", "module_load")
_MAY_MIX_PREFIXES = ("new", "_", "backward", "grad", "lstm", "gru", "rnn_", "ctc_loss", "tensor_split", "index_put")


def tensors_in(nest: Any, path: str = "") -> dict[str, torch.Tensor]:
    """By path. Those without plain values to read (sparse, nested, sharded, traced) are left out."""
    leaves = []
    with contextlib.suppress(_tree.NestError):
        leaves = _tree.flatten(nest, path)
    return {
        path: leaf
        for path, leaf in leaves
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested
        if type(leaf).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(leaf)
    }


def running_modules() -> list[nn.Module]:
    """Outermost first. The stack also knows of `model.forward(x)` and `model.generate(x)`, which run no hook."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if "self" in frame.f_code.co_varnames[:1]]
    return [owner for frame in frames[::-1] if isinstance(owner := frame.f_locals.get("self"), nn.Module)]


def name_module(modules: Sequence[nn.Module]) -> str:
    """The innermost of `modules`, by its path in the outermost that holds it."""
    own, modules = modules[-1], [getattr(module, "_orig_mod", module) for module in modules] + [modules[-1]]
    path, root = next((path, root) for root in modules for path, module in root.named_modules() if module is own)
    kind = type(own).__name__ + (f"({own.extra_repr()})" if own.extra_repr() else "")
    return f"{path} ({kind} in {type(root).__name__})" if path else kind


def name_call(function: str) -> str:
    modules = running_modules()
    return f"{function}(){f' in {name_module(modules)}' if modules else ''} at {user_line()}"


def check_devices(function: str, tensors: list[torch.Tensor]) -> None:
    tensors = [tensor for tensor in tensors if tensor.ndim or not tensor.is_cpu]  # a CPU scalar goes with anything
    devices = {tensor.device for tensor in tensors}
    is_operator = function.startswith("__") and function not in (
        "__getitem__",
        "__setitem__",
        "__set__",
        "__deepcopy__",
    )
    if len(devices) < 2 or function in _MAY_MIX or (function.startswith(_MAY_MIX_PREFIXES) and not is_operator):
        return
    home = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    stray = next(tensor for tensor in tensors if tensor.device != home)
    what, cure = "a tensor", "Make it with device=devshim.device(), or move it with devshim.to_device()."
    for root in running_modules()[:1]:
        for path, module in root.named_modules(prefix=type(root).__name__):
            for name, held in (vars(module) | module._parameters | module._buffers).items():
                if held is not None and (held is stray or held is stray._base):
                    what, cure = f"{path}.{name}", "Call devshim.replicate(model) once the model is complete."
                    if name in vars(module):
                        cure = f"A plain attribute does not move with its module: use register_buffer({name!r}, ...)."
    raise DevshimError(
        f"Wrong device: {what} of shape {tuple(stray.shape)} is on {stray.device}, but the other arguments of "
        f"{name_call(function)} are on {home}. {cure}"
    )
