"""Calls the user's function on one rank, whoever started the process."""

import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._ops.seed import seed_rank
from .._runtime import Call, RankContext, use_context
from .._runtime.control import FINISHED
from .._runtime.hooks import check_if_requested
from .._utils.pickling import dumps
from .._utils.text import counted


def print_launch_line(world_size: int, backend_label: str) -> None:
    print(f"devshim: {counted(world_size, 'rank')} on {backend_label}", file=sys.stderr, flush=True)


def call_user_function(context: RankContext, fn: Callable[..., Any], args: Sequence[Any], shared_seed: int) -> Any:
    seed_rank(context, shared_seed, was_drawn_by_spawn=True)
    with check_if_requested():
        return fn(context.rank, *args)


def run_in_place(context: RankContext, fn: Callable[..., Any], args: Sequence[Any], local_seed: int) -> list[Any]:
    """Run `fn` where no one supervisor sees all ranks: under another launcher, or on several nodes.

    Rank 0's `local_seed` is used, and every rank gets all ranks' results.
    """
    backend = context.backend
    with use_context(context):
        shared_seed = context.channel.broadcast(Call("spawn()", (f"backend={backend.name!r}",)), local_seed)
        destroy_group = backend.init_process_group(context.device, context.rendezvous_info())
        if context.rank == 0:
            print_launch_line(context.world_size, backend.label())
        result = call_user_function(context, fn, args, shared_seed)
        pickled_results = context.channel.all_gather(Call(FINISHED), dumps(result, "The function's result"))
        destroy_group()  # This is skipped after a failure, when it could wait for ranks that never come.
    return [pickle.loads(pickled) for pickled in pickled_results]
