"""A worker: a process that `spawn` started. It runs one rank, or one for each replica thread."""

import faulthandler
import functools
import gc
import io
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch.distributed as dist

from .._backends import RankInfo, get_backend
from .._runtime import Call, RankContext, replica_context, set_current
from .._runtime.control import CoordinatorChannel
from .._runtime.hooks import BackgroundWork
from .._runtime.signals import StoppedBySignal, prepare_spawned_process
from .._utils import compat
from .._utils.definitions import share_with_data_loader_workers
from .._utils.log import log_and_ignore
from .._utils.pickling import explain_pickling_errors
from .debugger import install_debugger
from .failure import Failure
from .job import dumps_for_caller, load_job
from .messages import (
    DUMP_STACKS_SIGNAL,
    RankExited,
    RankFinished,
    RankStarted,
    WorkerSetup,
    background_marker,
    stack_file,
)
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


def main(process_index: int, pipe_descriptor: int, job_descriptor: int, launch_folder: str) -> NoReturn:
    _prepare_process(process_index, launch_folder)
    worker = _Worker(Connection(pipe_descriptor), job_descriptor, launch_folder)
    setup = worker.setup
    try:
        setup.settings.apply()
        worker.connect_to_caller()
        get_backend(setup.backend_name).run_ranks(setup.plan, process_index, worker.run_rank)
    except BaseException as error:
        worker.fail(process_index, error, definitions=[])
    # This is what Python does at exit, without the slow teardown of every module.
    with log_and_ignore("run the exit handlers", Exception):
        compat.run_exit_handlers()
        _flush_open_files()
    os._exit(0)


class _NoInput(io.TextIOWrapper):
    """A rank's `sys.stdin`. An empty one would let a script that reads its data from there run on none."""

    def read(self, size: int | None = -1, /) -> NoReturn:
        raise EOFError(
            "A rank has no standard input. Pass the data in a file or as an argument. To debug, call breakpoint()."
        )

    def readline(self, size: int = -1, /) -> NoReturn:  # type: ignore[override]
        self.read()


def _prepare_process(process_index: int, launch_folder: str) -> None:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        # These are line-buffered, so that the ranks' lines arrive at once and whole.
        stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.stdin = _NoInput(open(0, "rb", closefd=False), "utf-8")  # noqa: SIM115
    logging.root.handlers.clear()  # A library that the fork server imported may have called `basicConfig`.
    stacks = os.open(stack_file(launch_folder, process_index), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACKS_SIGNAL, stacks)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    if len(os.fsencode(launch_folder)) <= _MAX_SOCKET_FOLDER_BYTES:
        # A killed DataLoader worker can't remove a folder of its own. The reaper removes this one.
        compat.set_multiprocessing_folder(launch_folder)


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _flush_open_files() -> None:
    """Flush the files that the user's code never closed. Python would, at exit, but a worker skips that step."""
    _flush_output()
    for candidate in gc.get_objects():  # These are few, since the fork server has frozen its own.
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with log_and_ignore("flush a file, which may be closed", OSError, ValueError):
                candidate.flush()


