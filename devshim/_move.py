"""`to_device`: nests are copied, and modules and optimizers move in place."""

import copy
import gc
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from . import _backends, _tree
from ._backends import Backend, Seat
from ._world import current

T = TypeVar("T")

_NEVER_MOVED = frozenset({str, bytes, int, float, bool, type(None)})
_PLAIN_CONTAINERS = frozenset({dict, list, tuple})
_inside_own_to: set[int] = set()  # a `.to` may be written with `to_device(self)`, which must not call it again


def to_device(obj: T, device: torch.device | str | int | None = None, *, dtype: torch.dtype | None = None) -> T:
    """Moves every tensor in `obj`, by default to this rank's device, and returns the same shape of thing.

    Containers are copied. Modules and optimizers move in place, with tied weights still tied.
    `dtype` converts floating-point tensors only.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        error = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise error(f"dtype is {dtype!r}. Pass a floating-point torch dtype, such as torch.bfloat16.")
    target = current().device if device is None else _parse_device(device)
    if type(obj) is torch.Tensor and dtype is None:
        return obj.to(target)  # type: ignore[attr-defined, no-any-return]
    return _Move(target, dtype).nest(obj)  # type: ignore[no-any-return]


def start_upload(obj: T, backend: Backend, device: torch.device) -> Callable[[], T]:
    """Starts moving a batch in one transfer, and returns what hands it over."""
    move = _Move(device, None)
    leaves: dict[int, torch.Tensor] = {}

    def start(leaf: Any) -> Any:
        if _is_plain_data(leaf):
            return leaves.setdefault(id(leaf), leaf)
        return leaf.copy() if _tree.is_array(leaf) else move.nest(leaf)

    # All of it is read now, since a stream may fill the same containers and buffers with its next batch.
    started = _tree.map_leaves(start, obj, _moves_itself)
    hand_over = backend.upload(list(leaves.values()), device)

    def finish() -> T:
        moved = dict(zip(leaves, hand_over()))
        return _tree.map_leaves(lambda leaf: moved.get(id(leaf), leaf), started, _moves_itself)  # type: ignore[no-any-return]

    return finish


def _is_plain_data(leaf: Any) -> bool:
    is_dense = type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout is torch.strided
    return is_dense and not (leaf.requires_grad or leaf.is_conj() or leaf.is_neg())


def _parse_device(device: torch.device | str | int) -> torch.device:
    if isinstance(device, int):
        return torch.device(current().device.type, device)
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device is {device!r}. Pass a torch.device or a name such as 'cpu'. A dtype goes in dtype=.")
    kind, _, index = str(device).strip().lower().partition(":")
    if kind in ("cpu", "meta"):
        return torch.device(kind)
    if index and not index.isdecimal():
        raise ValueError(f"device is {device!r}. Write it as {kind!r} or '{kind}:0'.")
    backend, session = _backends.named(kind), current()
    default = session.device if session.backend is backend else backend.device(Seat())
    return torch.device(kind, int(index)) if index else default


def _moves_itself(obj: Any) -> bool:
    """Whether `obj` has a `.to` of its own. A mapping's is passed over, since a tokenizer's output mutates."""
    kind = type(obj)
    if kind in _PLAIN_CONTAINERS or not callable(getattr(kind, "to", None)) or id(obj) in _inside_own_to:
        return False
    return not isinstance(obj, dict | UserDict) and not (isinstance(obj, Mapping) and hasattr(obj, "__setitem__"))


def _call_own_to(obj: Any, device: torch.device) -> Any:
    _inside_own_to.add(id(obj))
    try:
        return obj.to(device)
    finally:
        _inside_own_to.discard(id(obj))


def live_instances(base: type[T]) -> list[T]:
    """All that exist, since nothing leads from a parameter to the optimizer or the wrapper that holds it."""
    kinds: list[type] = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [obj for obj in gc.get_referrers(*kinds) if type(obj) in kinds]


class _Move:
    def __init__(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.device, self.dtype = device, dtype
        self.done: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id from being reused

    def nest(self, obj: Any, depth: int = 0) -> Any:
        """Most batches hold plain tensors in plain containers, for which the general walk takes twice as long."""
        kind = type(obj)
        if kind is torch.Tensor and self.dtype is None and id(obj) not in self.done:
            moved = obj.to(self.device)
            self.done[id(obj)] = obj, moved
            return moved
        if kind in _NEVER_MOVED:
            return obj
        if kind not in _PLAIN_CONTAINERS or depth >= _tree.MAX_DEPTH:
            return _tree.map_leaves(self._leaf, obj, _moves_itself, depth)
        if kind is dict:
            return {key: self.nest(value, depth + 1) for key, value in obj.items()}
        return kind([self.nest(item, depth + 1) for item in obj])

    def _leaf(self, leaf: Any) -> Any:
        if type(leaf) in _NEVER_MOVED:
            return leaf
        if known := self.done.get(id(leaf)):
            return known[1]
        self.done[id(leaf)] = (leaf, leaf)
        moved = self._tensor(leaf) if isinstance(leaf, torch.Tensor) else self._object(leaf)
        self.done[id(leaf)] = (leaf, moved)
        return moved

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.dtype is None or not tensor.is_floating_point():
            return tensor.to(self.device)
        # Converting first lets float64 reach a device that lacks it.
        return tensor.to(self.dtype).to(self.device)

    def _object(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module):
            self._module(obj)
        elif isinstance(obj, torch.optim.Optimizer):
            self._optimizer(obj)
        elif isinstance(obj, PackedSequence):
            data, sorted_indices, unsorted_indices = self.nest((obj.data, obj.sorted_indices, obj.unsorted_indices))
            return PackedSequence(data, obj.batch_sizes, sorted_indices, unsorted_indices)
        elif _moves_itself(obj) and not _tree.is_array(obj):
            return self._through_its_own_to(obj)
        return obj

    def _through_its_own_to(self, obj: Any) -> Any:
        duplicate = copy.copy(obj)  # some `.to` methods work in place
        moved = _call_own_to(duplicate, self.device)
        moved = duplicate if moved is None else moved
        if self.dtype is not None:  # its own `.to(dtype)` might convert integers too
            moved = self._cast(moved)
        return moved

    def _cast(self, obj: Any) -> Any:
        def cast(leaf: Any) -> Any:
            return leaf.to(self.dtype) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf

        if _tree.split(obj) is None and hasattr(obj, "__dict__"):
            vars(obj).update(_tree.map_leaves(cast, vars(obj)))
            return obj
        return _tree.map_leaves(cast, obj)

    def _module(self, module: nn.Module) -> None:
        devices = [(parameter, parameter.device) for parameter in module.parameters()]
        for tensor in (*module.parameters(), *module.buffers()):
            self._in_place(tensor)
        if moved := {id(parameter) for parameter, before in devices if parameter.device != before}:
            for optimizer in filter(lambda each: vars(each).get("state"), live_instances(torch.optim.Optimizer)):
                self._optimizer(optimizer, only=moved)  # Adagrad has state from the start, and any has after a load
        if _moves_itself(module):  # for what only the module knows: an RNN's flat weights, a metric's states
            _call_own_to(module, self.device)

    def _optimizer(self, optimizer: torch.optim.Optimizer, only: set[int] | None = None) -> None:
        for group in optimizer.param_groups:
            step_stays = not (group.get("capturable") or group.get("fused"))
            for parameter in (each for each in group["params"] if only is None or id(each) in only):
                self._in_place(parameter)
                state = optimizer.state.get(parameter, {})
                for key, value in state.items():
                    if key != "step":
                        state[key] = self.nest(value)
                    elif not step_stays:
                        state[key] = _Move(self.device, None).nest(value)

    def _in_place(self, tensor: torch.Tensor) -> None:
        """Moves a parameter or a buffer, and keeps it the same Python object for all who hold it."""
        if type(tensor).to is not torch.Tensor.to or type(tensor.data) is not torch.Tensor:
            return  # a subclass that its module must move
        data = tensor.data
        moved = self._tensor(data)
        if moved is data:
            return
        gradient, tensor.grad = tensor.grad, None
        if torch._has_compatible_shallow_copy_type(data, moved):
            tensor.data = moved
        else:
            # Here `Module.to` would make a new parameter, and `swap_tensors` refuses while a graph is alive.
            torch._C._swap_tensor_impl(tensor, moved.requires_grad_(tensor.requires_grad))
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if getattr(tensor, hooks):
                    setattr(tensor, hooks, getattr(tensor, hooks))  # assigning registers them again
        if gradient is not None:
            tensor.grad = self._tensor(gradient)
