"""Gives values to a model that was built on the `meta` device.

Each module's `reset_parameters` runs on rank 0's CPU, so the values are the same on every backend and world size. A
tensor that no such method fills holds NaN, and must be loaded before the model runs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from .._backends.sharding import local_part
from .._runtime import Call, RankContext
from .._utils import compat
from .._utils.errors import DevshimError


def find_reset_method(module: nn.Module) -> Callable[[], object] | None:
    # torch's own MultiheadAttention and Transformer use the second name.
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(method := getattr(module, name, None)):
            reset: Callable[[], object] = method
            return reset
    return None


def _tensors(module: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


class MetaInitializer:
    """Fills one model's meta tensors on the CPU, a part at a time."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        self._were_meta = {id(tensor) for tensor in _tensors(model) if tensor.is_meta}
        self.unfilled_names: list[str] = []

    def fill(self, module: nn.Module, recurse: bool) -> None:
        """Fill the module's own tensors, and with `recurse` those of its submodules."""
        missing = [tensor for tensor in _tensors(module, recurse) if tensor.is_meta]
        if not missing:
            return
        was_reset: set[int] = set()
        if recurse:
            self._reset_children_first(module, was_reset)
        else:
            _allocate(missing)
        self.unfilled_names += [
            self._names[id(tensor)]
            for tensor in missing
            if id(tensor) not in was_reset or (tensor.is_floating_point() and tensor.isnan().any())
        ]

    def _reset_children_first(self, module: nn.Module, was_reset: set[int]) -> None:
        """This is the order of the constructors, so the random draws are those of a model built on the CPU."""
        # A tied weight keeps the values from its first user, and a tensor that never was on `meta` keeps its own.
        keep = [tensor for tensor in _tensors(module) if not tensor.is_meta]
        if len(keep) == len(_tensors(module)) and not any(id(tensor) in self._were_meta for tensor in keep):
            return
        for child in module.children():
            self._reset_children_first(child, was_reset)
        _allocate([tensor for tensor in _tensors(module, recurse=False) if tensor.is_meta])
        if reset := find_reset_method(module):
            kept_values = [tensor.detach().clone() for tensor in keep]
            with torch.no_grad(), torch.device("cpu"):
                reset()
                for tensor, value in zip(keep, kept_values):
                    tensor.copy_(value)
            was_reset.update(map(id, _tensors(module)))


def _allocate(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        placeholder = math.nan if tensor.is_floating_point() else 0
        compat.replace_data(tensor, torch.full(tensor.shape, placeholder, dtype=tensor.dtype, device="cpu"))


class _Unfilled(NamedTuple):
    name: str
    tensor: torch.Tensor
    version: int


class UnfilledGuard:
    """A forward pre-hook. It refuses to run a model with tensors that are still unfilled, and then removes itself."""

    def __init__(self, context: RankContext, model: nn.Module, names: list[str]) -> None:
        tensors = _tensors_by_name(model)
        self._context = context
        self._unfilled = [_Unfilled(name, tensors[name], compat.version_of(tensors[name])) for name in names]
        self._handle = model.register_forward_pre_hook(self, prepend=True)

    def __call__(self, model: nn.Module, args: Any) -> None:
        tensors = _tensors_by_name(model)
        with torch.no_grad(), compat.disable_torch_function():
            local_names = self._still_unfilled([old for old in self._unfilled if tensors.get(old.name) is old.tensor])
        call = Call("the first forward pass of a sharded model")
        names = sorted({name for names in self._context.channel.all_gather(call, local_names) for name in names})
        if names:
            listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            raise DevshimError(
                f"The model was built on the meta device, and nothing has given values to {listed}. Call "
                "devshim.load(path, into=model) first, or give their modules a reset_parameters() method. A buffer "
                "that no checkpoint holds must be created on the CPU, before shard()."
            )
        self._handle.remove()

    def _still_unfilled(self, candidates: list[_Unfilled]) -> list[str]:
        # Writes through `.data` don't change a version, so the values are read wherever NaN can mark them.
        floats = [old for old in candidates if old.tensor.is_floating_point()]
        have_nan = self._context.backend.download([local_part(old.tensor).isnan().any() for old in floats])
        others = [old for old in candidates if not old.tensor.is_floating_point()]
        return [
            *(old.name for old, has_nan in zip(floats, have_nan) if has_nan),
            *(old.name for old in others if compat.version_of(old.tensor) == old.version),
        ]


def _tensors_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])
