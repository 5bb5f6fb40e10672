"""Warns if the loop steers a sampler that has to be run ahead of it."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._utils import compat
from .._utils.arrays import is_array
from .plan import LocalBatch

# Larger attributes are compared by their length alone.
_MAX_ITEMS = 1 << 20


def warn_if_steered(
    batches: Iterator[LocalBatch], samplers: Sequence[Any], warn: Callable[[str], None]
) -> Iterator[LocalBatch]:
    """Yield `batches`, and compare the samplers' attributes before and after the 1st, 2nd, 4th, 8th, ... step."""
    for number, local in enumerate(batches, 1):
        if number.bit_count() != 1:
            yield local
            continue
        before = _summarize_attributes(samplers)
        yield local
        changed = [name for name, summary in _summarize_attributes(samplers).items() if before.get(name) != summary]
        if changed:
            warn(
                f"The loop changed {changed[0]} during a pass. On several ranks, a batch sampler or a sampler with no "
                "len() is run ahead of the loop, so it follows such a change late. To have it followed at once, pass "
                "the DataLoader a sampler= that has a len(), and a batch_size=."
            )


def _summarize_attributes(samplers: Sequence[Any]) -> dict[str, object]:
    return {
        f"{type(sampler).__name__}.{name}": _summarize(value)
        for sampler in samplers
        for name, value in getattr(sampler, "__dict__", {}).items()
    }


def _summarize(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return id(value), compat.version_of(value)
    if is_array(value) and value.size <= _MAX_ITEMS:
        return zlib.crc32(value.tobytes())
    if isinstance(value, list | dict | set):
        items = value.values() if isinstance(value, dict) else value
        numbers = tuple(item for item in items if isinstance(item, int | float)) if len(value) <= _MAX_ITEMS else ()
        return len(value), hash(numbers)
    return repr(value) if isinstance(value, int | float | str) else id(value)
