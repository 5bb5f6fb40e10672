"""The caller's side of a launch: it starts the workers, listens to them, and decides how the launch ended."""

import contextlib
import dataclasses
import math
import pickle
import sys
import tempfile
import time
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import torch

from .._backends import Backend, LaunchPlan, RankInfo
from .._runtime.control import Coordinator
from .._runtime.signals import StoppedBySignal
from .._utils.errors import MismatchError, RankError
from .._utils.log import log_and_ignore
from .._utils.pickling import loads_without_importing
from .._utils.text import format_ranks
from . import diagnostics, fork_server, reaper
from .debugger import DebuggerPrompts, ReadCommand, Resumed
from .failure import Failure
from .job import Job
from .logs import ForwardedRecord, LogSettings
from .messages import RankExited, RankFinished, RankStarted, StartWorkers, WorkerExited, WorkerSetup, WorkersStarted
from .output import OutputRelay
from .rank_function import print_launch_line
from .requests import RequestServer, send_to_worker
from .settings import CallerSettings, Sandbox
from .signal_relay import SIGNAL_RELAY, WatchingSignals

# macOS's frameworks don't survive a fork, so there each worker is a new interpreter.
FORK_IS_SAFE = sys.platform == "linux"
# How long a worker's death may take to be reported, after it has broken another rank's connection.
_DEATH_REPORT_SECONDS = 2.0
# How long the workers get for their threads and `atexit` functions, once all ranks have finished.
_EXIT_SECONDS = 60.0
# How long the other ranks get to finish, once one has exited with an error code.
_ERROR_EXIT_SECONDS = 10.0
_DEBUGGER_TICK_SECONDS = 0.1
_MAX_RANKS_TO_LOCATE = 8

# What the fork server imports for this launch and all later ones, besides the backend's own modules.
_extra_imports: set[str] = set()


class _RunningRank(NamedTuple):
    process_index: int
    thread_id: int
    connection: Connection


