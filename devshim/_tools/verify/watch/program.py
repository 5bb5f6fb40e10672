"""Runs the user's program on one rank, with every watcher in place, until it ends or has taken enough steps."""

import contextlib
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...._backends import full_precision
from ...._launch import spawn
from ...._launch.job import Job, load_job
from ...._launch.settings import CallerSettings
from ...._runtime import Call, current_context, use_context
from ...._runtime.hooks import TOOL_HOOKS
from ...._runtime.world import solo
from ...._utils import compat
from ...._utils.frames import is_user_file
from ..events import Ended, Fact
from ..plan import RunPlan
from ..sandbox import Sandbox
from .checkpoints import CheckpointWatcher
from .data import DataWatcher
from .draws import DrawSteering
from .files import FileWatcher
from .journal import Enough, Journal, call_before
from .mode import VerifyMode, turn_off_autocast
from .output import OutputWatcher
from .updates import UpdateWatcher

# Importing one of these can take longer than a run's steps. It writes nothing, so it is safe outside the sandbox.
_SLOW_IMPORTS = ("pandas", "scipy.stats", "sklearn", "torchvision")
_END_CALL = Call("the end of the program")
_SPAWN_CALL = Call("the program's own spawn()")


def watch_program(rank: int, plan: RunPlan, sandbox: Sandbox, fn: Callable[..., Any], args: Sequence[Any]) -> None:
    journal = Journal(plan, current_context())
    draws = DrawSteering(journal)
    checkpoints, files = CheckpointWatcher(journal, sandbox), FileWatcher(journal, sandbox)
    updates = UpdateWatcher(journal, checkpoints, files)
    for watcher in (
        OutputWatcher(journal),
        DataWatcher(journal, draws, updates.note_batch),
        checkpoints,
        updates,
        draws,
    ):
        watcher.install()
    call_before(torch, "compile", lambda *_, **__: journal.observe(Fact.COMPILE))
    if not journal.is_natural:
        turn_off_autocast(journal)
    if plan.seconds_without_progress is not None:
        arguments = (journal, threading.get_ident(), plan.seconds_without_progress)
        threading.Thread(target=_end_if_stuck, args=arguments, daemon=True).start()

    was_stopped = False
    try:
        # Compiled code would hide its calls from the mode.
        with full_precision(), torch.compiler.set_stance("force_eager"), VerifyMode(journal, updates, draws):
            _OwnSpawn(journal).run(fn, args)
    except Enough:
        was_stopped = True
    except SystemExit as system_exit:
        if system_exit.code not in (None, 0):
            raise
    finally:
        draws.close()
    journal.note_progress()
    checkpoints.copy_if_due()
    if not was_stopped:  # Another rank may still be writing.
        journal.context.channel.barrier(_END_CALL)
    journal.is_over = True
    files.record_contents()
    imported = [
        name for name in _SLOW_IMPORTS if "-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")
    ]
    journal.write(Ended(was_stopped, journal.longest_pause, updates.idle_optimizers, imported))
    journal.is_closed = True


class _OwnSpawn:
    """Runs a `spawn` that the program calls on this run's ranks, whatever number and backend it asks for.

    `python script.py` runs the code around that call once, so here rank 0 alone runs it, as a world of one. The other
    ranks wait to be sent the function.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._context = journal.context
        self._has_waiting_ranks = journal.plan.calls_spawn and journal.context.world_size > 1
        self._job_file = journal.plan.folder / "job"

    def run(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        if self._has_waiting_ranks and self._context.rank != 0:
            self._serve()
            return
        TOOL_HOOKS.spawn = self._spawn
        with solo() if self._has_waiting_ranks else contextlib.nullcontext():
            fn(self._context.rank, *args)
        if self._has_waiting_ranks:
            self._context.channel.broadcast(_SPAWN_CALL, None)

    def _serve(self) -> None:
        while (message := self._context.channel.broadcast(_SPAWN_CALL, None)) is not None:
            layout, settings = message
            settings.apply()
            with self._job_file.open("rb") as file:
                job = load_job(file.fileno(), layout)
            self._spawn_in_place(job.fn, job.args)

    def _spawn(self, fn: Callable[..., Any], args: Sequence[Any], sharded: bool) -> list[Any]:
        self._journal.observe(Fact.SPAWN)
        if sharded:
            self._journal.observe(Fact.SHARDED_SPAWN)
        if self._has_waiting_ranks:
            self._job_file.unlink(missing_ok=True)  # The ranks may still have the last one mapped.
            with Job(fn, args) as job, self._job_file.open("wb") as file:
                job.file.seek(0)
                shutil.copyfileobj(job.file, file)
            self._context.channel.broadcast(_SPAWN_CALL, (job.layout, CallerSettings.capture(1)))
        TOOL_HOOKS.spawn = None
        try:
            with use_context(self._context):
                return self._spawn_in_place(fn, args, sharded)
        finally:
            TOOL_HOOKS.spawn = self._spawn

    def _spawn_in_place(self, fn: Callable[..., Any], args: Sequence[Any], sharded: bool = False) -> list[Any]:
        return spawn(fn, args, timeout=self._context.timeout, sharded=sharded)


def _end_if_stuck(journal: Journal, thread_id: int, seconds: float) -> None:
    """If ranks wait for a late one, they time out first and name it. This is for a hang that nobody waits for."""
    while time.monotonic() - journal.last_progress < 1.5 * seconds:
        time.sleep(0.2)
    if journal.is_over:
        return
    stack = traceback.extract_stack(compat.frame_of_thread(thread_id))
    frame = next((frame for frame in reversed(stack) if is_user_file(frame.filename)), stack[-1])
    journal.observe(Fact.STUCK, f"{frame.filename}:{frame.lineno}")
    time.sleep(1)  # The other ranks get to say where they are.
    os._exit(1)
