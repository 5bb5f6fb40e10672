"""`save` and `load`. All ranks call them, and all get the same outcome."""

import os
from collections.abc import Sequence
from typing import Any

from .._ops.broadcast import broadcast_value
from .._runtime import Call, current_context
from .._runtime.exclusive import collective
from .._runtime.hooks import TOOL_HOOKS
from .._utils.arguments import check_seconds
from .._utils.errors import CheckpointError
from . import storage
from .restore import restore
from .schedule import SaveSchedule, any_loader_in_last_batch
from .snapshot import collect_states, to_storable


@collective
def save(obj: object, path: str | os.PathLike[str], *, every: float | None = None) -> bool:
    """Write a checkpoint. All ranks must call this. Rank 0 writes, and all return once the file is whole.

    A kill, a full disk or an error leaves the previous file whole. Plain `torch.load(path, weights_only=True)` opens
    the file on any machine.

    Args:
        obj: What to save, usually a dict. Each object in it that has a `state_dict()` is replaced by that, and
            tensors are moved to the CPU.
        path: A file's path, or an fsspec URL. Missing folders are made.
        every: Write only if this many seconds have passed since this path was last written, or first passed here.

    Returns:
        Whether it wrote.

    Raises:
        CheckpointError: `obj` holds a value that can't be stored, or the write failed. Every rank raises it.

    Example:
        >>> devshim.save({"model": torch.nn.Linear(4, 1), "step": 7}, "run.pt")
        True
    """
    path = storage.normalize_path(path)
    interval = None if every is None else check_seconds(every, "every")
    context = current_context()
    timer = context.state(SaveSchedule).timer_for(path)
    is_due_here = context.rank == 0 and (interval is None or timer.is_due(path, interval))
    # Rank 0's clock decides for all.
    if not context.channel.broadcast(Call("save()", (f"path={path!r}", f"timed={every is not None}")), is_due_here):
        return False
    if interval is not None and not timer.was_postponed and any_loader_in_last_batch(context, obj):
        timer.was_postponed = True
        return False

    states = collect_states(obj)  # Every rank does this, since a `state_dict()` may be a collective call.
    local_error = None
    if context.rank == 0:
        try:
            storage.write(to_storable(states, context.backend), _redirect(path))
        except CheckpointError as error:
            local_error = error
    rank_zero_error = context.channel.broadcast(Call("save(), until rank 0 has written"), local_error)
    if rank_zero_error is not None:
        raise local_error or rank_zero_error  # The original still has its traceback.
    timer.restart()
    if TOOL_HOOKS.after_save:
        TOOL_HOOKS.after_save(path)
    return True


@collective
def load(path: str | os.PathLike[str], into: Any = None, *, missing_ok: bool = False) -> Any:
    """Read a checkpoint, or a plain `torch.save` file, without running any code from it. All ranks must call this.

    Args:
        path: A file's path, or an fsspec URL.
        into: Objects to restore, in a nest like the one that was saved. Tensors, lists and objects with
            `load_state_dict()` are changed in place, and other values are replaced in their dicts.
        missing_ok: If there is no such file, return `into` as it is.

    Returns:
        `into`, if it was given, and otherwise the saved object, with tensors on the CPU.

    Raises:
        CheckpointError: The file is damaged, or doesn't fit `into`. Nothing has been changed.
        FileNotFoundError: There is no such file, and `missing_ok` is False.

    Example:
        >>> _ = devshim.save({"step": 7}, "run.pt")
        >>> devshim.load("run.pt", into={"step": 0})
        {'step': 7}
    """
    path = storage.normalize_path(path)
    context = current_context()
    context.channel.barrier(Call("load()", (f"path={path!r}",)))

    contents: Any = None
    local_outcome: int | OSError  # The file's fingerprint, or why it couldn't be read.
    try:
        contents, local_outcome = storage.read(_redirect(path))
    except (FileNotFoundError, CheckpointError) as error:
        local_outcome = error
    call = Call("load(), until every rank has read the file")
    rank_zero_outcome, all_read_the_same = context.channel.all_reduce(call, local_outcome, _compare_with_rank_zero)

    if isinstance(rank_zero_outcome, FileNotFoundError) and missing_ok:
        return into
    if isinstance(rank_zero_outcome, OSError):
        raise local_outcome if context.rank == 0 else rank_zero_outcome  # type: ignore[misc]
    if not all_read_the_same:  # The nodes share no disk. Rank 0 wrote the file, so its copy counts.
        contents = broadcast_value(context, Call("load(), from rank 0's copy"), contents, src=0)
    if into is None:
        return contents
    restore(into, contents, path)
    return into


def _compare_with_rank_zero(outcomes: Sequence[int | OSError]) -> tuple[int | OSError, bool]:
    return outcomes[0], all(outcome == outcomes[0] for outcome in outcomes)


def _redirect(path: str) -> str:
    return TOOL_HOOKS.redirect_path(path) if TOOL_HOOKS.redirect_path else path
