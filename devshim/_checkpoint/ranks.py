"""What `save` and `load` share on several ranks: one outcome for all, and sharded tensors that travel in pieces."""

import torch

from .._backends.sharding import has_whole_rows
from .._runtime import Call, RankContext

# An index into a tensor.
Piece = tuple[slice, ...]

WHOLE: Piece = ()
_MAX_PIECES = 32
_MIN_PIECE_BYTES = 1 << 21


def raise_on_all_ranks(context: RankContext, call: Call, own_error: Exception | None) -> None:
    """Agree on `call`, and raise the error of the lowest rank that has one."""
    lowest = context.channel.all_reduce(call, own_error, _lowest_error)
    if lowest is not None:
        rank, error = lowest
        raise own_error if own_error and rank == context.rank else error  # The original still has its traceback.


def _lowest_error(errors: list[Exception | None]) -> tuple[int, Exception] | None:
    return next(((rank, error) for rank, error in enumerate(errors) if error is not None), None)


def pieces_of(tensor: torch.Tensor) -> list[Piece]:
    """Cut a large sharded tensor, in the same way on every rank. No piece crosses the sharded dimension.

    A collective needs buffers of a few times its size. With pieces, a rank's extra memory stays below one whole tensor.
    """
    num_pieces = min(_MAX_PIECES, tensor.numel() * tensor.element_size() // _MIN_PIECE_BYTES)
    if num_pieces < 2 or tensor.ndim < 2 or not has_whole_rows(tensor):
        return [WHOLE]
    dim = max(range(1, tensor.ndim), key=tensor.size)
    length = -(-tensor.size(dim) // num_pieces)
    return [(*[slice(None)] * dim, slice(start, start + length)) for start in range(0, tensor.size(dim), length)]


def view_of(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    return tensor if piece == WHOLE else tensor.detach()[piece]
