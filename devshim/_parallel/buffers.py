"""Keeps the replicas' buffers equal: running means and variances are averaged, and the rest follow one rank.

A small buffer of a module in training mode is synchronised on every step, since a change through `.data` leaves no
trace. Any other is synchronised when it has changed in a way that shows, or once a checksum has found it to differ.
"""

import dataclasses
import weakref
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from .._ops import staging
from .._ops.all_reduce import all_reduce_buckets
from .._ops.buckets import Bucket, complex_to_real, plan_buckets, restore_dtype
from .._ops.checksums import checksums
from .._runtime import Call, RankContext
from .._utils import compat
from .._utils.tensors import is_sharded, overwrite
from .agreement import Agreement
from .batch_norm import is_synchronized
from .gradient_buckets import Factor

_MAX_SMALL_BYTES = 256 << 10
_AVERAGED_NAMES = ("running_mean", "running_var")

_Key = tuple[int, str]  # A module's number, and the buffer's name in it.


@dataclasses.dataclass
class _History:
    """What one rank remembers of one module's buffers, by name."""

    stamps: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)  # The id and version when last seen.
    changing_unseen: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class _Histories:
    by_module: "weakref.WeakKeyDictionary[nn.Module, _History]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


class _Buffer(NamedTuple):
    tensor: torch.Tensor
    module: nn.Module
    history: _History
    is_due: bool
    is_averaged: bool

    @property
    def layout(self) -> tuple[object, ...]:
        return tuple(self.tensor.shape), self.tensor.dtype, self.tensor.is_cpu


class _Report(NamedTuple):
    """What a rank tells the others of one buffer."""

    layout: tuple[object, ...]
    is_due: bool
    is_averaged: bool
    checksum: int | None


