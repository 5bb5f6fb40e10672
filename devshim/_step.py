"""What a step needs from its device: an end, and a precision."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._world import Session, current

# A step that compiles adds 2 and one that doesn't takes 1 away, so a few distinct shapes never get here.
_RECOMPILING_SCORE = 20


def mark_step(*, wait: bool = False) -> None:
    """Ends a step: XLA runs the graph so far, and eager devices need nothing.

    `wait=True` blocks until this rank's device is idle.
    """
    end_step(current(), wait, by_user=True)


def end_step(session: Session, wait: bool = False, by_user: bool = False) -> None:
    backend = session.backend
    if wait or backend.lazy:
        backend.end_step(session.device, wait)
    if backend.lazy:
        _watch_for_recompiling(session)
    for observer in session.notes.get("step observers", ()):
        observer(by_user)


@contextlib.contextmanager
def observing_steps(session: Session, observer: Callable[[bool], None]) -> Iterator[None]:
    """Calls `observer` at each step's end, with whether the user ended it."""
    observers = session.notes.setdefault("step observers", [])
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def _watch_for_recompiling(session: Session) -> None:
    counts = session.backend.counts()
    before, score = session.notes.get("recompiling", (None, 0))
    if before is None or counts.compiles > before.compiles:
        score += 2
    elif counts.executions > before.executions:
        score = max(score - 1, 0)
    session.notes["recompiling"] = counts, score
    if score >= _RECOMPILING_SCORE and not session.notes.get("step observers"):
        session.warn_once(
            "recompiling",
            "XLA is compiling a new graph step after step, which is far slower than running one. Usually "
            "an input's shape keeps changing. Run a few steps in `with devshim.check():` to see which.",
        )


def autocast(dtype: torch.dtype | None = None, *, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Mixed precision for this device: bfloat16 where it has it, else full precision. float16 only on request."""
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        error = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise error(f"dtype is {dtype!r}. Pass torch.bfloat16, torch.float16, torch.float32 or None.")
    session = current()
    device = session.device
    enabled = enabled and dtype is not torch.float32
    if enabled and dtype is None and not session.backend.has_bfloat16(device):
        session.warn_once(
            "autocast",
            f"{device} has no bfloat16, so autocast() keeps full precision. "
            "For float16, pass torch.float16 and use a GradScaler.",
        )
        enabled = False
    if not enabled and not torch.amp.autocast_mode.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype=(dtype or torch.bfloat16) if enabled else None, enabled=enabled)
