"""`spawn`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from typing_extensions import Concatenate  # noqa: UP035 (Python 3.10's own takes no ellipsis)

from .. import _backends
from .._agreement import DEFAULT_TIMEOUT
from .._errors import seconds, whole_number
from .._world import current
from .job import Job
from .rank import run_in_place
from .supervisor import Supervisor

R = TypeVar("R")


def spawn(
    fn: "Callable[Concatenate[int, ...], R]",
    args: Sequence[Any] = (),
    *,
    nprocs: int | None = None,
    backend: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[R]:
    """Calls `fn(rank, *args)` once a rank, each in its own process, and returns the results in rank order.

    `nprocs=None` is every device. A rank's exception is raised here. `timeout` limits how long a rank waits for
    the others, never the run. Under `torchrun` or a host program's group it starts nothing, and runs `fn` here.
    """
    _check_call(fn, args)
    nprocs = None if nprocs is None else whole_number(nprocs, "nprocs", 1)
    if not seconds(timeout, "timeout"):
        raise ValueError("timeout is 0, so no rank could ever wait for another. Pass a number of seconds.")
    session = current()
    if session.launched:
        own = session.with_backend(session.backend if backend is None else _backends.named(backend))
        own.timeout = float(timeout)
        return run_in_place(own, fn, args, _draw_seed())
    chosen, reason = _backends.choose(backend)
    plan = chosen.plan(nprocs)
    with Job(fn, args) as job:
        if message := _backends.unasked_fallback(reason):
            session.warn_once("fallback", message)
        outcome = Supervisor(job, plan, chosen, _draw_seed(), float(timeout)).run()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _draw_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def _check_call(fn: Callable[..., Any], args: Sequence[Any]) -> None:
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass the function itself: spawn(train, (dataset,)).")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}. Pass a tuple, with a comma if it has one item: (dataset,).")
    try:
        inspect.signature(fn, follow_wrapped=False).bind(0, *args)
    except ValueError:  # a built-in with no signature
        return
    except TypeError as error:
        raise TypeError(
            f"{getattr(fn, '__name__', 'fn')} can't be called as fn(rank, *args) with {len(args)} args: {error}. "
            "Its first parameter takes the rank."
        ) from None
