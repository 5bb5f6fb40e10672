"""A worker: a process that `spawn` started. It runs one rank, or one for each replica thread."""

import faulthandler
import functools
import io
import logging
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from .._backends import RankInfo, get_backend
from .._runtime import Call, RankContext, replica_context, set_current
from .._runtime.control import CoordinatorChannel
from .._runtime.exiting import exit_at_once, flush_open_files
from .._runtime.hooks import BackgroundWork
from .._runtime.signals import StoppedBySignal, prepare_spawned_process
from .._utils import compat
from .._utils.definitions import share_with_data_loader_workers
from .._utils.pickling import explain_pickling_errors
from .debugger import install_debugger
from .failure import Failure
from .hints import warn_if_trained_on_cpu
from .job import dumps_for_caller, load_job
from .messages import DUMP_STACKS_SIGNAL, LaunchFolder, RankExited, RankFinished, RankStarted, WorkerSetup
from .rank_function import call_user_function, run_without_supervisor
from .requests import RequestClient
from .script import ScriptExit
from .signal_relay import WatchingSignals

# How long a rank that has finished keeps its process group, since the others may still be in their last collective.
_LINGER_SECONDS = 2.0
# Imports and a device's start are slow and uneven, so a shorter timeout doesn't apply to them.
_MIN_START_TIMEOUT = 300.0
# The whole path of a Unix socket has at most 103 bytes on macOS.
_MAX_SOCKET_FOLDER_BYTES = 85


def main(process_index: int, job_descriptor: int, folder_path: str) -> NoReturn:
    folder = LaunchFolder(Path(folder_path))
    _prepare_process(process_index, folder)
    worker = _Worker(process_index, job_descriptor, folder)
    try:
        worker.run()
    except BaseException as error:
        worker.fail(process_index, error, definitions=[])
    exit_at_once(0)


class _NoInput(io.TextIOWrapper):
    """A rank's `sys.stdin`. An empty one would let a script that reads its data from there run on none."""

    def read(self, size: int | None = -1, /) -> NoReturn:
        raise EOFError(
            "A rank has no standard input. Pass the data in a file or as an argument. To debug, call breakpoint()."
        )

    def readline(self, size: int = -1, /) -> NoReturn:  # type: ignore[override]
        self.read()


def _prepare_process(process_index: int, folder: LaunchFolder) -> None:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        # These are line-buffered, so that the ranks' lines arrive at once and whole.
        stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.stdin = _NoInput(open(0, "rb", closefd=False), "utf-8")  # noqa: SIM115
    logging.root.handlers.clear()  # A library that the fork server imported may have called `basicConfig`.
    stacks = os.open(folder.stacks(process_index), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACKS_SIGNAL, stacks)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    if len(os.fsencode(folder.path)) <= _MAX_SOCKET_FOLDER_BYTES:
        # A killed DataLoader worker can't remove a folder of its own. The reaper removes this one.
        compat.set_multiprocessing_folder(str(folder.path))


