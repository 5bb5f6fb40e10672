"""`save` and `load`: all ranks call them, and all get the same outcome."""

import os
import time
from typing import Any

from .._agreement import Call
from .._collectives.broadcast import broadcast_from
from .._errors import CheckpointError, seconds
from .._world import current
from . import files
from .restoring import restore
from .snapshot import storable, with_states

__all__ = ["load", "save"]


def save(obj: object, path: str | os.PathLike[str], *, every: float | None = None) -> bool:
    """Writes `obj`, with each object that has a `state_dict()` replaced by that. Returns whether it wrote.

    All ranks call it, rank 0 writes, and a failure leaves the previous file whole.
    `every=SECONDS` writes only when that long has passed since this path was last written or first named.
    """
    name = files.checked_name(path)
    pause = 0.0 if every is None else seconds(every, "every")
    session, now = current(), time.monotonic()
    written = session.notes.setdefault("saved at", {})
    is_due = now - written.setdefault(name, now) >= pause
    if not session.link.tell(Call("save()", (f"path={name!r}",)), is_due):
        return False
    states = with_states(obj)  # on every rank, since a state_dict() may need them all
    failure = None
    if session.rank == 0:
        try:
            files.write(storable(states, session), name)
        except CheckpointError as error:
            failure = error
    told = session.link.tell(Call("save(), until rank 0 has written"), failure)
    if told is not None:
        raise failure or told
    written[name] = time.monotonic()
    return True


def load(path: str | os.PathLike[str], into: Any = None, *, missing_ok: bool = False) -> Any:
    """Returns the saved object, on the CPU, without running any code from the file.

    With `into`, a nest like the one saved, it restores that in place and returns it. A file that is damaged or
    does not fit changes nothing. With `missing_ok`, a missing file returns `into` as it is.
    """
    name, session = files.checked_name(path), current()
    session.link.meet(Call("load()", (f"path={name!r}",)))
    contents: Any = None
    outcome: int | OSError
    try:
        contents, outcome = files.read(name)
    except (FileNotFoundError, CheckpointError) as error:
        outcome = error
    call = Call("load(), until every rank has read the file")
    first, is_same = session.link.fold(call, outcome, lambda all_: (all_[0], all_.count(all_[0]) == len(all_)))
    if isinstance(first, FileNotFoundError) and missing_ok:
        return into
    if isinstance(first, OSError):
        raise outcome if session.rank == 0 else first  # type: ignore[misc]
    if not is_same:  # hosts with no disk in common: rank 0 wrote the file, so its copy counts
        contents = broadcast_from(session, Call("load(), from rank 0's copy"), contents, 0)
    return contents if into is None else restore(into, contents, name)
