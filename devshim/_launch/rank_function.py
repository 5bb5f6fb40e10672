"""Calls the user's function on one rank, whoever started the process."""

import dataclasses
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._backends import Backend
from .._backends.sharding import gather_whole, is_spread
from .._ops.seed import seed_rank
from .._runtime import Call, RankContext, use_context
from .._runtime.control import FINISHED
from .._runtime.hooks import BackgroundWork, check_if_requested
from .._utils import pytree
from .._utils.log import log_and_ignore
from .._utils.pickling import dumps
from .._utils.text import counted
from .hints import add_hint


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
        with check_if_requested():
            result = fn(context.rank, *args)
        result = _gather_sharded_tensors(context, result)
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


def _gather_sharded_tensors(context: RankContext, result: Any) -> Any:
    """Make sharded tensors whole, as in `return model.state_dict()`. Only then must all ranks take part."""
    if "torch.distributed.tensor" not in sys.modules:  # No tensor can be sharded over ranks.
        return result
    try:
        leaves = pytree.flatten(result, "result")
    except pytree.TooDeepError:  # It can still be pickled.
        return result
    sharded = {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor) and is_spread(leaf)}
    if not sharded:
        return result
    details = tuple(f"{path}: {tensor.dtype} {tuple(tensor.shape)}" for path, tensor in sharded.items())
    context.channel.barrier(Call("returning sharded tensors, which every rank must do", details))
    whole = {id(tensor): gather_whole(tensor).cpu() for tensor in sharded.values()}
    return pytree.map_leaves(lambda leaf: whole.get(id(leaf), leaf), result)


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