class _Worker:
    """What the ranks in one process share."""

    def __init__(self, process_index: int, job_descriptor: int, folder: LaunchFolder) -> None:
        self._process_index = process_index
        self._job_descriptor = job_descriptor
        self._folder = folder
        self._setup: WorkerSetup = pickle.loads(folder.setup.read_bytes())
        self._supervisor = RequestClient(self._setup.request_address)
        self._logging_lock = threading.Lock()

    def run(self) -> None:
        """Take over the caller's settings, connect logging, the debugger and signals to it, and run the ranks."""
        setup = self._setup
        setup.settings.apply()
        setup.log_settings.apply(self._supervisor, root_only=True)
        install_debugger(self._supervisor)
        tell_caller = functools.partial(self._supervisor.ask, WatchingSignals(os.getpid()))
        prepare_spawned_process(tell_caller, ranks_are_threads=setup.plan.uses_replicas)
        get_backend(setup.backend_name).run_ranks(setup.plan, self._process_index, self._run_rank)

    def _run_rank(self, rank_info: RankInfo) -> None:
        definitions: list[Any] = []
        supervised_channel = destroy_group = None
        try:
            context = self._start_rank(rank_info)
            job = load_job(self._job_descriptor, self._setup.job_layout)
            definitions = job.definitions
            share_with_data_loader_workers(definitions)
            warn_if_trained_on_cpu(context, job.parameters)
            with self._logging_lock:  # This comes after the job's imports, which may set levels of their own.
                self._setup.log_settings.apply(self._supervisor)
            # On several nodes, as on a TPU pod, each has a supervisor of its own, and rank 0 runs the coordinator.
            supervised_channel = context.channel if rank_info.is_single_node else None
            destroy_group = context.backend.init_process_group(context.device, context.rendezvous_info())
            run = call_user_function if rank_info.is_single_node else run_without_supervisor
            result = run(context, job.fn, job.args, self._setup.seed)
            with explain_pickling_errors("The function's result"):
                pickled_result = dumps_for_caller(result, definitions)
            self._report(RankFinished(rank_info.rank, pickled_result, "torch._dynamo" in sys.modules))
        except (ScriptExit, StoppedBySignal) as system_exit:
            flush_open_files()
            code = system_exit.code if isinstance(system_exit.code, int) else str(system_exit.code)
            self._report(RankExited(rank_info.rank, code, isinstance(system_exit, StoppedBySignal)))
        except BaseException as error:
            self.fail(rank_info.rank, error, definitions)
        if isinstance(supervised_channel, CoordinatorChannel):
            supervised_channel.finish()
        # The supervisor answers once all ranks have finished. A rank that still waits in one of torch's own collectives
        # after a while would wait for good, and destroying the group makes it fail instead.
        self._supervisor.wait_for_answer(_LINGER_SECONDS)
        if destroy_group is not None:  # At exit, TorchTPU would also wait in a barrier for a group that is left.
            destroy_group()
        self._supervisor.wait_for_answer(None)

    def _start_rank(self, rank_info: RankInfo) -> RankContext:
        """Make this thread a rank, with its device, and tell the supervisor."""

        def connect_to_coordinator(context: RankContext) -> CoordinatorChannel:
            channel = CoordinatorChannel(address, context.rank, context.world_size, is_supervised=True)
            channel.timeout = max(context.timeout, _MIN_START_TIMEOUT)
            channel.barrier(Call("the start of spawn()"))
            return channel

        backend = get_backend(self._setup.backend_name)
        if rank_info.is_single_node:
            get_store = functools.cache(lambda: dist.FileStore(str(self._folder.path / "store"), -1))
            context = RankContext(rank_info, backend=backend, open_channel=connect_to_coordinator, get_store=get_store)
        else:
            context = replica_context(rank_info, backend)
        context.timeout = self._setup.timeout
        context.state(BackgroundWork).marker = self._folder.background_marker(rank_info.rank)
        set_current(context)
        if not rank_info.shares_process:
            os.environ.update(rank_info.as_variables())
        _ = context.device  # It comes before the user's code, since a backward pass on the CPU would break XLA's.
        address = self._supervisor.ask(RankStarted(rank_info, self._process_index, threading.get_ident()))
        return context

    def fail(self, rank: int, error: BaseException, definitions: Sequence[Any]) -> NoReturn:
        """Report an exception, and stay until killed, so that no other rank fails on a broken connection."""
        flush_open_files()
        self._report(Failure.capture(rank, error, functools.partial(dumps_for_caller, definitions=definitions)))
        while True:
            threading.Event().wait()

    def _report(self, outcome: RankFinished | RankExited | Failure) -> None:
        sys.stdout.flush()  # The rank's output must reach the caller first.
        sys.stderr.flush()
        self._supervisor.send(outcome)
