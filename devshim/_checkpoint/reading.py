"""Gets a checkpoint's contents to every rank, whether or not the ranks share a disk.

The *supplier* is the lowest rank that has the file. If all have the same file, each reads its own. Otherwise, and for a
sharded model, only the supplier's contents count, and it sends them to the others.
"""

import contextlib
import os
import socket
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from .._ops.broadcast import broadcast_value
from .._runtime import Call, RankContext
from .._utils.errors import CheckpointError
from . import storage
from .nests import PER_RANK_KIND, map_tensors, parts_of, tensors_in
from .plain import is_dense, view_key
from .ranks import WHOLE, Piece, raise_on_all_ranks, view_of
from .state_dicts import kind_of_state

# Tensors up to this size, such as an optimizer's step counts, aren't worth a broadcast each.
_MAX_BYTES_SENT_AT_ONCE = 1 << 13
# A zip ends with the checksums of its entries, so this much of its end tells one file from another.
_TAIL_BYTES = 1 << 16


class OpenedFile(NamedTuple):
    """A checkpoint's contents, as one rank has them.

    When a sharded model is loaded, all ranks but the supplier hold a `meta` tensor in place of each large one, and get
    its values with `fetch` when they need them. So they never hold more than one at a time.
    """

    context: RankContext
    contents: Any
    supplier: int
    remote_numbers: dict[int, int]  # For each tensor that must be fetched, by its id. Tied tensors have the same one.

    def is_remote(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.remote_numbers

    def fetch(self, tensor: torch.Tensor, piece: Piece = WHOLE) -> torch.Tensor:
        """Return the values of a tensor of `contents`, on any device. All ranks must call this, in the same order."""
        wanted = view_of(tensor, piece).detach()
        if not self.is_remote(tensor):
            return wanted
        context = self.context
        details = (f"tensor {self.remote_numbers[id(tensor)]}, shape {tuple(wanted.shape)}",)
        context.channel.barrier(Call("load(), fetching a tensor", details))
        if context.rank == self.supplier:
            values = wanted.resolve_conj().resolve_neg().contiguous().to(context.comm_device)
        else:
            values = torch.empty(wanted.shape, dtype=wanted.dtype, device=context.comm_device)
        data = context.communicator.broadcast(values.view(-1).view(torch.uint8), self.supplier)
        return data.view(wanted.dtype).view(wanted.shape)

    def fetch_all(self, value: Any) -> Any:
        """Return a part of `contents` with all its tensors' values, on the CPU."""
        if not self.remote_numbers:
            return value
        return map_tensors(lambda tensor: self.fetch(tensor).cpu() if self.is_remote(tensor) else tensor, value)


def open_file(context: RankContext, path: str, is_sharded: bool) -> OpenedFile:
    """Read the file, or raise the same error on every rank. All ranks must call this."""
    contents = own_error = None
    with contextlib.ExitStack() as downloads:
        local_path = _download(context, path, is_sharded, downloads) if storage.is_url(path) else path
        own_copy = _look_at(local_path)
        choice = context.channel.all_reduce(Call("load(), looking for the file"), own_copy, _choose)
        all_ranks_read = choice.is_on_all_ranks and not is_sharded
        if all_ranks_read or context.rank == choice.supplier:
            try:
                contents = storage.read(path, local_path)
            except (FileNotFoundError, CheckpointError) as error:
                own_error = error
        call = Call("load(), until the file is read")
        raise_on_all_ranks(context, call, own_error)
        # If another job has just saved there, the ranks may have seen different versions of a file that they share.
        was_replaced = context.channel.all_reduce(call, _look_at(local_path) != own_copy, any)
    if choice.newer_rank is not None and not was_replaced and not storage.is_url(path):
        raise CheckpointError(
            f"The ranks have different files at {path}, and rank {choice.newer_rank}'s is newer than rank "
            f"{choice.supplier}'s. Delete the one that you don't want, or save to a disk or a URL that all share."
        )
    if context.world_size == 1 or (all_ranks_read and not was_replaced):
        return OpenedFile(context, contents, choice.supplier, {})
    return _send_to_all_ranks(context, contents, choice.supplier, is_sharded)


def _send_to_all_ranks(context: RankContext, contents: Any, supplier: int, is_sharded: bool) -> OpenedFile:
    call = Call("load(), from one rank's copy")
    if context.rank != supplier:
        received: Any = broadcast_value(context, call, None, supplier)
        outline, stand_ins = received
        return OpenedFile(context, outline, supplier, {id(tensor): number for number, tensor in stand_ins.items()})
    large = _large_tensors(contents) if is_sharded else []
    numbers_by_view: dict[Hashable, int] = {}
    numbers = {id(tensor): numbers_by_view.setdefault(view_key(tensor), len(numbers_by_view)) for tensor in large}
    stand_ins = {numbers[id(tensor)]: torch.empty_like(tensor, device="meta") for tensor in large}
    outline = map_tensors(lambda tensor: stand_ins[numbers[id(tensor)]] if id(tensor) in numbers else tensor, contents)
    broadcast_value(context, call, (outline, stand_ins), supplier)
    return OpenedFile(context, contents, supplier, numbers)


def _download(context: RankContext, url: str, is_sharded: bool, downloads: contextlib.ExitStack) -> str:
    """Download once on each node that will read. Return the local path, which lasts until `downloads` is closed."""
    hosts = context.channel.all_gather(Call("load(), choosing who downloads"), socket.gethostname())
    downloader = 0 if is_sharded else hosts.index(hosts[context.rank])
    local_path = ""
    own_error = None
    if context.rank == downloader:
        try:
            local_path = downloads.enter_context(storage.download(url))
        except CheckpointError as error:
            own_error = error
    call = Call("load(), until the file is downloaded")
    raise_on_all_ranks(context, call, own_error)
    return context.channel.all_gather(call, local_path)[downloader]


class _Copy(NamedTuple):
    """The file that one rank has at the path."""

    fingerprint: tuple[int, int]
    modified_at: float


def _look_at(local_path: str) -> _Copy | None:
    try:
        with open(local_path, "rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - _TAIL_BYTES, 0))
            return _Copy((status.st_size, zlib.crc32(file.read())), status.st_mtime)
    except FileNotFoundError:
        return None
    except OSError:  # If this rank has to read it, that will say why.
        return _Copy((0, 0), 0)


class _Choice(NamedTuple):
    supplier: int
    is_on_all_ranks: bool
    newer_rank: int | None  # A rank that has another file there, which was written later.


def _choose(by_rank: list[_Copy | None]) -> _Choice:
    copies = {rank: copy for rank, copy in enumerate(by_rank) if copy is not None}
    supplier = min(copies, default=0)
    others = [rank for rank, copy in copies.items() if copy.fingerprint != copies[supplier].fingerprint]
    newer_rank = next((rank for rank in others if copies[rank].modified_at > copies[supplier].modified_at), None)
    return _Choice(supplier, len(copies) == len(by_rank) and not others, newer_rank)


def _large_tensors(contents: Any) -> list[torch.Tensor]:
    # Each rank uses other tensors of a `per_rank` part, so the ranks couldn't fetch those together.
    own_parts = [part for part in parts_of(contents) if kind_of_state(part) == PER_RANK_KIND]
    own_ids = set(map(id, tensors_in(own_parts)))
    return [
        tensor
        for tensor in tensors_in(contents)
        if tensor.is_cpu and is_dense(tensor) and tensor.nbytes > _MAX_BYTES_SENT_AT_ONCE and id(tensor) not in own_ids
    ]