class BufferSync:
    """One synchronisation. `modules` holds each module with a number that is the same on every rank."""

    def __init__(self, context: RankContext, modules: Iterable[tuple[int, nn.Module]]) -> None:
        self._context = context
        self._buffers: dict[_Key, _Buffer] = {}
        for number, module in modules:
            if compat.own_buffers(module) and not is_synchronized(module):
                self._add_buffers_of(number, module)

    def _add_buffers_of(self, number: int, module: nn.Module) -> None:
        histories = self._context.state(_Histories).by_module
        history = histories.get(module) or histories.setdefault(module, _History())
        for name, tensor in compat.own_buffers(module).items():
            if tensor is None or not _can_synchronize(tensor):
                continue
            is_always_due = module.training and (tensor.nbytes <= _MAX_SMALL_BYTES or name in _AVERAGED_NAMES)
            is_due = is_always_due or name in history.changing_unseen or history.stamps.get(name) != _stamp(tensor)
            is_averaged = module.training and name in _AVERAGED_NAMES and tensor.is_floating_point()
            self._buffers[number, name] = _Buffer(tensor, module, history, is_due, is_averaged)

    def signature(self) -> int | None:
        """Return a number that is equal on ranks that want to synchronise the same buffers, or None for no buffers."""
        due = [(key, buffer.layout, buffer.is_averaged) for key, buffer in self._buffers.items() if buffer.is_due]
        return zlib.crc32(repr(due).encode()) if due else None

    def run(self, name: str, agreement: Agreement, weight: Factor, *, compare_checksums: bool) -> None:
        """All ranks call this together. `name` is the public call's. A rank with weight 0 adds nothing."""
        call = Call(f"{name}, for the buffers")
        if compare_checksums or not agreement.have_same_buffers:
            is_averaged = self._agree_on_buffers(call, compare_checksums)
        else:
            is_averaged = {key: buffer.is_averaged for key, buffer in self._buffers.items() if buffer.is_due}
        if is_averaged:
            averaged = [key for key in is_averaged if is_averaged[key]]
            copied = [key for key in is_averaged if not is_averaged[key]]
            results = self._reduce(call, averaged, copied, agreement, weight)
            self._write(averaged + copied, results)
        for (_, buffer_name), buffer in self._buffers.items():
            buffer.history.stamps[buffer_name] = _stamp(buffer.tensor)

    def _agree_on_buffers(self, call: Call, compare_checksums: bool) -> dict[_Key, bool]:
        """Return the buffers to synchronise, each with whether it is averaged."""
        quiet = {key: buffer.tensor for key, buffer in self._buffers.items() if compare_checksums and not buffer.is_due}
        sums = dict(zip(quiet, checksums(self._context, list(quiet.values()))))
        reports = {
            key: _Report(buffer.layout, buffer.is_due, buffer.is_averaged, sums.get(key))
            for key, buffer in self._buffers.items()
        }
        is_averaged, changed_unseen = self._context.channel.all_reduce(call, reports, _choose_buffers)
        for key in changed_unseen:
            self._buffers[key].history.changing_unseen.add(key[1])
        return is_averaged

    def _reduce(
        self, call: Call, averaged: list[_Key], copied: list[_Key], agreement: Agreement, weight: Factor
    ) -> list[torch.Tensor]:
        """Return the new values of the averaged buffers, and then those of the copied ones."""
        context = self._context
        is_source = self._is_source(agreement, weight)
        # If every weight is 0, the source's values are kept.
        counts = is_source | (weight != 0)
        originals = [self._buffers[key].tensor for key in averaged + copied]
        staged = [complex_to_real(tensor) for tensor in staging.stage(context, originals)]
        # In the widest type, the mean of equal values is that value again.
        widest = context.backend.widest_float
        wide = [tensor.to(torch.float64 if tensor.is_cpu else widest) for tensor in staged[: len(averaged)]]
        # A sum in which only one rank has values lets all buffers travel together.
        own = [_keep_if(is_source, tensor) for tensor in staged[len(averaged) :]]

        buckets: list[tuple[Bucket, list[int]]] = []  # Each has its indices into `originals`.
        for tensors, first, op, op_weight in ((wide, 0, "mean", counts * 1.0), (own, len(averaged), "sum", None)):
            for indices in plan_buckets(tensors):
                bucket = Bucket(context, [tensors[index] for index in indices], op, op_weight)
                buckets.append((bucket, [first + index for index in indices]))
        if any(bucket.flat.is_cpu for bucket, _ in buckets):
            all_reduce_buckets(context, call, [bucket for bucket, _ in buckets])
        else:
            for bucket, _ in buckets:
                bucket.all_reduce()

        results = list(staged)
        for bucket, indices in buckets:
            for index, result in zip(indices, bucket.unpack()):
                results[index] = restore_dtype(result, originals[index])
        return staging.restore_devices(context, results, originals)

    def _is_source(self, agreement: Agreement, weight: Factor) -> Any:
        """Whether this is the lowest rank whose weight is not 0. If any weight is on a device, so is the answer."""
        context = self._context
        if agreement.divisor is not None:
            return context.rank == (agreement.first_contributor or 0)
        is_own = torch.arange(context.world_size, device=context.comm_device) == context.rank
        contributes = context.communicator.all_reduce((is_own & (weight != 0)).float(), "sum")
        return contributes.argmax() == context.rank

    def _write(self, keys: list[_Key], results: list[torch.Tensor]) -> None:
        replacements: dict[int, torch.Tensor] = {}  # By the old tensor's id, so that shared buffers stay shared.
        for key, result in zip(keys, results):
            buffer = self._buffers[key]
            if buffer.is_averaged or not compat.is_held_by_torch(buffer.tensor):
                overwrite(buffer.tensor.data, result)  # Through `.data`, which autograd's check of versions ignores.
                continue
            # A backward pass that is still to come needs the values that this rank's forward pass used.
            replacement = replacements.setdefault(id(buffer.tensor), result.clone())
            compat.own_buffers(buffer.module)[key[1]] = replacement
            self._buffers[key] = buffer._replace(tensor=replacement)


def _keep_if(condition: bool | torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(condition, torch.Tensor):
        return torch.where(condition.to(tensor.device), tensor, torch.zeros_like(tensor))
    return tensor if condition else torch.zeros_like(tensor)


def _can_synchronize(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor and (nn.parameter.is_lazy(tensor) or is_sharded(tensor)):
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_inference())


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), compat.version_of(tensor)


def _choose_buffers(reports_by_rank: list[dict[_Key, _Report]]) -> tuple[dict[_Key, bool], list[_Key]]:
    is_averaged = {}
    changed_unseen = []
    for key, first in reports_by_rank[0].items():
        reports = [reports[key] for reports in reports_by_rank if key in reports]
        # A buffer whose shape differs is a cache, such as one that follows each rank's sequence length.
        if len(reports) < len(reports_by_rank) or any(report.layout != first.layout for report in reports):
            continue
        if not any(report.is_due for report in reports):
            if all(report.checksum == first.checksum for report in reports):
                continue
            changed_unseen.append(key)
        is_averaged[key] = any(report.is_averaged for report in reports)
    return is_averaged, changed_unseen
