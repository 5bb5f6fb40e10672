"""Notices when two parts of `into` share memory, but the file has different values for them.

Loading would keep whichever came last, as with `{"model": model, "best": model.state_dict()}`.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from .._backends.sharding import is_spread, local_part
from .._utils import compat, pytree
from .fit import DoesNotFit
from .plain import is_dense, view_key


class _Target(NamedTuple):
    path: str
    live: Any
    saved: Any


class SharedTargets:
    """Collects what is about to be overwritten.

    Args:
        is_lazy_device: Whether the tensors that aren't on the CPU have no addresses, as on XLA.
    """

    def __init__(self, is_lazy_device: bool) -> None:
        self._is_lazy_device = is_lazy_device
        self._first_by_identity: dict[Hashable, _Target] = {}
        self._by_device: dict[torch.device, list[_Target]] = defaultdict(list)

    def add_object(self, live: Any, saved: Any, path: str) -> None:
        """Add a container or a stateful object, which may be in `into` twice."""
        self._add_by_identity(id(live), _Target(path, live, saved))

    def add_tensor(self, live: torch.Tensor, saved: torch.Tensor, path: str) -> None:
        target = _Target(path, live, saved)
        if nn.parameter.is_lazy(live) or not is_dense(live) or live.numel() == 0:
            return
        if is_spread(live) or live.is_meta or (self._is_lazy_device and not live.is_cpu):
            # These don't show which part of a storage a view covers, so only whole tensors are compared.
            if compat.view_base(live) is None:
                self._add_by_identity((compat.storage_id(local_part(live)), live.shape), target)
        else:
            self._by_device[live.device].append(target)

    def _add_by_identity(self, identity: Hashable, target: _Target) -> None:
        first = self._first_by_identity.setdefault(identity, target)
        if first is not target and not are_equal(first.saved, target.saved):
            raise _conflict(first, target)

    def check(self) -> None:
        for targets in self._by_device.values():
            for group in _overlapping_groups(targets):
                # A rank that holds only stand-ins leaves this to the rank that has read the file.
                if len(group) > 1 and not any(target.saved.is_meta for target in group):
                    _check_group(group)


def _end_address(tensor: torch.Tensor) -> int:
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last_element + 1) * tensor.element_size()


def _overlapping_groups(targets: list[_Target]) -> list[list[_Target]]:
    groups: list[list[_Target]] = []
    end = 0
    for target in sorted(targets, key=lambda target: target.live.data_ptr()):
        if target.live.data_ptr() >= end:
            groups.append([])
        groups[-1].append(target)
        end = max(end, _end_address(target.live))
    return groups


def _check_group(group: list[_Target]) -> None:
    """Try the writes on scratch memory. Views may interleave, as a matrix's columns do, so ranges alone can't tell."""
    if len({(view_key(target.live), view_key(target.saved)) for target in group}) == 1:  # Tied, in the file as well.
        return
    start = group[0].live.data_ptr()
    num_bytes = max(_end_address(target.live) for target in group) - start
    scratch = torch.empty(num_bytes, dtype=torch.uint8, device="cpu")
    written: list[tuple[_Target, torch.Tensor, torch.Tensor]] = []
    for target in group:
        live, size = target.live, target.live.element_size()
        strides = [stride * size for stride in live.stride()]
        view = scratch.as_strided((*live.shape, size), (*strides, 1), live.data_ptr() - start)
        data = _as_bytes(target.saved.to(live.dtype)).view(view.shape)
        view.copy_(data)
        written.append((target, view, data))
    for target, view, data in written:
        if not torch.equal(view, data):
            raise _conflict(target, next(other for other in reversed(group) if _overlap(target, other)))


def _overlap(first: _Target, second: _Target) -> bool:
    latest_start = max(first.live.data_ptr(), second.live.data_ptr())
    return first is not second and bool(latest_start < min(_end_address(first.live), _end_address(second.live)))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Bytes are compared, so that NaN equals NaN."""
    dense = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8)


def are_equal(first: Any, second: Any) -> bool:
    first_leaves, second_leaves = dict(pytree.flatten(first)), dict(pytree.flatten(second))
    if first_leaves.keys() != second_leaves.keys():
        return False
    return all(_are_equal_leaves(leaf, second_leaves[path]) for path, leaf in first_leaves.items())


def _are_equal_leaves(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return repr(first) == repr(second)
    if first.is_meta or second.is_meta or not (is_dense(first) and is_dense(second)):
        return first.shape == second.shape
    return view_key(first) == view_key(second) or torch.equal(_as_bytes(first), _as_bytes(second))


def _conflict(first: _Target, second: _Target) -> DoesNotFit:
    return DoesNotFit(
        f"{first.path} and {second.path} share memory, but the file has different values for them",
        hint="Give each its own, as copy.deepcopy(model.state_dict()) does",
    )
