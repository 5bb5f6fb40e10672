"""Finds the values that differ between the ranks when they are saved, since only rank 0's are stored."""

import marshal
import zlib
from collections import defaultdict
from typing import Any

import torch

from .._ops.checksums import checksums
from .._runtime import Call, RankContext
from .snapshot import Leaf, Snapshot

_MAX_PATHS_SHOWN = 5
# A large tensor's checksum is a sum, which can't tell two shuffles apart. So its first values are compared as well.
_NUM_FIRST_VALUES = 64

# One rank's fingerprints by path, or None from a rank that has nothing to compare.
_Fingerprints = dict[str, int] | None


def describe_differences(context: RankContext, snapshot: Snapshot) -> str | None:
    """All ranks must call this. A rank that passed None in place of the object is left out."""
    if context.world_size == 1:
        return None
    by_entry: dict[str, dict[str, int]] = defaultdict(dict)
    for leaf, fingerprint in zip(snapshot.leaves, _fingerprints(context, snapshot.leaves)):
        by_entry[leaf.entry][leaf.path] = fingerprint

    def find_differences(fingerprints: dict[str, int]) -> list[str]:
        own = None if snapshot.contents is None else fingerprints
        return context.channel.all_reduce(Call("save(), comparing the ranks' values"), own, _differing_paths)

    # Usually nothing differs, so one number for each entry is enough.
    entries = find_differences({entry: _hash(sorted(by_path.items())) for entry, by_path in by_entry.items()})
    examples = [find_differences(by_entry[entry])[0] for entry in entries[:_MAX_PATHS_SHOWN]]
    if not examples:
        return None
    more = f" and {len(entries) - len(examples)} more" if len(entries) > len(examples) else ""
    return (
        f"The ranks differ in {', '.join(examples)}{more}, and a checkpoint holds only rank 0's value. If each rank "
        "needs its own back, put it in devshim.per_rank({...}). If it is a metric, pass it through devshim.reduce() "
        "first. If it is a time, pass it through devshim.broadcast()."
    )


def _differing_paths(by_rank: list[_Fingerprints]) -> list[str]:
    tables = [table for table in by_rank if table is not None]
    paths = dict.fromkeys(path for table in tables for path in table)
    return [path for path in paths if len({table.get(path) for table in tables}) > 1]


def _fingerprints(context: RankContext, leaves: list[Leaf]) -> list[int]:
    tensors = {index: _dense_values(leaf.value) for index, leaf in enumerate(leaves) if _has_values(leaf.value)}
    sums = checksums(context, list(tensors.values()))
    first_values = context.backend.download([_first_values(tensor) for tensor in tensors.values()])
    summaries = dict(zip(tensors, zip(sums, checksums(context, first_values))))
    return [_hash((_describe(leaf.value), summaries.get(index))) for index, leaf in enumerate(leaves)]


def _has_values(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta


def _dense_values(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor.values() if tensor.is_nested or tensor.layout is not torch.strided else tensor


def _first_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:_NUM_FIRST_VALUES].clone()


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, None if value.is_nested else value.shape
    if isinstance(value, list | tuple):
        return zlib.crc32(marshal.dumps(list(value), 2))  # Later versions mark the objects that appear twice.
    return value.type if isinstance(value, torch.device) else value  # Each rank has a device of its own.


def _hash(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())
