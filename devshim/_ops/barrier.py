"""`barrier` and `main_first`: the collectives that carry no data."""

import contextlib
import dataclasses
from collections.abc import Iterator

from .._runtime import Call, current_context


def barrier() -> None:
    """Wait until all ranks have got here.

    Example:
        >>> if devshim.is_main():
        ...     _ = open("ready.txt", "w").close()
        >>> devshim.barrier()  # Now the file exists for every rank on this node.
    """
    current_context().channel.barrier(Call("barrier()"))


@dataclasses.dataclass
class _MainFirstState:
    is_inside_block: bool = False


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Run a block on each node's first rank, and then on the others. All ranks must enter it.

    Use it for a download: one rank on each node fills the cache, and the others then find it full.

    Returns:
        A context manager.

    Example:
        >>> with devshim.main_first():
        ...     os.makedirs("cache", exist_ok=True)
    """
    context = current_context()
    state = context.state(_MainFirstState)
    if state.is_inside_block:  # The outer block has already put the ranks in order.
        yield
        return
    goes_first = context.rank_info.local_rank == 0
    first_rank_is_done = Call("main_first(), until the first rank has run the block")
    context.channel.barrier(Call("main_first()"))
    if not goes_first:
        context.channel.barrier(first_rank_is_done)
    state.is_inside_block = True
    try:
        yield
    finally:
        state.is_inside_block = False
    if goes_first:
        context.channel.barrier(first_rank_is_done)
