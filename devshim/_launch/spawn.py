"""`spawn`."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from typing_extensions import Concatenate  # noqa: UP035 (Python 3.10's own takes no ellipsis)

from .._backends import get_backend, select_backend
from .._runtime import current_context
from .._runtime.control import DEFAULT_TIMEOUT
from .._runtime.hooks import TOOL_HOOKS
from .._utils.arguments import check_int, check_seconds, is_variable_on
from .._utils.platforms import refuse_windows
from .job import Job
from .rank_function import run_in_place, wait_for_background_work
from .settings import Sandbox

Result = TypeVar("Result")

_SHARDED_VARIABLE = "DEVSHIM_SHARDED"


def spawn(
    fn: "Callable[Concatenate[int, ...], Result]",
    args: Sequence[Any] = (),
    *,
    nprocs: int | None = None,
    backend: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    sharded: bool = False,
) -> list[Result]:
    """Call `fn(rank, *args)` once for each rank, each in its own process.

    It works in a notebook, and in a script with no `__main__` guard. If a rank raises, the others are stopped and
    that exception is raised here. Under `devshim run` or `torchrun`, or in a program that has its own process group,
    it starts nothing and runs `fn` on this rank.

    Args:
        fn: The function to run. It may be a lambda, a closure, or defined in a notebook.
        args: Its arguments after the rank. Each rank gets a copy.
        nprocs: The number of ranks. The default is one for each device, or 1 on the CPU.
        backend: "cpu", "cuda", "xla", or another device type that torch knows. The default is the variable
            DEVSHIM_BACKEND, and otherwise the best hardware here.
        timeout: How many seconds a rank may wait for the others in one call. It doesn't limit the run.
        sharded: Whether `fn` calls `shard`. On XLA, one process then drives all devices. The variable
            DEVSHIM_SHARDED=1 says the same.

    Returns:
        Each rank's result, in rank order, with tensors on the CPU.

    Raises:
        BackendError: The backend can't run here.
        RankError: A rank died or exited early.

    Example:
        >>> devshim.spawn(lambda rank, base: base + rank, (10,), nprocs=2, backend="cpu")
        [10, 11]
    """
    check_function_and_args(fn, args)
    if nprocs is not None:
        nprocs = check_int(nprocs, "nprocs", 1)
    timeout = check_seconds(timeout, "timeout")
    if timeout == 0:
        raise ValueError("timeout is 0, so no rank could ever wait for another. Pass a number of seconds.")
    if not isinstance(sharded, bool):
        raise TypeError(f"sharded is {sharded!r}. Pass True or False.")

    if TOOL_HOOKS.spawn is not None:
        return TOOL_HOOKS.spawn(fn, args, sharded)
    context = current_context()
    wait_for_background_work(context)  # The ranks may load a file that the caller is still writing.
    if context.was_launched:
        if sharded:
            os.environ[_SHARDED_VARIABLE] = "1"
        chosen_backend = context.backend if backend is None else get_backend(backend)
        return run_in_place(context, chosen_backend, timeout, fn, args, _draw_seed())

    return launch(fn, args, nprocs, backend, timeout, sharded)


def launch(
    fn: Callable[..., Result],
    args: Sequence[Any],
    nprocs: int | None,
    backend: str | None,
    timeout: float,
    sharded: bool,
    sandbox: Sandbox | None = None,
) -> list[Result]:
    """Start the ranks, with `spawn`'s arguments checked."""
    refuse_windows("Starting ranks")
    from .supervisor import Supervisor  # It can't be imported on Windows.

    selection = select_backend(backend)
    if sharded or is_variable_on(_SHARDED_VARIABLE):
        plan = selection.backend.plan_sharded_launch(nprocs)
        plan.environment[_SHARDED_VARIABLE] = "1"
    else:
        plan = selection.backend.plan_launch(nprocs)
    with Job(fn, args) as job:
        if warning := selection.fallback_warning():
            current_context().warn_once("fallback", warning)
        outcome = Supervisor(job, plan, selection.backend, _draw_seed(), timeout, sandbox).run()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _draw_seed() -> int:
    """Draw the ranks' seed from the caller's generator, so that a seeded caller repeats and two launches differ."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def check_function_and_args(fn: Callable[..., Any], args: Sequence[Any]) -> None:
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass the function itself: spawn(train, (dataset,)).")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}. Pass a tuple, with a comma if it has one item: (dataset,).")
    try:
        inspect.signature(fn, follow_wrapped=False).bind(0, *args)
    except ValueError:  # It is a built-in with no signature.
        return
    except TypeError as error:
        raise TypeError(
            f"{getattr(fn, '__name__', 'fn')} can't be called as fn(rank, *args) with {len(args)} args: {error}. "
            "Its first parameter takes the rank."
        ) from None
