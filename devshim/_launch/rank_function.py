"""Calls the user's function on one rank, whoever started the process."""

import dataclasses
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._backends import Backend
from .._ops.seed import seed_rank
from .._runtime import Call, RankContext, use_context
from .._runtime.control import FINISHED
from .._runtime.hooks import BackgroundWork, check_if_requested
from .._utils.log import log_and_ignore
from .._utils.pickling import dumps
from .._utils.text import counted
from .hints import add_hint
from .module_level import warn_of_models_left_on_cpu
from .sharded_results import gather_sharded_tensors


@dataclasses.dataclass
class _LaunchState:
    """Whether a launched function is running on this context, which then has its process group already."""

    is_running: bool = False


def print_launch_line(world_size: int, backend_label: str) -> None:
    print(f"devshim: {counted(world_size, 'rank')} on {backend_label}", file=sys.stderr, flush=True)


def call_user_function(context: RankContext, fn: Callable[..., Any], args: Sequence[Any], shared_seed: int) -> Any:
    seed_rank(context, shared_seed)
    context.state(_LaunchState).is_running = True
    try:
        with warn_of_models_left_on_cpu(context, fn), check_if_requested():
            result = fn(context.rank, *args)
        result = gather_sharded_tensors(context, result)
    except Exception as error:
        add_hint(error, context)
        # A checkpoint that is being written is the one to resume from. The function's own error says more.
        with log_and_ignore("finish the background work of a rank that has failed", Exception):
            wait_for_background_work(context)
        raise
    except SystemExit:
        wait_for_background_work(context)
        raise
    wait_for_background_work(context)
    return result


def wait_for_background_work(context: RankContext) -> None:
    for wait in list(context.state(BackgroundWork).waits):
        wait()


def run_in_place(
    context: RankContext, backend: Backend, timeout: float, fn: Callable[..., Any], args: Sequence[Any], seed: int
) -> list[Any]:
    """Run `fn` on a rank that exists already, and return all ranks' results. Rank 0's `seed` is used."""
    if not (context.state(_LaunchState).is_running and backend is context.backend):
        context = context.with_backend(backend)
        context.timeout = timeout
        return run_without_supervisor(context, fn, args, seed)
    # This is a `spawn` inside a launch. It keeps the context, which knows the models that the script has replicated.
    outer_timeout = context.timeout
    context.timeout = timeout
    try:
        result = call_user_function(context, fn, args, _agree_on_seed(context, seed))
        return _gather_results(context, result)
    finally:
        context.timeout = outer_timeout


def run_without_supervisor(context: RankContext, fn: Callable[..., Any], args: Sequence[Any], seed: int) -> list[Any]:
    """Run `fn` where no one supervisor sees all ranks: under another launcher, or on several nodes."""
    backend = context.backend
    with use_context(context):
        shared_seed = _agree_on_seed(context, seed)
        destroy_group = backend.init_process_group(context.device, context.rendezvous_info())
        if context.rank == 0:
            print_launch_line(context.world_size, backend.label())
        results = _gather_results(context, call_user_function(context, fn, args, shared_seed))
        destroy_group()  # This is skipped after a failure, when it could wait for ranks that never come.
    return results


def _agree_on_seed(context: RankContext, seed: int) -> int:
    shared_seed: int = context.channel.broadcast(Call("spawn()", (f"backend={context.backend.name!r}",)), seed)
    return shared_seed


def _gather_results(context: RankContext, result: object) -> list[Any]:
    pickled_results = context.channel.all_gather(Call(FINISHED), dumps(result, "The function's result"))
    return [pickle.loads(pickled) for pickled in pickled_results]
