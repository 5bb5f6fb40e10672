"""The reaper: the parent of one launch's workers. It outlives a killed caller just long enough to end them all.

It holds one end of `parent_pipe`, and the supervisor holds the other. When the supervisor writes to it, or the
caller dies and so closes it, the reaper kills every descendant and removes the launch's folder.
"""

import ctypes
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from .._runtime.loader_workers import STOP_SIGNALS
from .._utils import compat
from .._utils.log import log_and_ignore
from . import worker
from .messages import LaunchFolder, StartWorkers, WorkerExited, WorkersStarted

# Options of Linux's prctl().
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Descriptors(NamedTuple):
    """The files that the supervisor hands to the reaper."""

    parent_pipe: int
    job: int
    stdout: int
    stderr: int


def python_command(function: Callable[..., object], *arguments: object) -> list[str]:
    """Return a command that calls one of devshim's functions in a new interpreter like this one."""
    sys_path = [str(entry) for entry in sys.path]
    code = (
        f"import sys; sys.path[:] = {sys_path!r}; "
        f"from {function.__module__} import {function.__name__} as _; _(*{arguments!r})"
    )
    flags = [flag for flag in compat.interpreter_flags() if flag != "-i"]
    return [sys.executable, *flags, "-c", code]


def main(descriptors: Descriptors, variables_set_on_import: dict[str, str]) -> None:
    """Start the workers, and report their exits until the launch is over."""
    # A job scheduler signals every process. The reaper must stay to report how the workers ended.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    parent_pipe = Connection(descriptors.parent_pipe)
    request: StartWorkers = parent_pipe.recv()
    folder = LaunchFolder(Path(tempfile.mkdtemp(prefix="devshim-", dir=request.temporary_folder)))
    pids: list[int] = []
    try:
        folder.setup.write_bytes(request.pickled_setup)
        if request.sandbox is not None:
            request.sandbox.enter()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The fork server ignores it, which discards exit codes.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A dead worker's children become this process's.
        for process_index, environment in enumerate(request.environments):
            pid = os.fork()
            if pid == 0:
                environment = environment | variables_set_on_import
                _become_worker(process_index, descriptors, environment, folder, request.use_new_interpreters)
            pids.append(pid)
        for descriptor in (descriptors.job, descriptors.stdout, descriptors.stderr):
            os.close(descriptor)
        parent_pipe.send(WorkersStarted(folder, pids))
        _report_exits(parent_pipe, pids)
    finally:
        _kill_descendants(pids)
        shutil.rmtree(folder.path, ignore_errors=True)


def _become_worker(
    process_index: int,
    descriptors: Descriptors,
    environment: dict[str, str],
    folder: LaunchFolder,
    use_new_interpreter: bool,
) -> None:
    """Run in a newly forked process, and never return."""
    try:
        os.dup2(descriptors.stdout, 1)
        os.dup2(descriptors.stderr, 2)
        for descriptor in (descriptors.parent_pipe, descriptors.stdout, descriptors.stderr):
            os.close(descriptor)
        os.setpgid(0, 0)  # One signal then reaches this worker and its DataLoader workers.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.environ.clear()
        os.environ.update(environment)
        arguments = (process_index, descriptors.job, str(folder.path))
        if use_new_interpreter:
            os.set_inheritable(descriptors.job, True)
            os.execv(sys.executable, python_command(worker.main, *arguments))
        worker.main(*arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _report_exits(parent_pipe: Connection, pids: list[int]) -> None:
    # Each signal writes to this pipe, so that one `wait` covers both a child's exit and the supervisor's message.
    signal_reader, signal_writer = os.pipe()
    os.set_blocking(signal_writer, False)
    signal.set_wakeup_fd(signal_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        with log_and_ignore("find another child to wait for", ChildProcessError):
            _report_finished_children(parent_pipe, pids)
        if parent_pipe in wait([parent_pipe, signal_reader]):
            return
        os.read(signal_reader, 1024)


def _report_finished_children(parent_pipe: Connection, pids: list[int]) -> None:
    while True:
        pid, status, usage = os.wait4(-1, os.WNOHANG)
        if pid == 0:
            return
        if pid in pids:
            peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            parent_pipe.send(WorkerExited(pids.index(pid), os.waitstatus_to_exitcode(status), peak_bytes))


def _kill_descendants(pids: list[int]) -> None:
    # All are stopped first, so that no rank lives to complain of another's broken connection.
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with log_and_ignore("signal a worker's process group", OSError):
                os.killpg(pid, signal_number)
    try:
        while True:
            finished_pid, _ = os.waitpid(-1, os.WNOHANG)
            if finished_pid == 0:  # A child is still alive. It may have left its worker's process group.
                for child in psutil.Process().children():
                    with log_and_ignore("kill a child", psutil.Error):
                        child.kill()
                os.wait()
    except ChildProcessError:  # No child is left.
        return


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
