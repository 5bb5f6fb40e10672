"""Cuts a large sharded tensor into pieces that travel between the ranks one at a time.

A collective needs buffers of a few times its size. With pieces, a rank's extra memory stays below one whole tensor.
"""

import torch

from .._backends.sharding import has_whole_rows

# An index into a tensor.
Piece = tuple[slice, ...]

WHOLE: Piece = ()
_MAX_PIECES = 32
_MIN_PIECE_BYTES = 1 << 21


def pieces_of(tensor: torch.Tensor) -> list[Piece]:
    """Return the same pieces on every rank. None cuts across the sharded dimension, so each is a view."""
    num_pieces = min(_MAX_PIECES, tensor.numel() * tensor.element_size() // _MIN_PIECE_BYTES)
    if num_pieces < 2 or tensor.ndim < 2 or not has_whole_rows(tensor):
        return [WHOLE]
    dim = max(range(1, tensor.ndim), key=tensor.size)
    length = -(-tensor.size(dim) // num_pieces)
    return [(*[slice(None)] * dim, slice(start, start + length)) for start in range(0, tensor.size(dim), length)]
