"""Phrases that several messages need."""

import itertools
from collections.abc import Iterable


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """Return '1 rank' or '3 ranks'."""
    if count == 1:
        return f"1 {singular}"
    return f"{count} {plural or singular + 's'}"


def format_ranks(ranks: Iterable[int]) -> str:
    """Return 'rank 3', or 'ranks 0, 2-7'."""
    ordered = sorted(ranks)
    parts = []
    # Consecutive ranks have the same difference from their position in the list.
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        consecutive = [str(rank) for _, rank in pairs]
        if len(consecutive) > 2:
            parts.append(f"{consecutive[0]}-{consecutive[-1]}")
        else:
            parts.extend(consecutive)
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {', '.join(parts)}"