class _Worker:
    """What the ranks in one process share: the pipe to the supervisor, and the job."""

    def __init__(self, pipe: Connection, job_descriptor: int, launch_folder: str) -> None:
        self._pipe = pipe
        self._job_descriptor = job_descriptor
        self._launch_folder = launch_folder
        self._setup_lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._receive_lock = threading.Lock()
        self.setup: WorkerSetup = pipe.recv()
        self._requests = RequestClient(self.setup.request_address)

    def connect_to_caller(self) -> None:
        """Send log records, the debugger's prompts and the news of `save(on_signal=True)` to the caller."""
        self.setup.log_settings.apply(self._requests, root_only=True)
        install_debugger(self._requests)
        tell_caller = functools.partial(self._requests.ask, WatchingSignals(os.getpid()))
        prepare_spawned_process(tell_caller, ranks_are_threads=self.setup.plan.uses_replicas)

    def run_rank(self, rank_info: RankInfo) -> None:
        context = self._make_context(rank_info)
        set_current(context)
        if not rank_info.shares_process:
            os.environ.update(rank_info.as_variables())
        definitions: list[Any] = []
        supervised_channel = destroy_group = None
        try:
            # The device comes before the user's code, since an earlier backward pass on the CPU would break XLA's.
            device = context.device
            job = load_job(self._job_descriptor, self.setup.job_layout)
            definitions = job.definitions
            share_with_data_loader_workers(definitions)
            with self._setup_lock:  # This comes after the job's imports, which may set levels of their own.
                self.setup.log_settings.apply(self._requests)
            self._send(RankStarted(rank_info, threading.get_ident()))
            # On several nodes, as on a TPU pod, each has a supervisor of its own, and rank 0 runs the coordinator.
            supervised_channel = context.channel if rank_info.is_single_node else None
            destroy_group = context.backend.init_process_group(device, context.rendezvous_info())
            run = call_user_function if rank_info.is_single_node else run_without_supervisor
            result = run(context, job.fn, job.args, self.setup.seed)
            with explain_pickling_errors("The function's result"):
                pickled_result = dumps_for_caller(result, definitions)
            self._send(RankFinished(rank_info.rank, pickled_result, "torch._dynamo" in sys.modules))
        except (ScriptExit, StoppedBySignal) as system_exit:
            _flush_open_files()
            code = system_exit.code if isinstance(system_exit.code, int) else str(system_exit.code)
            self._send(RankExited(rank_info.rank, code, isinstance(system_exit, StoppedBySignal)))
        except BaseException as error:
            self.fail(rank_info.rank, error, definitions)
        if isinstance(supervised_channel, CoordinatorChannel):
            supervised_channel.finish()
        # The supervisor writes to the pipe once all ranks have finished. A rank that still waits in one of torch's own
        # collectives after a while would wait for good, and destroying the group makes it fail instead.
        if not self._pipe.poll(_LINGER_SECONDS) and destroy_group is not None:
            destroy_group()
        self._pipe.poll(None)
        if destroy_group is not None:  # At exit, TorchTPU waits in a barrier for every rank of a group that is left.
            destroy_group()

    def fail(self, rank: int, error: BaseException, definitions: Sequence[Any]) -> NoReturn:
        """Report an exception, and stay until killed, so that no other rank fails on a broken connection."""
        _flush_open_files()
        self._send(Failure.capture(rank, error, functools.partial(dumps_for_caller, definitions=definitions)))
        while True:
            threading.Event().wait()

    def _make_context(self, rank_info: RankInfo) -> RankContext:
        backend = get_backend(self.setup.backend_name)
        if rank_info.is_single_node:
            get_store = functools.cache(lambda: dist.FileStore(os.path.join(self._launch_folder, "store"), -1))
            context = RankContext(rank_info, backend=backend, open_channel=self._open_channel, get_store=get_store)
        else:
            context = replica_context(rank_info, backend)
        context.timeout = self.setup.timeout
        context.state(BackgroundWork).marker = background_marker(self._launch_folder, rank_info.rank)
        return context

    def _open_channel(self, context: RankContext) -> CoordinatorChannel:
        """Connect to the supervisor's coordinator, whose address is the answer to `RankStarted`."""
        with self._receive_lock:
            address = self._pipe.recv()
        channel = CoordinatorChannel(address, context.rank, context.world_size, is_supervised=True)
        channel.timeout = max(context.timeout, _MIN_START_TIMEOUT)
        channel.barrier(Call("the start of spawn()"))
        return channel

    def _send(self, message: object) -> None:
        _flush_output()  # The rank's output must reach the caller before its result or its exception does.
        with self._send_lock:
            self._pipe.send(message)
