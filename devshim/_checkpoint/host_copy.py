"""Brings the tensors of all ranks' snapshots to rank 0's host memory."""

import dataclasses
import io
import mmap
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from .._backends.sharding import gather_whole, local_part
from .._runtime import Call, RankContext
from .._utils import compat
from .._utils.log import log_and_ignore
from .nests import map_tensors, tensors_in
from .plain import is_dense, view_key
from .ranks import pieces_of, view_of
from .snapshot import Snapshot

_MIN_BYTES_FOR_HUGE_PAGES = 1 << 21


@dataclasses.dataclass
class StagingBuffers:
    """The host memory that the last background write read from. Filling it again is much faster than allocating."""

    buffers: list[torch.Tensor] = dataclasses.field(default_factory=list)


def collect_on_rank_zero(context: RankContext, snapshot: Snapshot, *, must_copy: bool) -> Any:
    """Return the file's contents on rank 0, and None on the others. All ranks must call this.

    With `must_copy`, the result shares no memory with the program's tensors, so training can go on.
    """
    _gather_own_parts(context, snapshot)
    copies = _gather_spread_tensors(context, snapshot)
    if context.rank != 0:
        return None
    if must_copy:
        remaining = [tensor for tensor in tensors_in(snapshot.contents) if id(tensor) not in copies]
        copies |= _stage(context, remaining)
    return _on_host(context, snapshot.contents, copies)


def _gather_own_parts(context: RankContext, snapshot: Snapshot) -> None:
    if not snapshot.own_parts:
        return
    values = {path: part.value for path, part in snapshot.own_parts.items()}
    if context.world_size == 1:
        values_by_rank = [values]
    else:
        file = io.BytesIO()
        torch.save(_on_host(context, values, {}), file)
        received = context.channel.exchange(Call("save(), gathering per_rank() values"), {0: file.getvalue()})
        values_by_rank = [torch.load(io.BytesIO(received[rank]), weights_only=True) for rank in sorted(received)]
    for path, part in snapshot.own_parts.items():
        part.values_by_rank.extend(values[path] for values in values_by_rank)


def _gather_spread_tensors(context: RankContext, snapshot: Snapshot) -> dict[int, torch.Tensor]:
    """Return whole CPU copies on rank 0, by the id of the spread tensor."""
    copies = {}
    ties = _Ties()
    for _, tensor in sorted(snapshot.spread_tensors.items()):
        cpu_copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if context.rank == 0 else None
        for piece in pieces_of(tensor):
            values = gather_whole(view_of(tensor, piece))
            if cpu_copy is not None:
                cpu_copy[piece].copy_(values)
            del values
        if cpu_copy is not None:
            copies[id(tensor)] = ties.first_copy(local_part(tensor), cpu_copy)
    return copies


def _on_host(context: RankContext, contents: Any, copies: dict[int, torch.Tensor]) -> Any:
    """Return `contents` with CPU tensors. `copies` has those that were copied already, by the original's id."""
    on_device = [t for t in tensors_in(contents) if not (t.is_cpu or t.is_meta or id(t) in copies)]
    if on_device:  # They come in one transfer.
        ties = _Ties()
        for tensor, cpu_copy in zip(on_device, context.backend.download(on_device)):
            copies[id(tensor)] = ties.first_copy(tensor, cpu_copy)

    def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in copies:
            return copies[id(tensor)]
        # `torch.save` would store a tensor's Python attributes too, and they could be anything.
        return tensor if tensor.is_leaf and not vars(tensor) else tensor.detach()

    return map_tensors(to_cpu, contents)


class _Ties:
    """Tied weights, which a state dict holds as separate objects, become one CPU tensor and are stored once."""

    def __init__(self) -> None:
        self._first_copies: dict[Hashable, torch.Tensor] = {}

    def first_copy(self, tensor: torch.Tensor, cpu_copy: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided:
            return cpu_copy
        first = self._first_copies.setdefault((compat.storage_id(tensor), cpu_copy.shape, cpu_copy.dtype), cpu_copy)
        # XLA reports the same storage, offset and strides for different views, so the values decide.
        return first if first is cpu_copy or torch.equal(first, cpu_copy) else cpu_copy


def _stage(context: RankContext, tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Copy tensors into the staging buffers, and return the copies by the original's id.

    Tensors on a lazy device are left out. Their download is a copy already, and it is best done all at once.
    """
    tensors = [t for t in tensors if t.is_cpu or not (t.is_meta or context.backend.is_lazy)]
    dense = {view_key(tensor): tensor for tensor in tensors if is_dense(tensor)}
    staging = context.state(StagingBuffers)
    with torch.inference_mode(False):  # A buffer that was made in inference mode could not be filled outside it.
        staging.buffers = _reuse_or_allocate(staging.buffers, list(dense.values()))
        staged = {view: buffer.copy_(tensor.detach()) for (view, tensor), buffer in zip(dense.items(), staging.buffers)}
    return {id(t): staged[view_key(t)] if is_dense(t) else t.detach().to("cpu", copy=True) for t in tensors}


def _reuse_or_allocate(buffers: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return a buffer for each tensor. This empties `buffers`, so that unfit ones are freed before any is allocated."""
    unused = defaultdict(list)
    while buffers:
        buffer = buffers.pop()
        unused[buffer.shape, buffer.dtype].append(buffer)
    reused = [unused[t.shape, t.dtype].pop() if unused[t.shape, t.dtype] else None for t in tensors]
    unused.clear()
    return [_allocate_like(tensor) if buffer is None else buffer for tensor, buffer in zip(tensors, reused)]


def _allocate_like(tensor: torch.Tensor) -> torch.Tensor:
    """Most of the first background save's pause is page faults. On Linux, huge pages avoid most of those."""
    if tensor.nbytes < _MIN_BYTES_FOR_HUGE_PAGES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty_like(tensor, device="cpu")
    memory = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    with log_and_ignore("ask for huge pages", OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