class Supervisor:
    """One launch, on this node."""

    def __init__(
        self, job: Job, plan: LaunchPlan, backend: Backend, seed: int, timeout: float, sandbox: Sandbox | None
    ) -> None:
        self._job = job
        self._plan = plan
        self._backend_label = plan.label or backend.label()
        self._backend_name = backend.name
        self._seed = seed
        self._timeout = timeout
        self._sandbox = sandbox
        self._cleanup = contextlib.ExitStack()
        self._debugger = DebuggerPrompts()
        # The device's runtime may decide how many ranks there are, so that is learned from the first one to start.
        self._first_rank: RankInfo | None = None
        self._coordinator: Coordinator | None = None
        self._running_ranks: dict[int, _RunningRank] = {}
        self._pickled_results: dict[int, bytes] = {}  # By rank.
        self._rank_exits: list[RankExited] = []  # Ranks that ended the program, by `sys.exit` or for a signal.
        self._failures: list[Failure] = []
        self._worker_exits: list[WorkerExited] = []  # Processes that are gone. Before the end, that is a death.

    def run(self) -> list[Any] | BaseException:
        """Return the results, or the error for `spawn` to raise. Raising it here would add frames to its traceback."""
        with self._cleanup:
            self._cleanup.enter_context(SIGNAL_RELAY.serve_launch())
            self._requests = self._cleanup.enter_context(contextlib.closing(RequestServer()))
            self._cleanup.callback(self._handle_last_log_records)
            self._start_workers()
            while not (self._is_over() or self._rank_exits):
                self._handle_events(timeout=None)
            if self._rank_exits or not self._have_all_finished():
                error = self._exit_like(self._rank_exits[0]) if self._rank_exits else self._find_root_cause()
                self._wait_for_background_writes()
                return error
            self._let_workers_exit()
        assert self._first_rank is not None
        if self._first_rank.is_single_node:
            # Each pickle is dropped as it is read, since results can be large.
            ranks = range(self._first_rank.world_size)
            return [self._job.loads_from_rank(self._pickled_results.pop(rank)) for rank in ranks]
        # On several nodes, each rank has gathered all the results.
        results: list[Any] = self._job.loads_from_rank(self._pickled_results[self._first_rank.rank])
        return results

    def _have_all_finished(self) -> bool:
        num_finished = len(self._pickled_results) + len(self._rank_exits)
        return self._first_rank is not None and num_finished == self._first_rank.local_world_size

    def _is_over(self) -> bool:
        return bool(self._failures or self._worker_exits) or self._have_all_finished()

    def _exit_like(self, first: RankExited) -> BaseException:
        """Let the other ranks come to their own end, and return the `SystemExit` that ends the program."""
        # A signal stops all ranks in the same call, so none is left running for good.
        deadline = time.monotonic() + (math.inf if first.was_stopped_by_signal else _ERROR_EXIT_SECONDS)
        while not self._is_over() and time.monotonic() < deadline:
            self._handle_events(timeout=0.1)
        for failure in self._failures:
            if not failure.may_be_a_consequence and failure.type_name != MismatchError.__name__:
                return self._rebuild_exception(failure)
        if self._have_all_finished():
            self._let_workers_exit()
        elif not first.was_stopped_by_signal:
            print(f"devshim: rank {first.rank} exited with {first.code!r}, so the others were stopped", file=sys.stderr)
        if not first.was_stopped_by_signal:
            return SystemExit(first.code)
        SIGNAL_RELAY.keep_until_exit()
        return StoppedBySignal()

    def _wait_for_background_writes(self) -> None:
        """A checkpoint that a healthy rank is still writing is the one to resume from, so let it finish."""

        def is_writing(rank: int, running: _RunningRank) -> bool:
            is_alive = all(exited.process_index != running.process_index for exited in self._worker_exits)
            return is_alive and self._workers.folder.background_marker(rank).exists()

        deadline = time.monotonic() + self._timeout
        while any(is_writing(*entry) for entry in self._running_ranks.items()) and time.monotonic() < deadline:
            self._handle_events(timeout=0.05)

    def _start_workers(self) -> None:
        settings = CallerSettings.capture(self._plan.num_processes)
        temporary_folder = tempfile.gettempdir()
        if self._sandbox is not None:
            settings = dataclasses.replace(settings, working_folder=self._sandbox.working_folder)
            temporary_folder = self._sandbox.shared_folder
        setup = WorkerSetup(
            self._plan,
            self._backend_name,
            self._seed,
            self._timeout,
            self._job.layout,
            settings,
            LogSettings.capture(),
            self._requests.address,
        )
        self._relays = [
            self._cleanup.enter_context(contextlib.closing(OutputRelay(stream))) for stream in (sys.stdout, sys.stderr)
        ]
        if "torch._dynamo" in sys.modules or self._job.may_use_optimizer:
            preload("torch._dynamo")
        near_end, far_end = Pipe()
        self._reaper_pipe = self._cleanup.enter_context(near_end)
        with far_end:
            stdout, stderr = (relay.write_descriptor for relay in self._relays)
            descriptors = reaper.Descriptors(far_end.fileno(), self._job.file.fileno(), stdout, stderr)
            fork_server.start_reaper(self._plan, sorted(_extra_imports), descriptors)
        self._cleanup.callback(self._kill_workers)
        use_new_interpreters = self._plan.needs_new_interpreters or not FORK_IS_SAFE
        environments = self._worker_environments()
        self._reaper_pipe.send(
            StartWorkers(pickle.dumps(setup), environments, temporary_folder, use_new_interpreters, self._sandbox)
        )
        self._workers: WorkersStarted = self._receive_from_reaper()

    def _worker_environments(self) -> list[dict[str, str]]:
        environment = fork_server.worker_environment(self._plan) | (self._sandbox.variables if self._sandbox else {})
        count = self._plan.num_processes
        if self._plan.uses_replicas:  # The device's runtime has yet to number the ranks.
            return [environment] * count
        return [environment | RankInfo(index, count, index, count).as_variables() for index in range(count)]

    def _handle_events(self, timeout: float | None) -> None:
        """Wait for output, for a message from a rank, or for a worker's exit."""
        if self._debugger.is_in_use:  # The turn passes to another rank when its time is up.
            timeout = _DEBUGGER_TICK_SECONDS if timeout is None else min(timeout, _DEBUGGER_TICK_SECONDS)
        sources: list[Any] = [*self._relays, *self._requests.sources(), self._reaper_pipe]
        source: Any
        for source in wait(sources, timeout):
            if isinstance(source, OutputRelay):
                source.forward()
            elif source is self._reaper_pipe:
                self._worker_exits.append(self._receive_from_reaper())
            else:
                self._handle_request(source, self._requests.receive(source))
        self._serve_debugger()

    def _handle_request(self, connection: Connection, request: object) -> None:
        if isinstance(request, RankStarted):
            self._handle_rank_started(connection, request)
        elif isinstance(request, RankFinished):
            self._pickled_results[request.rank] = request.pickled_result
            if request.imported_dynamo:
                preload("torch._dynamo")
        elif isinstance(request, RankExited):
            self._rank_exits.append(request)
        elif isinstance(request, Failure):
            self._failures.append(request)
        elif isinstance(request, ForwardedRecord):
            self._handle_log_record(request)
        elif isinstance(request, ReadCommand | Resumed):
            self._debugger.receive(connection, request)
        elif isinstance(request, WatchingSignals):
            SIGNAL_RELAY.add_worker(request.pid)
            send_to_worker(connection, None)

    def _handle_last_log_records(self) -> None:
        for request in self._requests.unread_requests():
            if isinstance(request, ForwardedRecord):
                self._handle_log_record(request)

    def _handle_log_record(self, record: ForwardedRecord) -> None:
        if self._sandbox is None:  # The caller's handlers write outside a sandbox.
            record.handle()

    def _rebuild_exception(self, failure: Failure, remark: str = "") -> BaseException:
        # Unpickling a class of the user's could import its module here, outside a sandbox.
        loads = self._job.loads_from_rank if self._sandbox is None else loads_without_importing
        return failure.to_exception(loads, remark)

    def _serve_debugger(self) -> None:
        is_debugging = self._debugger.is_in_use and not self._is_over()
        if self._coordinator is not None:
            self._coordinator.is_clock_stopped = is_debugging
        if is_debugging:
            for relay in self._relays:  # What a rank printed before it stopped comes before the prompt.
                relay.forward()
            self._debugger.prompt_if_due()

    def _receive_from_reaper(self) -> Any:
        try:
            return self._reaper_pipe.recv()
        except (EOFError, OSError):
            raise RankError(
                "The ranks' parent process could not start them, or was killed. "
                "Check the limits on memory and processes (ulimit -a), and run it again."
            ) from None

    def _handle_rank_started(self, connection: Connection, started: RankStarted) -> None:
        rank_info = started.rank_info
        self._running_ranks[rank_info.rank] = _RunningRank(started.process_index, started.thread_id, connection)
        if self._first_rank is None:
            self._first_rank = rank_info
            if rank_info.is_single_node:  # On several nodes, rank 0 prints the line and runs the coordinator.
                print_launch_line(rank_info.world_size, self._backend_label)
                if rank_info.world_size > 1:
                    self._start_coordinator(rank_info.world_size)
        send_to_worker(connection, self._coordinator.address if self._coordinator else None)

    def _start_coordinator(self, world_size: int) -> None:
        self._coordinator = Coordinator(world_size, self._locate_ranks)
        self._cleanup.callback(self._coordinator.close)
        self._cleanup.callback(self._kill_workers)  # This runs first, or the ranks would report the lost connection.

    def _locate_ranks(self, ranks: list[int]) -> list[str]:
        assert self._first_rank is not None
        ranks_per_process = self._first_rank.world_size // self._plan.num_processes
        sentences = []
        for rank in ranks[:_MAX_RANKS_TO_LOCATE]:
            # A rank can be stuck before it has said which thread it is.
            process_index, thread_id, _ = self._running_ranks.get(rank, (rank // ranks_per_process, None, None))
            pid = self._workers.pids[process_index]
            sentences.append(diagnostics.locate_rank(rank, pid, thread_id, self._workers.folder.stacks(process_index)))
        return sentences

    def _find_root_cause(self) -> BaseException:
        """Choose the error to report. A rank that dies breaks the others' connections, and they may say so first."""
        deadline = time.monotonic() + _DEATH_REPORT_SECONDS
        self._handle_events(timeout=0)
        while not self._worker_exits and time.monotonic() < deadline:
            for failure in self._failures:
                if not failure.may_be_a_consequence:
                    return self._rebuild_exception(failure)
            self._handle_events(timeout=0.1)
        if self._worker_exits:
            return self._explain_exit(self._worker_exits[0])
        failure = min(self._failures, key=lambda failure: failure.may_be_a_consequence)
        remark = ""
        if failure.may_be_a_consequence and self._pickled_results:
            remark = f" By then, {format_ranks(self._pickled_results)} had finished: is the data uneven?"
        return self._rebuild_exception(failure, remark)

    def _explain_exit(self, exited: WorkerExited) -> RankError:
        index = exited.process_index
        ranks = [rank for rank, running in self._running_ranks.items() if running.process_index == index] or [index]
        who = f"The process of {format_ranks(ranks)}" if len(ranks) > 1 else f"Rank {ranks[0]}"
        return diagnostics.explain_exit(who, exited, self._workers.folder.stacks(index), self._workers.pids)

    def _let_workers_exit(self) -> None:
        for running in self._running_ranks.values():
            send_to_worker(running.connection, None)
        deadline = time.monotonic() + _EXIT_SECONDS
        while len(self._worker_exits) < self._plan.num_processes and time.monotonic() < deadline:
            self._handle_events(timeout=1)
        if len(self._worker_exits) < self._plan.num_processes:
            print(
                f"devshim: a rank's threads or atexit functions still ran {_EXIT_SECONDS:g} s after its end, and were "
                "stopped. Wait for that work before the function or the script ends.",
                file=sys.stderr,
            )

    def _kill_workers(self) -> None:
        """Tell the reaper to kill every descendant, and wait until it has done so and exited."""
        with log_and_ignore("reach the reaper, which may have exited already", OSError):
            self._reaper_pipe.send(None)
        try:
            while True:
                self._reaper_pipe.recv_bytes()
        except (EOFError, OSError):  # It has exited.
            return


def preload(module: str) -> None:
    """Have the fork server import a slow module once, for all later ranks. Every optimizer imports `torch._dynamo`."""
    if torch.accelerator.device_count() == 0:  # With a GPU, the import might start CUDA, which forbids forking.
        _extra_imports.add(module)
