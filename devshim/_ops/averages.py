"""`Averages`."""

import collections
import numbers
from typing import Any

import torch

from .._runtime import Call, collective, current_context
from .._runtime.current_batch import current_batches
from .._runtime.loaders import LiveLoaders
from .._utils.arrays import is_array, is_numpy_scalar
from .._utils.errors import CheckpointError, DevshimError
from .._utils.tensors import is_fsdp_tensor
from .._utils.versions import check_state_header
from .weights import Factor, apply_weight, check_weight, divide_by_total

STATE_VERSION = 1

# For each name, the weighted sum of its values and the sum of its weights.
_Sums = dict[str, list[float]]


class Averages:
    """Running means over all ranks, such as an epoch's loss and accuracy. Put it in a checkpoint, and it resumes.

    Example:
        >>> averages = devshim.Averages()
        >>> averages.add(loss=0.5, accuracy=torch.tensor([True, True, True, False]), weight=4)
        >>> averages.add(loss=3.0, accuracy=torch.tensor([False]), weight=1)
        >>> averages.result()
        {'loss': 1.0, 'accuracy': 0.6}
    """

    __module__ = "devshim"

    def __init__(self) -> None:
        self._sums: _Sums = {}
        # What is on a device is added up there. The keys are a name, a place in its `_Sums`, and the device.
        self._sums_on_devices: dict[tuple[str, int, torch.device], torch.Tensor] = {}
        self._has_unread_values = False
        self._was_just_loaded = False

    def add(self, /, weight: float | torch.Tensor | None = None, **values: Any) -> None:
        """Add one batch's values. This neither communicates nor waits for the device.

        Args:
            weight: How many things each single number is the mean of, such as tokens. The default is the number of
                this rank's samples in the batch that `loader` or `split` gave last, or else 1. With 0, even a NaN adds
                nothing.
            **values: Numbers, tensors or arrays, by name. One with dimensions counts each element. A single number is
                a mean over this rank's share.
        """
        checked_weight = check_weight(weight, "mean")
        if checked_weight is None:
            checked_weight = _default_weight(values)
        terms = {name: _terms(name, value, checked_weight) for name, value in values.items()}
        for name, pair in terms.items():
            sums = self._sums.setdefault(name, [0.0, 0.0])
            for place, term in enumerate(pair):
                if isinstance(term, torch.Tensor):
                    self._add_on_device((name, place, term.device), term)
                else:
                    sums[place] += term
        self._has_unread_values, self._was_just_loaded = True, False

    def _add_on_device(self, key: tuple[str, int, torch.device], term: torch.Tensor) -> None:
        total = self._sums_on_devices[key] if key in self._sums_on_devices else _beside(term, 0.0)
        self._sums_on_devices[key] = total + term

    @collective
    def result(self) -> dict[str, float]:
        """Get the means of all that any rank has added since the last `reset`. All ranks must call this.

        Returns:
            A float for each name, the same on all ranks. It is NaN if all its weights were 0.
        """
        sums = self._sum_over_ranks("Averages.result()")
        self._has_unread_values = self._was_just_loaded = False
        return {name: divide_by_total(total, weight, zero_if_no_weight=False) for name, (total, weight) in sums.items()}

    def reset(self) -> None:
        """Start again. Call it after `result`, and not before the loop, where it would drop what `load` restored."""
        loaders = current_context().state(LiveLoaders).loaders
        if self._was_just_loaded and self._has_unread_values and any(each._is_awaited() for each in loaders):  # noqa: SLF001
            raise CheckpointError(
                "reset() would drop the values that load() has restored, from the first part of the pass that was "
                "saved. Call it after result(), at the end of each epoch, and not at the start."
            )
        self._sums = {}
        self._sums_on_devices = {}
        self._has_unread_values = self._was_just_loaded = False

    @collective
    def state_dict(self) -> dict[str, Any]:
        """Add up the ranks' sums. All ranks must call this.

        Returns:
            A small dict of plain values, the same on all ranks.
        """
        sums = self._sum_over_ranks("the state_dict() of Averages")
        is_unread = current_context().channel.all_reduce(
            Call("the state_dict() of Averages"), self._has_unread_values, any
        )
        return {"kind": "averages", "version": STATE_VERSION, "sums": sums, "is_unread": is_unread}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the sums.

        Args:
            state: What `state_dict()` returned, on any world size.
        """
        check_state_header(state, "averages", STATE_VERSION)
        is_main = current_context().rank == 0
        self._sums = {name: list(sums) if is_main else [0.0, 0.0] for name, sums in state["sums"].items()}
        self._sums_on_devices = {}
        self._has_unread_values, self._was_just_loaded = state["is_unread"], True

    def _sum_over_ranks(self, call_name: str) -> _Sums:
        context = current_context()
        own = {name: list(sums) for name, sums in self._sums.items()}
        on_devices = self._sums_on_devices
        for (name, place, _), value in zip(on_devices, context.backend.download(list(on_devices.values()))):
            own[name][place] += value.item()
        return context.channel.all_reduce(Call(call_name), own, _add_up)


def _default_weight(values: dict[str, Any]) -> float:
    batches = current_batches(current_context())
    batch, evaluation_size = batches.latest, batches.evaluation_size
    size = 1 if batch is None or batch.local_size is None else batch.local_size
    if evaluation_size in (None, size) or any(getattr(value, "requires_grad", False) for value in values.values()):
        return float(size)
    if torch.is_grad_enabled() and any(getattr(value, "ndim", 0) == 0 for value in values.values()):
        raise DevshimError(
            f"These values could be means over a training batch, of which this rank has {size} samples, or over the "
            f"batch that was then split under no_grad, of which it has {evaluation_size}. Pass weight=len(x)."
        )
    return float(evaluation_size or 0)


def _terms(name: str, value: Any, weight: Factor) -> tuple[Factor, Factor]:
    """Return what a value adds to its weighted sum, and to the sum of its weights."""
    total, count = _sum_and_count(name, value)
    if count is not None:
        return total, count
    if isinstance(weight, torch.Tensor):
        weight = _widened(weight)
        return apply_weight(_beside(total if isinstance(total, torch.Tensor) else weight, total), weight), weight
    if isinstance(total, torch.Tensor):
        return apply_weight(total.reshape(1), _beside(total, weight)), weight
    return apply_weight(total, weight), weight


def _sum_and_count(name: str, value: Any) -> tuple[Factor, int | None]:
    """The sum stays on a device. The count is None for a single number."""
    if (is_array(value) or is_numpy_scalar(value)) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value[...].astype("float64"))
    if isinstance(value, numbers.Real):
        return float(value), None
    if not isinstance(value, torch.Tensor) or value.is_complex():
        raise TypeError(
            f"{name} is a {type(value).__name__} ({value!r:.40}). Pass a real number, a tensor or an array."
        )
    if is_fsdp_tensor(value):
        raise TypeError(f"{name} is a number from a sharded model, such as a norm. Pass devshim.reduce() of it.")
    total = _widened(value).sum()
    return total.item() if total.is_cpu else total, value.numel() if value.ndim else None


def _beside(like: torch.Tensor, value: Any) -> torch.Tensor:
    """Return a number as a tensor of one element on the device. XLA would build 0 and 1 into another graph."""
    if isinstance(value, torch.Tensor):
        return value.to(like.device).reshape(1)
    if current_context().backend.is_lazy:
        return torch.tensor([value], dtype=like.dtype, device="cpu").to(like.device)
    return like.new_full((1,), value)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.float64 if tensor.is_cpu else current_context().backend.widest_float)


def _add_up(sums_by_rank: list[_Sums]) -> _Sums:
    totals: _Sums = collections.defaultdict(lambda: [0.0, 0.0])
    for sums in sums_by_rank:
        for name, (total, weight) in sums.items():
            totals[name] = [totals[name][0] + total, totals[name][1] + weight]
    return dict(totals)
