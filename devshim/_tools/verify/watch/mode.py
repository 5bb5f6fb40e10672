"""Sees the program's torch calls, and hands those that matter to the watchers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ...._utils import compat
from ...._utils.frames import is_devshim_file, user_line
from ..events import Fact
from .draws import TORCH_DRAWS, DrawSteering
from .dropout import WITH_DROPOUT, without_dropout
from .journal import Journal
from .updates import UpdateWatcher

_BACKWARD_FUNCTIONS = (torch.autograd.backward, torch.autograd.grad)
_GET_GRADIENT = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_GET_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_UPDATES = frozenset({"add_", "sub_", "mul_", "copy_", "addcmul_", "addcdiv_", "lerp_", "__iadd__", "__isub__"})
_USES_OF_WEIGHTS = frozenset({"matmul", "mm", "mv", "linear", "mul", "__getitem__", "embedding", "conv1d", "conv2d"})


class VerifyMode(torch.overrides.TorchFunctionMode):
    def __init__(self, journal: Journal, updates: UpdateWatcher, draws: DrawSteering) -> None:
        self._journal = journal
        self._updates = updates
        self._draws = draws
        self._last_parameter_data: torch.Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "__get__":
            return self._get_attribute(func, args[0])
        if name in TORCH_DRAWS and not self._journal.is_natural:
            return self._draws.draw(name, func, args, kwargs)
        if name in WITH_DROPOUT and not self._journal.is_natural and (changed := without_dropout(name, args, kwargs)):
            self._journal.observe(Fact.DROPOUT)
            self._draws.note_unsteered_noise(f"the dropout at {user_line()}")
            return func(*changed[0], **changed[1])
        if func is torch.Tensor.backward or func is torch.nn.functional.gumbel_softmax:
            return self._call_with_mode_on(func, args, kwargs, is_backward=func is torch.Tensor.backward)
        if func in _BACKWARD_FUNCTIONS:
            return self._call_with_mode_on(func, args, kwargs, is_backward=True)
        if name in _USES_OF_WEIGHTS and self._updates.wants_plain_inputs and torch.is_grad_enabled():
            if any(isinstance(value, torch.Tensor) and value.requires_grad for value in args):
                self._updates.note_inputs([value for value in args if not getattr(value, "requires_grad", True)])
        elif self._updates.parameters_awaiting_update and self._is_update_by_hand(name, func, args):
            self._updates.note_update_by_hand()
        return func(*args, **kwargs)

    def _is_update_by_hand(self, name: str, func: Callable[..., Any], args: Any) -> bool:
        if name not in _UPDATES and func != _SET_DATA:
            return False
        return args[0] is self._last_parameter_data or id(args[0]) in self._updates.parameters_awaiting_update

    def _get_attribute(self, getter: Callable[..., Any], tensor: torch.Tensor) -> Any:
        value = getter(tensor)
        if getter == _GET_GRADIENT and value is not None and _is_called_by_clipping():
            self._updates.note_clipped_gradient(value)
        elif getter == _GET_DATA and id(tensor) in self._updates.parameters_awaiting_update:
            self._last_parameter_data = value
        return value

    def _call_with_mode_on(self, func: Callable[..., Any], args: Any, kwargs: Any, *, is_backward: bool) -> Any:
        """A mode is off inside the calls that it sees. It must be on when activation checkpointing reruns layers."""
        was_in_backward = self._journal.is_in_backward
        if is_backward and not was_in_backward and self._journal.is_recording:
            self._updates.note_backward(args[:1])
        self._journal.is_in_backward = was_in_backward or is_backward
        try:
            with self:
                return compat.without_torch_function_dispatch(func)(*args, **kwargs)
        finally:
            self._journal.is_in_backward = was_in_backward


def _is_called_by_clipping() -> bool:
    frame = inspect.currentframe()
    while frame is not None and is_devshim_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad"


def turn_off_autocast(journal: Journal) -> None:
    """Half precision's rounding errors are larger than those of some mistakes."""
    initialize = torch.autocast.__init__

    @functools.wraps(initialize)
    def initialize_as_off(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if enabled:
            journal.observe(Fact.AUTOCAST)
        initialize(self, device_type, dtype, False, cache_enabled)

    torch.autocast.__init__ = initialize_as_off  # type: ignore[method-assign]
