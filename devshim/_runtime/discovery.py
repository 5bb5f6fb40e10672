"""Finds the calling thread's `RankContext`. There is no `init`: the world is the first of these that applies.

1. The rank that `spawn` started, or a `solo()` block.
2. What the calling program set up: a started XLA runtime, or a `torch.distributed` group.
3. The group that torchrun's variables describe.
4. A world of one.

All but the first are looked for again on every call, because a program may set up its group later.
"""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import torch.distributed as dist

from .._backends import Backend, RankInfo, external_xla_rank, has_default_group
from .._utils import compat
from .._utils.errors import DevshimError
from .._utils.platforms import refuse_windows
from .context import RankContext
from .control import ControlChannel, rendezvous

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _ThreadState(threading.local):
    context: RankContext | None = None


class _Surroundings(NamedTuple):
    """What the calling program has set up. A context is reused for as long as this stays the same."""

    xla_rank: RankInfo | None
    default_group: tuple[int, int, int] | None  # Its id, rank and size. A reference would keep it alive.
    world_size_variable: str | None
    backend_variable: str | None


_thread_state = _ThreadState()
_spawned_contexts: list[RankContext] = []  # The ranks that `spawn` started in this process.
_discovered_contexts: dict[_Surroundings, RankContext] = {}
_channels: dict[tuple[int, int], ControlChannel] = {}  # By rank and world size, so that one outlives its group.


def current_context() -> RankContext:
    if _thread_state.context is not None:
        return _thread_state.context
    if len(_spawned_contexts) == 1:  # This is a thread that the rank started.
        return _spawned_contexts[0]
    if _spawned_contexts:
        raise DevshimError(
            "This thread belongs to none of the replica threads in its process, so it has no rank. "
            "Call devshim from the function that you spawned, and pass the results to this thread."
        )
    return _discover()


def set_current(context: RankContext) -> None:
    """Make this thread a spawned rank, for the rest of its life."""
    _thread_state.context = context
    _spawned_contexts.append(context)


@contextlib.contextmanager
def use_context(context: RankContext) -> Iterator[None]:
    """Make `context` this thread's for the length of a block."""
    previous = _thread_state.context
    _thread_state.context = context
    try:
        yield
    finally:
        _thread_state.context = previous


def collective(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a public function that communicates more than once, so that no other thread's call comes in between."""

    @functools.wraps(function)
    def with_lock(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        context = current_context()
        if context.world_size == 1:
            return function(*args, **kwargs)
        with context.channel.lock:
            return function(*args, **kwargs)

    return with_lock


def _discover() -> RankContext:
    group = dist.group.WORLD if has_default_group() else None
    surroundings = _Surroundings(
        external_xla_rank(),
        None if group is None else (id(group), group.rank(), group.size()),
        os.environ.get("WORLD_SIZE"),
        os.environ.get("DEVSHIM_BACKEND"),
    )
    if surroundings in _discovered_contexts:
        return _discovered_contexts[surroundings]
    if surroundings.xla_rank is not None and surroundings.xla_rank.world_size > 1:
        context = replica_context(surroundings.xla_rank)
    elif group is not None:
        context = _store_context(group.rank(), group.size(), compat.default_group_store)
    elif all(os.environ.get(name) for name in _TORCHRUN_VARIABLES):
        context = _store_context(_int_variable("RANK"), _int_variable("WORLD_SIZE"), _torchrun_store)
    else:
        context = RankContext(RankInfo())
    return _discovered_contexts.setdefault(surroundings, context)


def replica_context(rank_info: RankInfo, backend: Backend | None = None) -> RankContext:
    """Return a context for ranks that have only a device runtime in common."""

    def connect(context: RankContext) -> ControlChannel:
        return rendezvous.connect_through_runtime(context.backend, rank_info)

    @functools.cache
    def get_store() -> "dist.Store":
        return rendezvous.open_store(context.channel)

    open_channel = functools.partial(_open_channel_once, connect)
    context = RankContext(rank_info, backend=backend, open_channel=open_channel, get_store=get_store)
    return context


def _store_context(rank: int, world_size: int, get_store: Callable[[], "dist.Store"]) -> RankContext:
    """Return a context for ranks that share a `torch.distributed` store."""
    if rank >= world_size:
        raise ValueError(f"RANK is {rank} and WORLD_SIZE is {world_size}. RANK must be less than WORLD_SIZE.")
    local_rank = _optional_int_variable("LOCAL_RANK", "SLURM_LOCALID")
    local_world_size = _optional_int_variable("LOCAL_WORLD_SIZE")
    if local_rank is None:
        rank_info = RankInfo(rank, world_size, rank, local_world_size, is_local_rank_known=False)
    else:
        rank_info = RankInfo(rank, world_size, local_rank, local_world_size)
    if world_size > 1:
        atexit.register(_report_exit_if_never_connected, os.getpid(), rank_info)

    def connect(context: RankContext) -> ControlChannel:
        refuse_windows("A collective call on several ranks")
        return rendezvous.connect_through_store(get_store(), rank_info, context.timeout)

    return RankContext(rank_info, open_channel=functools.partial(_open_channel_once, connect), get_store=get_store)


def _open_channel_once(connect: Callable[[RankContext], ControlChannel], context: RankContext) -> ControlChannel:
    key = (context.rank, context.world_size)
    if key not in _channels:
        _channels[key] = connect(context)
    return _channels[key]


@functools.cache
def _torchrun_store() -> "dist.Store":
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store


def _report_exit_if_never_connected(rank_pid: int, rank_info: RankInfo) -> None:
    """The coordinator notices a closed connection by itself, but not a rank that never opened one."""
    if os.getpid() != rank_pid or (rank_info.rank, rank_info.world_size) in _channels:
        return
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # Any other store may be gone by now.
        rendezvous.report_exit(_torchrun_store, rank_info.rank)


def _optional_int_variable(*names: str) -> int | None:
    """Return the value of the first of these variables that is set."""
    for name in names:
        if name in os.environ:
            return _int_variable(name)
    return None


def _int_variable(name: str) -> int:
    text = os.environ[name]
    if not text.strip().isdecimal():
        raise ValueError(f"The variable {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)
