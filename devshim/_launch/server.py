"""The fork server: a clean interpreter with torch imported, from which ranks start in milliseconds.

Forking the caller would inherit its CUDA context and autograd threads. multiprocessing's fork server
would run the caller's script again, and fixes its imports and variables once for the whole program.
"""

import atexit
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

from .._backends import Plan
from .._errors import BackendError
from .keeper import keep, python_command

# Libraries read these when they are imported, so a change needs a new server.
_READ_ON_IMPORT = re.compile(r"(OMP|MKL|KMP|OPENBLAS|ATEN|TORCH|PYTORCH|LD|CUDA|XLA|PJRT|TPU|LIBTPU)_|PYTHON")
# No BLAS threads, CUDA context or compile workers (torch 2.8 starts them on import) may exist before a fork.
_SAFE_TO_FORK = {"OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCH_WARM_POOL": "0"}
_MOST_DESCRIPTORS = 253


def environment_for(plan: Plan) -> dict[str, str]:
    return {name: value for name, value in {**os.environ, **plan.environment}.items() if value is not None}


class _Server:
    def __init__(self, plan: Plan, settings: dict[str, str]) -> None:
        self.settings = settings
        self.socket, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile("w+", errors="replace") as log:
            self.process = subprocess.Popen(
                python_command(__name__, "serve", theirs.fileno(), plan.preload),
                env=_SAFE_TO_FORK | environment_for(plan),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the caller alone, which then ends the ranks
            )
            theirs.close()
            try:
                if not self.socket.recv(1):
                    self.process.wait()
                    log.seek(0)
                    raise BackendError(
                        f"A new Python could not import {' and '.join(('devshim', *plan.preload))} (exit code "
                        f"{self.process.returncode}): {' '.join(log.read().splitlines()[-1:])}. Reinstall it together "
                        "with torch. If libpython is missing, add this Python's lib folder to LD_LIBRARY_PATH."
                    )
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self.socket.close()
        self.process.kill()
        self.process.wait()


_servers: dict[tuple[str, ...], _Server] = {}
_lock = threading.Lock()


def start_keeper(plan: Plan, imports: Sequence[str], descriptors: Sequence[int]) -> None:
    """Forks a keeper that gets `descriptors`, after the server has imported `imports` too."""
    settings = {name: value for name, value in os.environ.items() if _READ_ON_IMPORT.match(name)}
    with _lock:
        server = _servers.get(plan.preload)
        if server is None or server.settings != settings or server.process.poll() is not None:
            if server is not None:
                _servers.pop(plan.preload).close()
            server = _servers[plan.preload] = _Server(plan, settings)
        socket.send_fds(server.socket, [json.dumps(imports).encode()], descriptors)


def serve(descriptor: int, preload: Sequence[str]) -> None:
    caller = socket.socket(fileno=descriptor)
    before = dict(os.environ)
    for module in preload:
        importlib.import_module(module)
    set_on_import = dict(os.environ.items() - before.items())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    caller.send(b"k")
    while True:
        imports, descriptors, *_ = socket.recv_fds(caller, 4096, _MOST_DESCRIPTORS)
        if not imports:
            os._exit(0)
        for module in json.loads(imports):
            importlib.import_module(module)
        gc.freeze()  # or each rank's collector would touch, and so copy, every page
        if os.fork() == 0:
            try:
                caller.close()
                keep(descriptors, set_on_import)
            finally:
                os._exit(0)
        for received in descriptors:
            os.close(received)


@atexit.register
def _close_servers() -> None:
    while _servers:
        _servers.popitem()[1].close()


def _forget_servers() -> None:
    global _lock
    _lock = threading.Lock()
    while _servers:
        server = _servers.popitem()[1]
        server.socket.close()  # or the server would not notice its caller's death
        server.process.returncode = 0  # it is not this process's child


os.register_at_fork(after_in_child=_forget_servers)
