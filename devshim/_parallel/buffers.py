"""Keeps the replicas' buffers equal: running means and variances are averaged, and the rest follow one rank.

A small buffer of a module in training mode is synchronised on every step, since a change through `.data` leaves no
trace. Any other is synchronised when it has changed in a way that shows, or once a checksum has found it to differ.
"""

import weakref
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from .._ops.buckets import accumulation_dtype, flatten, plan_buckets, unflatten
from .._ops.checksums import checksums
from .._ops.weights import apply_weight
from .._runtime import Call, RankContext
from .._utils import compat
from .._utils.tensors import is_fsdp_tensor, overwrite
from .agreement import Agreement
from .batch_norm import SynchronizedForward, is_synchronized
from .shares import Contribution

_MAX_SMALL_BYTES = 256 << 10
_AVERAGED_NAMES = ("running_mean", "running_var")

_Key = tuple[int, str]  # A module's number, and the buffer's name in it.


# For a module's buffers, by name, the id and version when last seen. None marks one that changes without a trace.
_History = dict[str, tuple[int, int] | None]


class _Histories(weakref.WeakKeyDictionary[nn.Module, _History]):
    """What one rank remembers of each module's buffers."""


class _Buffer(NamedTuple):
    tensor: torch.Tensor
    module: nn.Module
    history: _History | None  # None for one that needs none.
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
        self._packed: list[tuple[list[_Key], bool]] = []  # For each flat tensor, its buffers and whether it is a mean.
        self._synchronized: list[tuple[int, nn.Module]] = []  # Their statistics are equal on all ranks already.
        self._ran_alone: list[SynchronizedForward] = []  # In `solo()`, these have changed one rank's statistics.
        for number, module in modules:
            if not is_synchronized(module):
                self._add_buffers_of(number, module, can_average=True)
            elif (forward := vars(module)["forward"]).has_run_alone:
                self._ran_alone.append(forward)
                self._add_buffers_of(number, module, can_average=False)
            else:
                self._synchronized.append((number, module))

    def _add_buffers_of(self, number: int, module: nn.Module, can_average: bool) -> None:
        is_training = module.training
        for name, tensor in compat.own_buffers(module).items():
            if tensor is None or not _can_synchronize(tensor):
                continue
            is_statistic = name in _AVERAGED_NAMES
            if is_training and (is_statistic or tensor.nbytes <= _MAX_SMALL_BYTES):
                is_averaged = can_average and is_statistic and tensor.is_floating_point()
                self._buffers[number, name] = _Buffer(tensor, module, None, True, is_averaged)
            else:
                history = self._context.state(_Histories).setdefault(module, {})
                is_due = history.get(name) != _stamp(tensor)
                self._buffers[number, name] = _Buffer(tensor, module, history, is_due, False)

    def signature(self) -> int | None:
        """Return a number that is equal on ranks that want to synchronise the same buffers, or None for no buffers."""
        # Only numbers hash alike in every process.
        due = [
            hash((number, zlib.crc32(name.encode()), tensor.shape, tensor.nbytes, tensor.is_cpu, is_averaged))
            for (number, name), (tensor, _, _, is_due, is_averaged) in self._buffers.items()
            if is_due
        ]
        return hash(tuple(due)) if due else None

    @torch.no_grad()
    def pack(self, name: str, agreement: Agreement, own: Contribution, compare_checksums: bool) -> list[torch.Tensor]:
        """Return flat tensors whose sums over the ranks `unpack` takes. All ranks call this together."""
        if compare_checksums or not agreement.have_same_buffers:
            is_averaged = self._agree_on_buffers(Call(f"{name}, for the buffers"), compare_checksums)
        else:
            is_averaged = {key: buffer.is_averaged for key, buffer in self._buffers.items() if buffer.is_due}
        flats = []
        for is_mean in (True, False):
            keys = [key for key in is_averaged if is_averaged[key] == is_mean]
            tensors = [self._buffers[key].tensor for key in keys]
            for bucket in plan_buckets(tensors):
                self._packed.append(([keys[index] for index in bucket], is_mean))
                flats.append(self._flatten([tensors[index] for index in bucket], is_mean, own))
        return flats

    def _flatten(self, tensors: list[torch.Tensor], is_mean: bool, own: Contribution) -> torch.Tensor:
        if not is_mean:  # A sum in which only one rank has values lets all buffers travel with the gradients.
            return apply_weight(flatten(tensors, accumulation_dtype(self._context, tensors[0], "sum")), own.is_first)
        # In the widest type, the mean of equal values is that value again. The last entry counts the ranks.
        flat = flatten(tensors, torch.float64 if tensors[0].is_cpu else self._context.backend.widest_float)
        return apply_weight(torch.cat([flat, flat.new_ones(1)]), own.counts | own.is_first)

    def unpack(self, sums: list[torch.Tensor]) -> None:
        for (keys, is_mean), flat in zip(self._packed, sums):
            tensors = [self._buffers[key].tensor for key in keys]
            self._write(keys, unflatten(flat[:-1] / flat[-1] if is_mean else flat, tensors, tensors[0].dtype))
        for (_, name), buffer in self._buffers.items():
            if buffer.history is not None and buffer.history.get(name, ()) is not None:
                buffer.history[name] = _stamp(buffer.tensor)
        for forward in self._ran_alone:
            forward.has_run_alone = False

    def _agree_on_buffers(self, call: Call, compare_checksums: bool) -> dict[_Key, bool]:
        """Return the buffers to synchronise, each with whether it is averaged."""
        for number, module in self._synchronized:  # Another rank may have run one inside `solo()`.
            for name, tensor in compat.own_buffers(module).items():
                if tensor is not None:
                    self._buffers[number, name] = _Buffer(tensor, module, None, False, False)
        quiet = {key: buffer.tensor for key, buffer in self._buffers.items() if compare_checksums and not buffer.is_due}
        sums = dict(zip(quiet, checksums(self._context, list(quiet.values()))))
        reports = {
            key: _Report(buffer.layout, buffer.is_due, buffer.is_averaged, sums.get(key))
            for key, buffer in self._buffers.items()
        }
        is_averaged, changed_unseen = self._context.channel.all_reduce(call, reports, _choose_buffers)
        for key in changed_unseen:
            if (history := self._buffers[key].history) is not None:
                history[key[1]] = None
        return is_averaged

    def _write(self, keys: list[_Key], results: list[torch.Tensor]) -> None:
        targets, sources = [], []
        replacements: dict[int, torch.Tensor] = {}  # By the old tensor's id, so that shared buffers stay shared.
        for key, result in zip(keys, results):
            buffer = self._buffers[key]
            if not buffer.is_averaged and compat.is_held_by_torch(buffer.tensor):
                # A backward pass that is still to come needs the values that this rank's forward pass used.
                replacement = replacements.setdefault(id(buffer.tensor), result.clone())
                compat.own_buffers(buffer.module)[key[1]] = replacement
                self._buffers[key] = buffer._replace(tensor=replacement)
            elif buffer.tensor.is_contiguous():
                targets.append(buffer.tensor.data)  # Autograd's check of versions ignores a change through `.data`.
                sources.append(result)
            else:
                overwrite(buffer.tensor.data, result)
        if targets:
            compat.copy_all(targets, sources)


def _can_synchronize(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor and (nn.parameter.is_lazy(tensor) or is_fsdp_tensor(tensor)):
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
