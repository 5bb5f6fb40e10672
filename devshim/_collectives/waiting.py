"""Collectives that carry nothing."""

import contextlib
from collections.abc import Iterator

from .._agreement import Call
from .._world import current


def barrier() -> None:
    """Waits for all ranks."""
    current().link.meet(Call("barrier()"))


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Each host's first rank runs the block, and then the others do. For downloads."""
    session = current()
    if session.notes.get("in main_first"):  # the outer block has already put the ranks in turn
        yield
        return
    turn = Call("main_first(), until the first rank has run the block")
    session.link.meet(Call("main_first()"))
    if session.seat.local_rank:
        session.link.meet(turn)
    session.notes["in main_first"] = True
    try:
        yield
    finally:
        session.notes["in main_first"] = False
    if not session.seat.local_rank:
        session.link.meet(turn)
