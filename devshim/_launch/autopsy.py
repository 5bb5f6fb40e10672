"""Says why a rank died, and where a rank is."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import psutil

from .._errors import RankError
from .._frames import is_user_file
from .keeper import Exit
from .rank import WHERE_SIGNAL

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _user_line(stacks: str, thread: int | None) -> str | None:
    """The innermost user frame in faulthandler's output: of `thread`, else of the thread that crashed."""
    blocks = re.split(r"^(?=Thread 0x|Current thread 0x)", stacks, flags=re.MULTILINE)
    wanted = "Current thread" if thread is None else f"{thread:x} "
    for block in sorted(blocks, key=lambda block: wanted not in block.partition("\n")[0]):
        for file, line, name in _FRAME.findall(block):
            if is_user_file(file) and file != "<string>":
                return f"{file.encode().decode('unicode_escape')}:{line}, in {name}"
    return None


def where(rank: int, pid: int, thread: int | None, stacks: Path) -> str:
    """Works whatever the rank is doing: the signal's handler needs neither Python nor its lock."""
    with contextlib.suppress(OSError, psutil.Error):
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            return f"Rank {rank} (process {pid}) is stopped by a signal or a debugger."
        stacks.write_text("")
        os.kill(pid, WHERE_SIGNAL)
        seen = ""
        for _ in range(100):
            time.sleep(0.02)
            before, seen = seen, stacks.read_text()
            if seen and seen == before and (line := _user_line(seen, thread)):
                return f"Rank {rank} is at {line}."
    return f"Rank {rank} (process {pid}) does not say where it is."


def death(who: str, exit_: Exit, stacks: Path, pids: list[int]) -> RankError:
    if exit_.code >= 0:
        return RankError(
            f"{who} exited early, with exit code {exit_.code}. Look for an os._exit(), or a native library's "
            "message above. To end a rank, return from the function or raise an exception."
        )
    number = -exit_.code
    name = signal.Signals(number).name if number in set(signal.Signals) else "a signal"
    killed = f"{who} was killed by {name} (signal {number})"
    if number == signal.SIGKILL:
        return RankError(f"{killed}, most likely for lack of memory. {_memory(exit_, pids)}")
    if crash := stacks.read_text().partition("Fatal Python error")[2] if stacks.exists() else "":
        line = _user_line(crash, None)
        return RankError(
            f"{killed}, a crash in native code. "
            + (f"Its last Python line was {line}. " if line else "")
            + "Look for the library's own message above, and run a few steps in `with devshim.check():`."
        )
    return RankError(f"{killed}, from outside. To carry on after a time limit, use save(every=) and load(into=).")


def _memory(exit_: Exit, pids: list[int]) -> str:
    total, others = psutil.virtual_memory().total, 0
    for limit in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            others += psutil.Process(pid).memory_info().rss
    return (
        f"It peaked at {exit_.peak_bytes / 2**30:.1f} GiB, the other ranks hold {others / 2**30:.1f} GiB, and this "
        f"machine allows {total / 2**30:.1f} GiB. Use a smaller batch_size, fewer loader workers or fewer ranks, "
        "and pass data in spawn()'s args, where the ranks share one copy."
    )
