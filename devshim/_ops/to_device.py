"""`to_device`: containers are copied, and modules and optimizers move in place."""

import copy
import functools
from collections import UserDict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .._backends import Backend, RankInfo, get_backend, narrow_for_device
from .._runtime import RankContext, current_context
from .._runtime.training_calls import Training
from .._utils import compat, pytree
from .._utils.arrays import is_array
from . import stale_optimizers

T = TypeVar("T")

_NEVER_MOVED = frozenset({str, bytes, int, float, bool, type(None)})
_PLAIN_CONTAINERS = frozenset({dict, list, tuple})
# The ids of objects whose own `.to` is running. One that is written with `to_device(self)` must not be called again.
_running_own_to: set[int] = set()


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


class Mover:
    """One call of `to_device`. It remembers what it has moved, so that a tensor that appears twice is moved once."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self._device = device
        self._dtype = dtype
        # From a leaf's id to the leaf and its result. Holding the leaf keeps its id from being reused.
        self._moved: dict[int, tuple[Any, Any]] = {}

    def move(self, tree: Any) -> Any:
        return pytree.map_leaves(self._move_leaf, tree, has_own_to)

    def _move_leaf(self, leaf: Any) -> Any:
        if type(leaf) is torch.Tensor and self._dtype is None and leaf.device == self._device:
            return leaf  # After a loader, every tensor is there already, and asking is much faster than `.to`.
        if id(leaf) in self._moved:
            return self._moved[id(leaf)][1]
        if isinstance(leaf, torch.Tensor):
            moved = self._move_tensor(leaf)
        elif type(leaf) in _NEVER_MOVED:
            return leaf
        else:
            self._moved[id(leaf)] = (leaf, leaf)  # In case the object leads back to itself.
            moved = self._move_object(leaf)
        self._moved[id(leaf)] = (leaf, moved)
        return moved

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        # Converting comes first, since the device may lack the tensor's dtype.
        if self._dtype is not None and tensor.is_floating_point():
            return tensor.to(self._dtype).to(self._device)
        return narrow_for_device(tensor, self._device).to(self._device)

    def _convert(self, leaf: Any) -> Any:
        if self._dtype is not None and isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            return leaf.to(self._dtype)
        return leaf

    def _move_object(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module):
            self._move_module(obj)
        elif isinstance(obj, torch.optim.Optimizer):
            self._move_optimizer(obj)
        elif isinstance(obj, PackedSequence):  # Its batch sizes must stay on the CPU.
            data, sorted_indices, unsorted_indices = self.move((obj.data, obj.sorted_indices, obj.unsorted_indices))
            return PackedSequence(data, obj.batch_sizes, sorted_indices, unsorted_indices)
        elif has_own_to(obj) and not is_array(obj):
            return self._move_with_own_to(obj)
        return obj

    def _move_with_own_to(self, obj: Any) -> Any:
        duplicate = copy.copy(obj)  # Some `.to` methods work in place.
        moved = _call_own_to(duplicate, self._device)
        if moved is None:
            moved = duplicate
        if self._dtype is None:
            return moved
        # Its own `.to(dtype)` might convert integers too.
        if pytree.as_node(moved) is None and hasattr(moved, "__dict__"):
            vars(moved).update(pytree.map_leaves(self._convert, vars(moved)))
            return moved
        return pytree.map_leaves(self._convert, moved)

    def _move_module(self, module: nn.Module) -> None:
        old_devices = [parameter.device for parameter in module.parameters()]
        for tensor in (*module.parameters(), *module.buffers()):
            self._move_in_place(tensor)
        if old_devices != [parameter.device for parameter in module.parameters()]:
            stale_optimizers.update_at_next_step(module, functools.partial(_move_state_to_parameter, self._dtype))
        current_context().state(Training).watch_weights(module if isinstance(module, nn.ParameterList) else [module])
        if has_own_to(module):  # Only the module knows of an RNN's flat weights, or a metric's states.
            _call_own_to(module, self._device)

    def _move_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._move_in_place(parameter)
                self.move_optimizer_state(optimizer.state.get(parameter, {}), group)

    def move_optimizer_state(self, state: dict[str, Any], group: dict[str, Any]) -> None:
        """Move one parameter's state in place. `group` is its parameter group."""
        for key, value in state.items():
            if key != "step":
                state[key] = self.move(value)
            elif group.get("capturable") or group.get("fused"):  # Otherwise torch keeps the step count on the CPU.
                state[key] = Mover(self._device).move(value)

    def _move_in_place(self, tensor: torch.Tensor) -> None:
        """Move a parameter or a buffer, and keep it the same Python object for everything that holds it."""
        if type(tensor).to is not torch.Tensor.to or type(tensor.data) is not torch.Tensor:
            return  # This subclass is left to its module's own `.to`.
        data = tensor.data
        moved_data = self._move_tensor(data)
        if moved_data is data:
            return
        grad = tensor.grad
        tensor.grad = None  # torch refuses a gradient on another device than its parameter.
        compat.replace_data(tensor, moved_data)
        if grad is not None:
            tensor.grad = self._move_tensor(grad)


def has_own_to(obj: Any) -> bool:
    """Whether to move `obj` with its own `.to`. A mutable mapping's is not used: a tokenizer's output's is in place."""
    cls = type(obj)
    if cls in _PLAIN_CONTAINERS or not callable(getattr(cls, "to", None)) or id(obj) in _running_own_to:
        return False
    return not (isinstance(obj, dict | UserDict) or (isinstance(obj, Mapping) and hasattr(obj, "__setitem__")))


def _call_own_to(obj: Any, device: torch.device) -> Any:
    _running_own_to.add(id(obj))
    try:
        return obj.to(device)
    finally:
        _running_own_to.discard(id(obj))


def _move_state_to_parameter(
    dtype: torch.dtype | None, parameter: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
) -> None:
    Mover(parameter.device, dtype).move_optimizer_state(state, group)
