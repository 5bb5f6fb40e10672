"""Makes layers treat a sample the same, whichever other samples are on its rank."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...._parallel.batch_norm import is_synchronized
from ...._runtime.hooks import TOOL_HOOKS
from ...._utils.frames import user_line
from ..events import BATCH_NORM, DROPOUT
from .journal import Journal
from .tape import Tape

_DROPOUTS = frozenset(
    {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"}
)
# The position of `dropout_p` in the arguments.
_ATTENTIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_RECURRENT_LAYERS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
LAYERS = frozenset({*_DROPOUTS, *_ATTENTIONS, *_RECURRENT_LAYERS, "rrelu", "batch_norm"})


class LayerSteering:
    def __init__(self, journal: Journal, tape: Tape) -> None:
        self._journal = journal
        self._tape = tape
        # By layer, for activation checkpointing, which runs a layer again in the backward pass.
        self._last_statistics: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}
        self._is_in_synchronized_layer = False

    def install(self) -> None:
        """A synchronised layer is left alone, since it claims to equal one rank's by itself."""

        def note_layer(module: nn.Module, *_: object, has_ended: bool = False) -> None:
            if is_synchronized(module):
                self._is_in_synchronized_layer = not has_ended

        TOOL_HOOKS.marks_synchronized_layers = True
        register_module_forward_pre_hook(note_layer)
        register_module_forward_hook(functools.partial(note_layer, has_ended=True), always_call=True)

    def call(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], in_backward: bool) -> Any:
        """Stand in for a call of one of `LAYERS`."""
        if func is torch.nn.functional.batch_norm and kwargs["training"] and not self._is_in_synchronized_layer:
            return self._batch_norm(*args, **kwargs, in_backward=in_backward)
        if name in _DROPOUTS:
            args, kwargs = self._without_dropout(args, kwargs, 1, "p")
        elif name in _ATTENTIONS:
            args, kwargs = self._without_dropout(args, kwargs, _ATTENTIONS[name], "dropout_p")
        elif name in _RECURRENT_LAYERS:  # The probability is their only float.
            position = next((index for index, value in enumerate(args) if isinstance(value, float)), len(args))
            args, kwargs = self._without_dropout(args, kwargs, position, "dropout")
        elif func is torch.nn.functional.rrelu:
            kwargs = kwargs | {"training": False}
        return func(*args, **kwargs)

    def _without_dropout(self, args: Any, kwargs: dict[str, Any], position: int, keyword: str) -> tuple[Any, Any]:
        if not (args[position] if position < len(args) else kwargs.get(keyword)):
            return args, kwargs
        self._journal.observe(DROPOUT)
        if position < len(args):
            return (*args[:position], 0.0, *args[position + 1 :]), kwargs
        return args, kwargs | {keyword: 0.0}

    def _batch_norm(
        self,
        values: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        *,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        in_backward: bool,
    ) -> torch.Tensor:
        """Normalize with the reference's batch statistics, as constants.

        Synchronizing them would not do. It needs all ranks, while a program may run its model on one alone, and its
        gradient is only right on unequal shares if each rank's loss was weighted before the backward pass.
        """
        self._journal.observe(BATCH_NORM)
        layer = id(weight if running_mean is None else running_mean)
        if not (in_backward and layer in self._last_statistics):
            self._last_statistics[layer] = self._statistics(values.detach())
        mean, variance, count = self._last_statistics[layer]
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / max(count - 1, 1)).to(running_var.dtype), momentum)
        shape = (-1, *[1] * (values.ndim - 2))
        result = (values - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
        result = result if weight is None else result * weight.view(shape)
        return (result if bias is None else result + bias.view(shape)).to(values.dtype)

    def _statistics(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
        site = f"batch_norm() of {values.shape[1]} features at {user_line()}"
        place = self._tape.next_place(site)
        statistics = None if self._tape.is_recording else self._tape.play(place)
        if statistics is None:
            variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
            statistics = (mean, variance, values.numel() // values.shape[1])
            if self._tape.is_recording:
                self._tape.record(site, place, statistics)
        mean, variance, count = statistics
        return mean.to(values.device), variance.to(values.device), count
