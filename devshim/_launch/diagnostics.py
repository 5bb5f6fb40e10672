"""Says why a worker died, and where a stuck rank is."""

import os
import re
import signal
import time
from pathlib import Path

import psutil

from .._utils.errors import RankError
from .._utils.frames import is_user_file
from .._utils.log import log_and_ignore
from .messages import DUMP_STACKS_SIGNAL, WorkerExited

# faulthandler's output has a heading for each thread, and then a line for each frame, innermost first.
_THREAD_HEADING = re.compile(r"^(?=Thread 0x|Current thread 0x)", re.MULTILINE)
_FRAME_LINE = re.compile(r'File "(.*)", line (\d+) in (.*)')
_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_GIB = 2**30


def locate_rank(rank: int, pid: int, thread_id: int | None, stack_file: Path) -> str:
    """Return a sentence on where a rank is. This works whatever it is doing, since faulthandler needs no GIL."""
    with log_and_ignore("ask a rank where it is", OSError, psutil.Error):
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            return f"Rank {rank} (process {pid}) is stopped by a signal or a debugger."
        stack_file.write_text("")
        os.kill(pid, DUMP_STACKS_SIGNAL)
        previous_dump = ""
        for _ in range(100):
            time.sleep(0.02)
            dump = stack_file.read_text()
            is_complete = dump and dump == previous_dump
            if is_complete and (line := _find_user_line(dump, thread_id)):
                return f"Rank {rank} is at {line}."
            previous_dump = dump
    return f"Rank {rank} (process {pid}) does not say where it is."


def explain_exit(who: str, exited: WorkerExited, stack_file: Path, worker_pids: list[int]) -> RankError:
    """Return the error for a worker that ended before its ranks had finished. `who` names it, as in "Rank 1"."""
    if exited.exit_code >= 0:
        return RankError(
            f"{who} exited early, with exit code {exited.exit_code}. Look for an os._exit(), or a native library's "
            "message above. To end a rank, return from the function or raise an exception."
        )
    number = -exited.exit_code
    name = signal.Signals(number).name if number in set(signal.Signals) else "a signal"
    killed = f"{who} was killed by {name} (signal {number})"
    if number == signal.SIGKILL:
        return RankError(f"{killed}, most likely for lack of memory. {_describe_memory(exited, worker_pids)}")
    dump = stack_file.read_text() if stack_file.exists() else ""
    if crash_dump := dump.partition("Fatal Python error")[2]:
        line = _find_user_line(crash_dump, None)
        location = f"Its last Python line was {line}. " if line else ""
        return RankError(
            f"{killed}, a crash in native code. {location}"
            "Look for the library's own message above, and run a few steps in `with devshim.check():`."
        )
    return RankError(f"{killed}, from outside. To carry on after a time limit, use save(every=) and load(into=).")


def _find_user_line(dump: str, thread_id: int | None) -> str | None:
    """Return the innermost user frame of this thread, or of the one that crashed. Failing that, of any other."""
    wanted_heading = "Current thread" if thread_id is None else f"{thread_id:x} "
    stacks = sorted(_THREAD_HEADING.split(dump), key=lambda stack: wanted_heading not in stack.partition("\n")[0])
    for stack in stacks:
        for filename, line_number, function_name in _FRAME_LINE.findall(stack):
            if is_user_file(filename) and filename != "<string>":
                unescaped = filename.encode().decode("unicode_escape")  # faulthandler writes only ASCII.
                return f"{unescaped}:{line_number}, in {function_name}"
    return None


def _describe_memory(exited: WorkerExited, worker_pids: list[int]) -> str:
    limit = psutil.virtual_memory().total
    for limit_file in _CGROUP_MEMORY_LIMITS:
        with log_and_ignore("read a container's memory limit", OSError, ValueError):
            limit = min(limit, int(Path(limit_file).read_text()))
    held_by_others = 0
    for pid in worker_pids:
        with log_and_ignore("read a worker's memory", psutil.Error):
            held_by_others += psutil.Process(pid).memory_info().rss
    return (
        f"It peaked at {exited.peak_memory_bytes / _GIB:.1f} GiB, the other ranks hold {held_by_others / _GIB:.1f} "
        f"GiB, and this machine allows {limit / _GIB:.1f} GiB. Use a smaller batch_size, fewer loader workers or "
        "fewer ranks, and pass data in spawn()'s args, where the ranks share one copy."
    )
