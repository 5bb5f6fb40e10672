"""`save` and `state_dict`. All ranks call them, and all get the same outcome."""

import enum
import os
import signal
import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._runtime import Call, RankContext, collective, current_context
from .._runtime.control.messages import ALL_RANKS
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.loaders import LiveLoaders, SavedLoader
from .._runtime.signals import StoppedBySignal, received_stop_signal, watch_stop_signals
from .._utils.arguments import check_seconds
from .._utils.errors import CheckpointError
from .._utils.frames import warn
from . import mid_step, storage
from .background import BackgroundWriter
from .host_copy import collect_on_rank_zero
from .nests import live_objects
from .ranks import raise_on_all_ranks
from .schedule import SaveSchedule
from .snapshot import take_snapshot


class _Reason(enum.Enum):
    """Why a rank asks the others to act, besides a signal."""

    WRITE = enum.auto()
    WRITE_UNLESS_IN_LAST_BATCH = enum.auto()
    EARLIER_WRITE_FAILED = enum.auto()


@collective
def save(
    obj: object,
    path: str | os.PathLike[str],
    *,
    every: float | None = None,
    on_signal: bool = False,
    wait: bool = True,
) -> bool:
    """Write a checkpoint. All ranks must call this. Rank 0 writes, and all return once the file is whole.

    A kill, a full disk or an error leaves the previous file whole. Plain `torch.load(path, weights_only=True)` opens
    the file on any machine. A value that differs between ranks is an error, unless it is marked `per_rank`.

    Gradients are not stored. So between a backward pass and the optimizer's step, a write for `every` or for a signal
    waits for the first call after that step, and any other is refused.

    Args:
        obj: What to save, usually a dict. Each object in it that has a `state_dict()` is replaced by that. Tensors are
            stored whole and on the CPU, NumPy arrays as tensors, paths as strings, and dataclasses, namedtuples and
            namespaces as dicts.
        path: A file's path, or an fsspec URL. Missing folders are made.
        every: Write only if this many seconds have passed since this path was last written, or first passed here. A
            name that changes, such as `f"step-{n}.pt"`, keeps one clock. A write that falls in a loader's last batch
            waits for the next call.
        on_signal: From now on, SIGTERM and SIGUSR1 don't end the program at once. They make the next call with
            `on_signal=True` write, and then every rank exits with code 143.
        wait: If False, return once the state is copied to the host, and write in the background. The next write, the
            next `load`, the end of `spawn` and the end of the program wait for it, and raise its error if it failed.

    Returns:
        Whether it wrote, or started to write.

    Raises:
        CheckpointError: `obj` holds a value that can't be stored, a write failed, or gradients would be lost. Or the
            file was written, but a value differs between ranks, or a loader could not resume. Every rank raises it.

    Example:
        >>> devshim.save({"model": torch.nn.Linear(4, 1), "step": 7}, "run.pt")
        True
    """
    path = storage.normalize_path(path)
    interval = None if every is None else check_seconds(every, "every")
    context = current_context()
    if on_signal:
        watch_stop_signals()
    _tell_loaders(context, obj)
    reasons = _agree_on_reasons(context, path, interval, on_signal)
    if not reasons:
        return False

    stop_signal = next((reason for reason in reasons if isinstance(reason, signal.Signals)), None)
    live = list(live_objects(obj))
    if reasons == [_Reason.WRITE_UNLESS_IN_LAST_BATCH] and _is_any_loader_in_last_batch(context, live):
        if context.rank == 0 and interval is not None:
            context.state(SaveSchedule).by_interval[interval].postpone(path)
        return False
    _finish_earlier_write(context, is_last_chance=stop_signal is not None)
    if _must_wait_for_step(context, obj, live, path, interval, can_wait=interval is not None or bool(stop_signal)):
        return False

    # A tool that watches for writes expects to find the file.
    in_background = not (wait or stop_signal or TOOL_HOOKS.after_save)
    _write(context, obj, path, in_background, stop_signal)
    if context.rank == 0:
        context.state(SaveSchedule).note_write(path, interval)
    if TOOL_HOOKS.after_save:
        TOOL_HOOKS.after_save(path)
    if stop_signal is not None:
        raise StoppedBySignal
    return True


@collective
def state_dict(obj: object) -> Any:
    """Give rank 0 what `save` would write for `obj`, for another library's exporter. All ranks must call this.

    The tensors are whole and on the CPU, also from XLA or from a sharded model. Those that were on the CPU already are
    not copied.

    Args:
        obj: A model, an optimizer, or anything else that `save` takes.

    Returns:
        Plain containers and tensors on rank 0, and None on the other ranks.

    Raises:
        CheckpointError: `obj` holds a value that can't be stored, or one that differs between ranks.

    Example:
        >>> weights = devshim.state_dict(devshim.replicate(torch.nn.Linear(4, 1)))
        >>> if devshim.is_main():  # Here goes model.save_pretrained(folder, state_dict=weights), say.
        ...     print(list(weights), weights["bias"].device)
        ['weight', 'bias'] cpu
    """
    context = current_context()
    snapshot, fault = take_snapshot(context, obj, "state_dict()")
    if fault is not None:
        raise CheckpointError(fault)
    return collect_on_rank_zero(context, snapshot, must_copy=False)


