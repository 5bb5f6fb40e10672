"""Gets a checkpoint's contents to every rank, whether or not the ranks share a disk."""

import contextlib
import os
import socket
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from .._ops.broadcast import broadcast_value
from .._runtime import Call, RankContext
from .._utils.errors import CheckpointError
from .._utils.frames import warn
from . import storage
from .outcomes import raise_on_all_ranks
from .per_rank import KIND as PER_RANK_KIND
from .pieces import WHOLE, Piece
from .plain import is_dense, map_tensors, tensors_in, view_key
from .state_dicts import kind_of_state

# Tensors up to this size, such as an optimizer's step counts, aren't worth a broadcast each.
_MAX_BYTES_SENT_AT_ONCE = 1 << 13


class OpenedFile:
    """A checkpoint's contents, as one rank has them.

    When a sharded model is loaded, only one rank has read the file. The others hold a `meta` tensor in place of each
    large one, and get its values with `fetch` when they need them. So they never hold more than one at a time.

    Args:
        context: This rank's context.
        contents: What was saved.
        supplier: The rank that has read the file.
        remote_numbers: A number for each tensor that must be fetched, by its id. Tied tensors have the same one.
    """

    def __init__(
        self, context: RankContext, contents: Any, supplier: int = 0, remote_numbers: dict[int, int] | None = None
    ) -> None:
        self.contents = contents
        self._context = context
        self._supplier = supplier
        self._remote_numbers = remote_numbers or {}

    def is_remote(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._remote_numbers

    def fetch(self, tensor: torch.Tensor, piece: Piece = WHOLE) -> torch.Tensor:
        """Return the values of a tensor of `contents`, on any device. All ranks must call this, in the same order."""
        wanted = tensor.detach() if piece == WHOLE else tensor.detach()[piece]
        if not self.is_remote(tensor):
            return wanted
        context = self._context
        details = (f"tensor {self._remote_numbers[id(tensor)]}, shape {tuple(wanted.shape)}",)
        context.channel.barrier(Call("load(), fetching a tensor", details))
        if context.rank == self._supplier:
            values = wanted.resolve_conj().resolve_neg().contiguous().to(context.comm_device)
        else:
            values = torch.empty(wanted.shape, dtype=wanted.dtype, device=context.comm_device)
        data = context.communicator.broadcast(values.view(-1).view(torch.uint8), self._supplier)
        return data.view(wanted.dtype).view(wanted.shape)

    def fetch_all(self, value: Any) -> Any:
        """Return a part of `contents` with all its tensors' values, on the CPU."""
        if not self._remote_numbers:
            return value
        return map_tensors(lambda tensor: self.fetch(tensor).cpu() if self.is_remote(tensor) else tensor, value)


class _Copy(NamedTuple):
    """What one rank found at the path."""

    fingerprint: int | None = None
    modified_at: float = 0.0
    error: OSError | None = None


class _Choice(NamedTuple):
    supplier: int
    is_on_all_ranks: bool
    newer_rank: int | None  # A rank that has another file there, which was written later.
    error: OSError | None


def read_on_all_ranks(context: RankContext, path: str) -> OpenedFile:
    """Let every rank read its own copy. If they differ, all get that of the lowest rank that has one."""
    contents = None
    with contextlib.ExitStack() as downloads:
        local_path = _download_once_on_each_node(context, path, downloads) if storage.is_url(path) else path
        try:
            contents, fingerprint = storage.read(path, local_path)
            own = _Copy(fingerprint, os.path.getmtime(path) if os.path.exists(path) else 0.0)
        except (FileNotFoundError, CheckpointError) as error:
            own = _Copy(error=error)
        choice = context.channel.all_reduce(Call("load(), until every rank has read the file"), own, _choose_copy)
    if choice.error is not None:
        raise choice.error
    if choice.newer_rank is not None and context.rank == 0:
        warn(
            f"The ranks have different files at {path}. load() uses rank {choice.supplier}'s, though rank "
            f"{choice.newer_rank}'s is newer. To use that one, delete the older file, or save to a shared disk."
        )
    if not choice.is_on_all_ranks:
        contents = broadcast_value(context, Call("load(), from one rank's copy"), contents, choice.supplier)
    return OpenedFile(context, contents)


def _download_once_on_each_node(context: RankContext, url: str, downloads: contextlib.ExitStack) -> str:
    """Return the local path of this node's download, which lasts until `downloads` is closed."""
    hosts = context.channel.all_gather(Call("load(), choosing who downloads"), socket.gethostname())
    downloader = hosts.index(hosts[context.rank])
    local_path = ""
    own_error = None
    if context.rank == downloader:
        try:
            local_path = downloads.enter_context(storage.local_copy(url))
        except CheckpointError as error:
            own_error = error
    call = Call("load(), until the file is downloaded")
    raise_on_all_ranks(context, call, own_error)
    return context.channel.all_gather(call, local_path)[downloader]


def _choose_copy(copies: list[_Copy]) -> _Choice:
    supplier = next((rank for rank, copy in enumerate(copies) if not isinstance(copy.error, FileNotFoundError)), 0)
    chosen = copies[supplier]
    others = [rank for rank, copy in enumerate(copies) if copy.fingerprint != chosen.fingerprint]
    newer_rank = next((rank for rank in others if copies[rank].modified_at > chosen.modified_at), None)
    return _Choice(supplier, not others, newer_rank, chosen.error)


def read_on_one_rank(context: RankContext, path: str) -> OpenedFile:
    """Let the lowest rank that has the file read it, and send the others all but its large tensors."""
    supplier = context.channel.all_reduce(Call("load(), looking for the file"), os.path.exists(path), _lowest_true)
    contents = own_error = None
    if context.rank == supplier:
        try:
            with storage.local_copy(path) as local_path:
                contents = storage.read(path, local_path).contents
        except (FileNotFoundError, CheckpointError) as error:
            own_error = error
    raise_on_all_ranks(context, Call("load(), until one rank has read the file"), own_error)

    call = Call("load(), from one rank's copy")
    if context.rank != supplier:
        received: Any = broadcast_value(context, call, None, supplier)
        outline, stand_ins = received
        return OpenedFile(context, outline, supplier, {id(tensor): number for number, tensor in enumerate(stand_ins)})
    numbers = _number_large_tensors(contents)
    stand_ins_by_number = {
        numbers[id(tensor)]: torch.empty_like(tensor, device="meta")
        for tensor in tensors_in(contents)
        if id(tensor) in numbers
    }
    outline = map_tensors(lambda t: stand_ins_by_number[numbers[id(t)]] if id(t) in numbers else t, contents)
    broadcast_value(context, call, (outline, [tensor for _, tensor in sorted(stand_ins_by_number.items())]), supplier)
    return OpenedFile(context, contents, supplier, numbers)


def _lowest_true(flags: list[bool]) -> int:
    return flags.index(True) if True in flags else 0


def _number_large_tensors(contents: Any) -> dict[int, int]:
    # Each rank uses other tensors of a `per_rank` part, so the ranks couldn't fetch those together.
    own_tensors = {id(tensor) for part in _per_rank_parts(contents) for tensor in tensors_in(part)}
    numbers_by_view: dict[Hashable, int] = {}
    numbers = {}
    for tensor in tensors_in(contents):
        is_large = tensor.is_cpu and is_dense(tensor) and tensor.nbytes > _MAX_BYTES_SENT_AT_ONCE
        if is_large and id(tensor) not in own_tensors:
            numbers[id(tensor)] = numbers_by_view.setdefault(view_key(tensor), len(numbers_by_view))
    return numbers


def _per_rank_parts(value: Any) -> list[Any]:
    if kind_of_state(value) == PER_RANK_KIND:
        return [value]
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [part for child in children for part in _per_rank_parts(child)]
