"""Makes a lazy device as strict as CUDA about tensors that were left on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._utils import compat, pytree
from .._utils.device_mix import find_device_mix


class OneDeviceMode(torch.overrides.TorchFunctionMode):
    """Raises for a call that mixes devices. XLA would copy the CPU tensor at each call, and say nothing."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            name = getattr(func, "__name__", "").partition(".")[0]
            tensors = [leaf for leaf in pytree.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if mix := find_device_mix(name, tensors):
                hint = self._hint(mix.stray)
                raise RuntimeError(f"{name}() got a tensor on {mix.stray.device} among tensors on {mix.device}. {hint}")
        return func(*args, **kwargs)

    def _hint(self, stray: torch.Tensor) -> str:
        base = compat.view_base(stray)
        for root_path, root in self._modules.items():
            for path, module in root.named_modules(prefix=root_path or type(root).__name__):
                for name, value in vars(module).items():
                    if value is stray or (base is not None and value is base):
                        return f"{path}.{name} is a plain attribute, which doesn't move: use register_buffer()."
        return "Create it on the device of the inputs, or pass it as an argument."