def _tell_loaders(context: RankContext, obj: object) -> None:
    """Most calls don't write, and in a steady training loop no loader needs to hear of them."""
    if any(loader._may_count_a_save() for loader in context.state(LiveLoaders).loaders):  # noqa: SLF001
        for each in live_objects(obj):
            if isinstance(each, SavedLoader):
                each._note_save()  # noqa: SLF001


def _agree_on_reasons(
    context: RankContext, path: str, interval: float | None, on_signal: bool
) -> list[_Reason | signal.Signals]:
    """Return all ranks' reasons to act. Most calls have none, and cost this one exchange with nothing in it."""
    reasons: list[_Reason | signal.Signals] = []
    if on_signal and (number := received_stop_signal()) is not None:
        reasons.append(signal.Signals(number))
    if context.state(BackgroundWriter).has_failed():
        reasons.append(_Reason.EARLIER_WRITE_FAILED)
    if context.rank == 0 and interval is None:
        reasons.append(_Reason.WRITE)
    elif context.rank == 0 and interval is not None:
        clock = context.state(SaveSchedule).by_interval[interval].look_up(path)
        if clock.is_due(path, interval):
            reasons.append(_Reason.WRITE if clock.was_postponed else _Reason.WRITE_UNLESS_IN_LAST_BATCH)
    received = context.channel.exchange(Call("save()", (f"path={path!r}",)), {ALL_RANKS: reasons} if reasons else {})
    return [reason for rank in sorted(received) for reason in received[rank]]


def _is_any_loader_in_last_batch(context: RankContext, live: list[Any]) -> bool:
    """Whether these objects, if they were saved now, would resume as an empty pass on some rank."""
    is_last_here = any(isinstance(each, SavedLoader) and each._is_in_last_batch() for each in live)  # noqa: SLF001
    return context.channel.all_reduce(Call("save(), at its loaders' positions"), is_last_here, any)


def _finish_earlier_write(context: RankContext, is_last_chance: bool) -> None:
    error = context.state(BackgroundWriter).finish()
    if error is not None and is_last_chance:
        warn(f"{error} Writing once more, because the run is being stopped.")
    raise_on_all_ranks(context, Call("save(), until the last write is over"), None if is_last_chance else error)


def _must_wait_for_step(
    context: RankContext, obj: object, live: list[Any], path: str, interval: float | None, can_wait: bool
) -> bool:
    """Whether a write now would lose gradients. If it can't wait for a later call, write beside `path` and raise."""
    waiting = context.state(mid_step.WaitingWrites)
    write = (interval, *(id(each) for each in live if isinstance(each, nn.Module | Optimizer)))
    is_in_mid_step = mid_step.is_in_mid_step(context, live, can_wait)
    if is_in_mid_step and can_wait and not waiting.is_hopeless(context, write):
        return True
    waiting.note_write(write)
    if is_in_mid_step:
        _write(context, obj, path + mid_step.SUFFIX, in_background=False, stop_signal=None)
        raise mid_step.refusal(path)
    return False


def _write(
    context: RankContext, obj: object, path: str, in_background: bool, stop_signal: signal.Signals | None
) -> None:
    snapshot, fault = take_snapshot(context, obj, "save()")
    in_background = in_background and fault is None
    contents = collect_on_rank_zero(context, snapshot, must_copy=in_background)
    error = None
    if context.rank == 0:
        real_path = TOOL_HOOKS.redirect_save(path) if TOOL_HOOKS.redirect_save else path
        error = _store(context, contents, real_path, in_background)
        # This comes before the other ranks go on, because a launcher may kill this one as soon as they exit.
        if error is None and stop_signal is not None:
            print(f"devshim: got {stop_signal.name}, saved {path}, and stopped\n", end="", file=sys.stderr, flush=True)
    raise_on_all_ranks(context, Call("save(), until rank 0 has written"), error)
    if fault is not None:
        raise CheckpointError(f"{fault} No work is lost: {path} has been written.")


def _store(context: RankContext, contents: Any, path: str, in_background: bool) -> CheckpointError | None:
    try:
        if in_background:
            context.state(BackgroundWriter).start(context, contents, path)
        else:
            storage.write(contents, path)
    except CheckpointError as error:
        return error
    return None
