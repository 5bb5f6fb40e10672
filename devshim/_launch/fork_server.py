"""The fork server: a clean interpreter with torch imported, from which ranks start in milliseconds.

Forking the caller would inherit its CUDA context and autograd's threads. multiprocessing's own fork server would run
the caller's script again, and fixes its imports and variables once for the whole program.
"""

import atexit
import fcntl
import functools
import gc
import importlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import IO

from .._backends import LaunchPlan
from .._utils.errors import BackendError
from . import reaper

# Libraries read these variables when they are imported, so a change needs a new server.
_READ_ON_IMPORT = re.compile(r"(OMP|MKL|KMP|OPENBLAS|ATEN|TORCH|PYTORCH|LD|CUDA|XLA|PJRT|TPU|LIBTPU)_|PYTHON")
# No BLAS threads, CUDA context or compile workers (torch 2.8 starts them on import) may exist before a fork.
_FORK_SAFE_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCH_WARM_POOL": "0"}

_servers: dict[tuple[str, ...], "_ForkServer"] = {}  # By the modules that each has preloaded.
_lock = threading.Lock()


def worker_environment(plan: LaunchPlan) -> dict[str, str]:
    """Return the caller's variables, with the plan's changes."""
    return {name: value for name, value in {**os.environ, **plan.environment}.items() if value is not None}


def start_reaper(plan: LaunchPlan, extra_imports: Sequence[str], descriptors: reaper.Descriptors) -> None:
    """Have a server import `extra_imports` and then fork a reaper. The server is started if need be."""
    import_variables = {name: value for name, value in os.environ.items() if _READ_ON_IMPORT.match(name)}
    with _lock:
        if plan.preload in _servers and not _servers[plan.preload].is_usable(import_variables):
            _servers.pop(plan.preload).close()
        if plan.preload not in _servers:
            _prepare_for_exit_and_fork()
            _servers[plan.preload] = _ForkServer(plan, import_variables)
        server = _servers.pop(plan.preload)  # If this is interrupted, the next launch must not get the answer.
        try:
            socket.send_fds(server.socket, [json.dumps(extra_imports).encode()], descriptors)
            server.socket.recv(1)  # macOS can lose a descriptor that its sender closes while it is in transit.
        except BaseException:
            server.close()
            raise
        _servers[plan.preload] = server


class _ForkServer:
    """The caller's handle on a server."""

    def __init__(self, plan: LaunchPlan, import_variables: dict[str, str]) -> None:
        self._import_variables = import_variables
        self.socket, server_end = socket.socketpair()
        with server_end, tempfile.TemporaryFile("w+", errors="replace") as log:
            _set_signal_on_close(server_end, True)
            self._process = subprocess.Popen(
                reaper.python_command(serve, server_end.fileno(), plan.preload),
                env=_FORK_SAFE_VARIABLES | worker_environment(plan),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[server_end.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the caller, which then ends the ranks.
            )
            fcntl.fcntl(server_end, fcntl.F_SETOWN, self._process.pid)
            server_end.close()  # If the server dies, reading from it must end.
            try:
                self._wait_until_ready(plan, log)
            except BaseException:
                self.close()
                raise

    def _wait_until_ready(self, plan: LaunchPlan, log: IO[str]) -> None:
        if self.socket.recv(1):
            return
        exit_code = self._process.wait()
        log.seek(0)
        last_line = "".join(log.read().splitlines()[-1:])
        raise BackendError(
            f"A new Python could not import {' and '.join(('devshim', *plan.preload))} (exit code {exit_code}): "
            f"{last_line}. Reinstall it together with torch. "
            "If libpython is missing, add this Python's lib folder to LD_LIBRARY_PATH."
        )

    def is_usable(self, import_variables: dict[str, str]) -> bool:
        return import_variables == self._import_variables and self._process.poll() is None

    def close(self) -> None:
        self.socket.close()
        self._process.kill()
        self._process.wait()

    def disown(self) -> None:
        """Let go of the server, in a forked child of the caller."""
        self.socket.close()  # Otherwise the server would not notice its caller's death.
        self._process.returncode = 0  # It is not this process's child, so there is nothing to wait for.


def _set_signal_on_close(server_end: socket.socket, is_on: bool) -> None:
    """A server can't watch its socket while it imports. If the caller dies meanwhile, Linux's SIGIO ends the server."""
    flags = fcntl.fcntl(server_end, fcntl.F_GETFL)
    fcntl.fcntl(server_end, fcntl.F_SETFL, flags | os.O_ASYNC if is_on else flags & ~os.O_ASYNC)


def serve(descriptor: int, preload: Sequence[str]) -> None:
    """The server's main function."""
    caller = socket.socket(fileno=descriptor)
    variables_before = dict(os.environ)
    importlib.import_module("devshim").world  # noqa: B018 (this imports the core, once for all ranks)
    for module in preload:
        importlib.import_module(module)
    # A worker's variables are replaced by the caller's, but must keep what these imports have set.
    variables_set_on_import = dict(os.environ.items() - variables_before.items())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then cleans up after each reaper.
    _set_signal_on_close(caller, False)  # A request would raise the signal too.
    caller.send(b"k")
    while True:
        message, descriptors, _, _ = socket.recv_fds(caller, 4096, len(reaper.Descriptors._fields))
        if not message:  # The caller has ended.
            os._exit(0)
        caller.send(b"k")
        for module in json.loads(message):
            importlib.import_module(module)
        gc.freeze()  # Otherwise each worker's garbage collector would touch, and so copy, every page.
        if os.fork() == 0:
            try:
                caller.close()
                reaper.main(reaper.Descriptors(*descriptors), variables_set_on_import)
            finally:
                os._exit(0)
        for received in descriptors:
            os.close(received)


def _close_servers() -> None:
    while _servers:
        _, server = _servers.popitem()
        server.close()


def _disown_servers() -> None:
    global _lock
    _lock = threading.Lock()  # Another thread may have held it during the fork.
    while _servers:
        _, server = _servers.popitem()
        server.disown()


@functools.cache
def _prepare_for_exit_and_fork() -> None:
    atexit.register(_close_servers)
    os.register_at_fork(after_in_child=_disown_servers)
