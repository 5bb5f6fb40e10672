"""The caller's side of a launch: it starts the ranks, passes on their output, and decides how the launch ended."""

import codecs
import contextlib
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, TextIO

import torch

from .._agreement import Hub, name_ranks
from .._backends import Backend, Plan
from .._errors import RankError
from . import autopsy, keeper, server
from .failure import Failure
from .job import Job
from .rank import Finished, Started, announce, stack_file
from .setup import Setup

# How long a death may take to be reported, after it has broken another rank's connection.
_CAUSE_SECONDS = 2.0
# How long ranks that have all finished get for their atexit functions and threads.
_EXIT_SECONDS = 60.0
_slow_imports: set[str] = set()


def _preload_dynamo() -> None:
    """Every optimizer imports it, which takes seconds. Where ranks need it, the server does that once for all."""
    if not torch.accelerator.device_count():  # it might start CUDA
        _slow_imports.add("torch._dynamo")


class _Relay:
    """A notebook and pytest only see what is written to `sys.stdout`. A terminal is handed over as it is."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")("replace")
        self._source, self.sink = os.pipe()
        self._kept_open = os.dup(self.sink)  # so that the pipe is only ever readable for output
        os.set_blocking(self._source, False)
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
            if stream and stream.isatty():
                os.dup2(stream.fileno(), self.sink)

    def fileno(self) -> int:
        return self._source

    def pass_on(self) -> None:
        with contextlib.suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self._source, 1 << 20))
            if self._stream is not None:
                self._stream.write(text)
                self._stream.flush()

    def close(self) -> None:
        try:
            self.pass_on()
        finally:
            for descriptor in (self._source, self.sink, self._kept_open):
                os.close(descriptor)


class Supervisor:
    def __init__(self, job: Job, plan: Plan, backend: Backend, seed: int, timeout: float) -> None:
        cores = torch.get_num_threads()
        threads = cores if "OMP_NUM_THREADS" in os.environ else max(cores // plan.processes, 1)
        self._job, self._plan, self._label = job, plan, backend.label()
        self._setup = Setup(plan, backend.name, seed, timeout, job.spans, threads)
        self._stack = contextlib.ExitStack()
        self._ranks: dict[int, tuple[int, Started]] = {}  # with each one's process
        self._results: dict[int, bytes] = {}
        self._failures: list[Failure] = []
        self._exits: list[keeper.Exit] = []

    def run(self) -> list[Any] | BaseException:
        """The results, or the error for `spawn` to raise: no frame of this class belongs in its traceback."""
        with self._stack:
            self._start()
            while not (self._failures or self._exits or self._has_all(self._results)):
                self._listen(None)
            if not self._has_all(self._results):
                return self._cause()
            self._release()
        seat = next(iter(self._ranks.values()))[1].seat
        if not seat.is_one_host:  # on several hosts, each rank has fetched every result
            return self._job.loads(self._results[seat.rank])  # type: ignore[no-any-return]
        return [self._job.loads(self._results.pop(rank)) for rank in range(seat.size)]

    def _has_all(self, by_rank: dict[int, Any]) -> bool:
        return any(len(by_rank) == started.seat.local_size for _, started in self._ranks.values())

    def _start(self) -> None:
        stack = self._stack
        self._relays = [stack.enter_context(contextlib.closing(_Relay(stream))) for stream in (sys.stdout, sys.stderr)]
        with contextlib.ExitStack() as handed_over:
            pairs = [Pipe() for _ in range(self._plan.processes + 1)]
            self._lifeline, *self._controls = (stack.enter_context(ours) for ours, _ in pairs)
            lifeline, *controls = (handed_over.enter_context(theirs).fileno() for _, theirs in pairs)
            outputs = [relay.sink for relay in self._relays]
            if "torch._dynamo" in sys.modules or self._job.mentions_optimizers:
                _preload_dynamo()
            server.start_keeper(
                self._plan, sorted(_slow_imports), [lifeline, self._job.file.fileno(), *outputs, *controls]
            )
        stack.callback(self._end_ranks)
        forks = keeper.FORK_IS_SAFE and not self._plan.like_torchrun
        self._lifeline.send((self._environments(), tempfile.gettempdir(), forks))
        self._folder, self._pids = self._hear_keeper()
        self._open = list(self._controls)
        for control in self._controls:
            with contextlib.suppress(OSError):  # its death is the keeper's to report
                control.send(self._setup)

    def _environments(self) -> list[dict[str, str]]:
        shared, count = server.environment_for(self._plan), self._plan.processes
        if not self._plan.like_torchrun:
            return [shared] * count
        shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
        return [shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(process)) for process in range(count)]

    def _hear_keeper(self) -> Any:
        try:
            return self._lifeline.recv()
        except (EOFError, OSError):
            raise RankError(
                "The ranks' parent process could not start them, or was killed. "
                "Check the limits on memory and processes (ulimit -a), and run it again."
            ) from None

    def _listen(self, timeout: float | None) -> None:
        sources: list[Any] = [*self._relays, *self._open, self._lifeline]
        ready: Any
        for ready in wait(sources, timeout):
            if isinstance(ready, _Relay):
                ready.pass_on()
            elif ready is self._lifeline:
                self._exits.append(self._hear_keeper())
            else:
                self._hear_rank(ready)

    def _hear_rank(self, control: Connection) -> None:
        try:
            message = control.recv()
        except (EOFError, OSError):
            self._open.remove(control)
            return
        if isinstance(message, Failure):
            self._failures.append(message)
        elif isinstance(message, Finished):
            self._results[message.rank] = message.result
            if message.imported_dynamo:
                _preload_dynamo()
        else:
            self._admit(control, message)

    def _admit(self, control: Connection, started: Started) -> None:
        seat, is_first = started.seat, not self._ranks
        self._ranks[seat.rank] = self._controls.index(control), started
        if is_first and seat.is_one_host:
            announce(seat.size, self._label)
        if seat.is_one_host and seat.size > 1:
            if is_first:
                self._hub = self._stack.enter_context(contextlib.closing(Hub(seat.size, locate=self._locate)))
                self._stack.callback(self._end_ranks)  # before the hub closes, or they would complain of that
            with contextlib.suppress(OSError):
                control.send(self._hub.address)

    def _stacks(self, process: int) -> Path:
        return Path(stack_file(self._folder, process))

    def _locate(self, ranks: list[int]) -> list[str]:
        lines = []
        for rank in ranks[:8]:
            process, started = self._ranks.get(rank, (rank * len(self._pids) // self._hub.size, None))
            lines.append(autopsy.where(rank, self._pids[process], started and started.thread, self._stacks(process)))
        return lines

    def _cause(self) -> BaseException:
        deadline = time.monotonic() + _CAUSE_SECONDS
        self._listen(0)
        while not self._exits and all(f.may_be_a_consequence for f in self._failures) and time.monotonic() < deadline:
            self._listen(0.1)
        failures = sorted(self._failures, key=lambda failure: failure.may_be_a_consequence)
        if self._exits:
            process = self._exits[0].process
            ranks = [rank for rank, (holder, _) in self._ranks.items() if holder == process] or [process]
            who = f"The process of {name_ranks(ranks)}" if len(ranks) > 1 else f"Rank {ranks[0]}"
            return autopsy.death(who, self._exits[0], self._stacks(process), self._pids)
        is_deserted = failures[0].may_be_a_consequence and self._results
        remark = f" By then, {name_ranks(self._results)} had finished: is the data uneven?" if is_deserted else ""
        return failures[0].rebuilt(self._job.loads, remark)

    def _release(self) -> None:
        for control in self._open:
            with contextlib.suppress(OSError):
                control.send(None)
        deadline = time.monotonic() + _EXIT_SECONDS
        while len(self._exits) < len(self._pids) and time.monotonic() < deadline:
            self._listen(1)

    def _end_ranks(self) -> None:
        """Returns when the keeper has ended every descendant, and itself."""
        with contextlib.suppress(OSError):
            self._lifeline.send(None)
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._lifeline.recv_bytes()
