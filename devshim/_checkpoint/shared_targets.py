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
        self._by_storage: dict[Hashable, list[_Target]] = defaultdict(list)

    def add_object(self, live: Any, saved: Any, path: str, identity: Hashable = None) -> None:
        """Add a container or a stateful object, which may be in `into` twice."""
        first = self._first_by_identity.setdefault(identity or id(live), _Target(path, live, saved))
        if first.saved is not saved and not are_equal(first.saved, saved):
            raise _conflict(first.path, path)

    def add_tensor(self, live: torch.Tensor, saved: torch.Tensor, path: str) -> None:
        if nn.parameter.is_lazy(live) or not is_dense(live) or live.numel() == 0:
            return
        if is_spread(live) or live.is_meta or (self._is_lazy_device and not live.is_cpu):
            # These don't show which part of a storage a view covers, so only whole tensors are compared.
            if compat.view_base(live) is None:
                self.add_object(live, saved, path, (compat.storage_id(local_part(live)), live.shape))
        elif not saved.is_meta:  # A rank that holds only a stand-in leaves this to the rank that has read the file.
            self._by_storage[live.device, live.untyped_storage().data_ptr()].append(_Target(path, live, saved))

    def check(self) -> None:
        for group in self._by_storage.values():
            if lost := _first_overwritten(group):
                other = next((each for each in group if _first_overwritten([lost, each])), lost)
                raise _conflict(lost.path, other.path)


def _first_overwritten(group: list[_Target]) -> _Target | None:
    """Try the writes on scratch memory. Views may interleave, as a matrix's columns do, so ranges alone can't tell."""
    if len({(view_key(target.live), view_key(target.saved)) for target in group}) == 1:  # Tied, in the file as well.
        return None
    num_bytes = max(target.live.untyped_storage().nbytes() for target in group)
    scratch = torch.empty(num_bytes, dtype=torch.uint8, device="cpu").untyped_storage()
    views = []
    for _, live, saved in group:
        view = torch.empty(0, dtype=live.dtype, device="cpu")
        views.append(view.set_(scratch, live.storage_offset(), live.shape, live.stride()).copy_(saved.detach()))
    return next((each for each, view in zip(group, views) if not are_equal(view, each.saved.to(view.dtype))), None)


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


def _conflict(first_path: str, second_path: str) -> DoesNotFit:
    return DoesNotFit(
        f"{first_path} and {second_path} share memory, but the file has different values for them",
        hint="Give each its own, as copy.deepcopy(model.state_dict()) does",
    )
