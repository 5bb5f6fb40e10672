"""The worlds that the suite runs on. Launches are slow, so one launch of each world serves every test."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Client, Listener
from typing import NamedTuple
from unittest import mock

import pytest

import devshim
from devshim._ops.mark_step import RecompileTracker
from devshim._runtime import current_context
from devshim._runtime.current_batch import CurrentBatches
from devshim._utils.pickling import dumps


class World(NamedTuple):
    backend: str
    size: int
    threads: bool = False
    spmd_devices: int = 0  # If set, this is a sharded run on XLA: one rank that drives this many devices.

    def environment(self):
        if self.spmd_devices:
            return {"CPU_NUM_DEVICES": str(self.spmd_devices), "DEVSHIM_SHARDED": "1"}
        return {"CPU_NUM_DEVICES": str(self.size)} if self.threads else {}

    @property
    def nprocs(self):
        return self.spmd_devices or self.size

    def spawn(self, fn, *args, **options):
        with mock.patch.dict(os.environ, self.environment()):
            return devshim.spawn(fn, args, nprocs=self.nprocs, backend=self.backend, **options)


def worlds(names):
    """Parameters from names such as 'cpu2 xla3 threads2 spmd4', each marked with the backend that it needs."""
    params = []
    for name in names.split():
        kind = name.rstrip("0123456789")
        backend = "xla" if kind in ("threads", "spmd") else kind
        size = int(name[len(kind) :])
        marks = {"cpu": [], "xla": [pytest.mark.xla], "cuda": [pytest.mark.cuda(gpus=size)]}[backend]
        world = World(backend, 1, spmd_devices=size) if kind == "spmd" else World(backend, size, kind == "threads")
        params.append(pytest.param(world, id=name, marks=marks))
    return params


def on(names):
    """Runs a test once for each of these worlds, through its `ranks` or `world` argument."""
    return pytest.mark.parametrize("world", worlds(names))


everywhere = on("cpu1 cpu2 cpu3 cpu8 xla1 xla2 xla3 threads2 threads4 cuda1 cuda2 cuda3")
each_kind = on("cpu1 cpu3 xla1 xla2 threads2 cuda1 cuda3")
pairs = on("cpu2 xla2 threads2 cuda2")


def _serve(rank, address):
    with Client(address) as tests:
        tests.send(rank)
        while request := tests.recv_bytes():
            fn, args = pickle.loads(request)
            for left_by_an_earlier_test in (CurrentBatches, RecompileTracker):
                current_context().states.pop(left_by_an_earlier_test, None)
            try:
                outcome = fn(rank, *args)
            except Exception as error:
                outcome, error.remote_traceback = error, traceback.format_exc()
            tests.send_bytes(dumps(outcome))


class Ranks:
    """Live ranks that run what they are sent."""

    def __init__(self, world):
        self.size, self.is_open, self._launch, self._connections = world.size, True, Future(), {}
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/tests", backlog=world.size) as listener:

            def launch():
                try:
                    devshim.spawn(_serve, (listener.address,), nprocs=world.nprocs, backend=world.backend, timeout=60)
                    self._launch.set_result(None)
                except BaseException as error:
                    self._launch.set_exception(error)
                    if len(self._connections) < world.size:
                        Client(listener.address).send(None)

            with mock.patch.dict(os.environ, world.environment()):
                threading.Thread(target=launch, daemon=True).start()
                while len(self._connections) < world.size:
                    connection = listener.accept()
                    if (rank := connection.recv()) is None:
                        raise self._launch.exception()
                    self._connections[rank] = connection

    def outcomes(self, fn, *args):
        """Each rank's result of `fn(rank, *args)`, or its exception."""
        request, self.is_open = dumps((fn, args)), False
        try:
            for connection in self._connections.values():
                connection.send_bytes(request)
            outcomes = [pickle.loads(self._connections[rank].recv_bytes()) for rank in range(self.size)]
        except (EOFError, OSError):
            raise self._launch.exception() from None
        self.is_open = not any(isinstance(outcome, devshim.RankTimeout) for outcome in outcomes)
        return outcomes

    def run(self, fn, *args):
        outcomes = self.outcomes(fn, *args)
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if errors:
            self.is_open &= len(errors) == self.size  # else the ranks may be out of step
            raise AssertionError("\n".join(dict.fromkeys(error.remote_traceback for error in errors)))
        return outcomes

    def errors(self, kind, fn, *args):
        """The message of the error that every rank must raise."""
        outcomes = self.outcomes(fn, *args)
        assert all(isinstance(outcome, kind) for outcome in outcomes), outcomes
        return str(outcomes[0])

    def close(self):
        for connection in self._connections.values():
            if self.is_open:
                connection.send_bytes(b"")
            connection.close()
        self._launch.exception()


def script(folder, text, name="main.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def python(*arguments, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(*arguments, port=None, env=None):
    return subprocess.Popen(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--master-port={port or free_port()}",
            "--local-addr=127.0.0.1",
            *map(str, arguments),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DEVSHIM_BACKEND": "cpu"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
