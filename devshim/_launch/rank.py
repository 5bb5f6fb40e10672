"""A rank's life, in a process that `spawn` started or in one that was there already."""

import atexit
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _backends
from .._agreement import FINISHED, Call, SocketLink
from .._backends import Seat
from .._check import check
from .._pickling import dumps, explained
from .._random import seed_rank
from .._world import Session, among_replicas, entered, settle
from .failure import Failure
from .job import Task, dumps_for_caller
from .setup import Setup

# Asks a rank where it is. By default this signal is ignored, and programs hardly ever use it.
WHERE_SIGNAL = signal.SIGURG
_LINGER_SECONDS = 2.0
_LONGEST_SOCKET_FOLDER = 85  # a Unix socket's whole path has at most 103 bytes on macOS
# Imports and a device's start are slow and uneven, so a short timeout does not apply to them.
_START_SECONDS = 300.0


class Started(NamedTuple):
    seat: Seat
    thread: int


class Finished(NamedTuple):
    rank: int
    result: bytes
    imported_dynamo: bool


def stack_file(folder: str, process: int) -> str:
    return os.path.join(folder, f"stacks-{process}")


def announce(size: int, label: str) -> None:
    print(f"devshim: {size} rank{'s' * (size > 1)} on {label}", file=sys.stderr, flush=True)


def _call(session: Session, fn: Callable[..., Any], args: Sequence[Any], shared_seed: int) -> Any:
    seed_rank(shared_seed)
    if os.environ.get("DEVSHIM_CHECK", "").strip().lower() in ("", "0", "false", "no", "off"):
        return fn(session.rank, *args)
    with check():
        return fn(session.rank, *args)


def run_in_place(session: Session, fn: Callable[..., Any], args: Sequence[Any], own_seed: int) -> list[Any]:
    """For ranks that no one supervisor watches. Each gets every rank's result."""
    with entered(session):
        shared_seed = session.link.tell(Call("spawn()", (f"backend={session.backend.name!r}",)), own_seed)
        undo = session.backend.take_over(session.device, session.peers())
        if session.rank == 0:
            announce(session.size, session.backend.label())
        result = dumps(_call(session, fn, args, shared_seed), "The function's result")
        results = session.link.share(Call(FINISHED), result)
        undo()  # not after a failure, when it could wait for ranks that never come
    return [pickle.loads(result) for result in results]


class _Process:
    """One process: a rank, or several replica threads."""

    def __init__(self, control: Connection, job: int, folder: str) -> None:
        self._control, self._job, self._folder = control, job, folder
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self.setup: Setup = control.recv()

    def send(self, message: object) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        with self._sending:
            self._control.send(message)

    def _join(self, session: Session) -> SocketLink:
        self.send(Started(session.seat, threading.get_ident()))
        with self._receiving:
            link = SocketLink(self._control.recv(), session.rank, session.size)
        link.timeout = max(session.timeout, _START_SECONDS)
        link.meet(Call("the start of spawn()"))
        return link

    def run_rank(self, seat: Seat) -> None:
        setup, definitions = self.setup, []
        backend = _backends.named(setup.backend)
        store = functools.cache(lambda: dist.FileStore(os.path.join(self._folder, "store"), -1))
        session = Session(seat, backend, self._join, store) if seat.is_one_host else among_replicas(seat, backend)
        session.timeout = setup.timeout
        settle(session)
        try:
            device = session.device  # before the user's code: a backward pass on the CPU would break XLA's
            task = Task(self._job, setup.spans)
            definitions = task.definitions
            if seat.is_one_host and seat.size > 1:
                link = session.link
            else:
                self.send(Started(seat, threading.get_ident()))
            undo = backend.take_over(device, session.peers())
            if seat.is_one_host:
                result = _call(session, task.fn, task.args, setup.seed)
            else:
                result = run_in_place(session, task.fn, task.args, setup.seed)
            with explained("The function's result"):
                pickled = dumps_for_caller(result, definitions)
            self.send(Finished(seat.rank, pickled, "torch._dynamo" in sys.modules))
        except BaseException as error:
            self.fail(seat.rank, error, definitions)
        if seat.is_one_host and seat.size > 1 and isinstance(link, SocketLink):
            link.finish()
        # Others may be in the last collective. Any that wait longer, in torch's own, need the connection to break.
        if not self._control.poll(_LINGER_SECONDS):
            undo()
            self._control.poll(None)

    def fail(self, rank: int, error: BaseException, definitions: list[Any]) -> None:
        """Stays until it is ended, so that no other rank fails on a broken connection."""
        self.send(Failure.of(rank, error, lambda obj: dumps_for_caller(obj, definitions)))
        threading.Event().wait()


def main(index: int, control: int, job: int, folder: str) -> None:
    for stream in (1, 2):
        text = open(stream, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for name in (("stdout", "__stdout__"), ("stderr", "__stderr__"))[stream - 1]:
            setattr(sys, name, text)
    stacks = os.open(stack_file(folder, index), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(WHERE_SIGNAL, stacks)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    if len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER:
        # A killed loader worker can't remove a folder of its own for its socket. The keeper removes this one.
        multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
    process = _Process(Connection(control), job, folder)
    try:
        process.setup.apply()
        _backends.named(process.setup.backend).run(process.setup.plan, index, process.run_rank)
    except BaseException as error:
        process.fail(index, error, [])
    # What Python does at exit, but for the slow teardown of every module.
    with contextlib.suppress(Exception):
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)
