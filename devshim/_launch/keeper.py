"""The parent of one launch's ranks. It outlives a killed caller just long enough to end them all."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import psutil

from . import rank

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# macOS's frameworks do not survive a fork.
FORK_IS_SAFE = sys.platform == "linux"


class Exit(NamedTuple):
    process: int
    code: int  # a signal's is negative
    peak_bytes: int


def python_command(module: str, function: str, *arguments: object) -> list[str]:
    """Runs one of devshim's functions in a new interpreter like this one."""
    path = [str(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!r}; from {module} import {function} as _; _(*{arguments!r})"
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *(flag for flag in flags if flag != "-i"), "-c", code]


def keep(descriptors: list[int], set_on_import: dict[str, str]) -> None:
    """Starts a process for each control socket, and reports their ends until the caller lets go of its lifeline."""
    lifeline, (job, stdout, stderr, *controls) = Connection(descriptors[0]), descriptors[1:]
    environments, temporary, forks = lifeline.recv()
    folder = tempfile.mkdtemp(prefix="devshim-", dir=temporary)
    pids: list[int] = []
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a dead rank's workers become this process's children
        for process, control in enumerate(controls):
            pids.append(os.fork())
            if pids[-1] == 0:
                os.dup2(stdout, 1)
                os.dup2(stderr, 2)
                for other in {descriptors[0], stdout, stderr, *controls} - {control}:
                    os.close(other)
                _become_rank(environments[process] | set_on_import, forks, process, control, job, folder)
        for descriptor in descriptors[1:]:
            os.close(descriptor)
        lifeline.send((folder, pids))
        _report_exits(lifeline, pids)
    finally:
        _end_descendants(pids)
        shutil.rmtree(folder, ignore_errors=True)


def _become_rank(environment: dict[str, str], forks: bool, process: int, control: int, job: int, folder: str) -> None:
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.environ.clear()
        os.environ.update(environment)
        if not forks:
            os.set_inheritable(control, True)
            os.set_inheritable(job, True)
            os.execv(sys.executable, python_command(rank.__name__, "main", process, control, job, folder))
        rank.main(process, control, job, folder)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _report_exits(lifeline: Connection, pids: list[int]) -> None:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process, and the ranks' ends count
    while True:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if pid in pids:
                    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                    lifeline.send(Exit(pids.index(pid), os.waitstatus_to_exitcode(status), peak))
        if lifeline in wait([lifeline, woken]):
            return
        os.read(woken, 1024)


def _end_descendants(pids: list[int]) -> None:
    # Stopped first, so that no rank lives to complain of another's broken connection.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(OSError):
                os.killpg(pid, number)
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in psutil.Process().children():  # those that left their rank's group
                    with contextlib.suppress(psutil.Error):
                        child.kill()
                os.wait()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
