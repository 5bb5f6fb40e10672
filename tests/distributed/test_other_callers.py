"""Calls from other threads and from signal handlers never pair up with the loop's."""

import contextlib
import gc
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

import devshim

from support.worlds import on


def log_metric():
    return devshim.reduce(1000.0)


@on("cpu2")
def test_a_thread_never_pairs_with_the_loop(ranks):
    def work(rank):
        if rank == 0:
            return devshim.reduce(1.0)
        with ThreadPoolExecutor() as pool:
            return pool.submit(log_metric).result()

    message = ranks.errors(devshim.MismatchError, work)
    assert "a thread that runs log_metric()" in message
    assert "Make all of them from the loop" in message


@on("cpu2")
def test_threads_pair_with_each_other(ranks):
    def work(_):
        with ThreadPoolExecutor() as pool:
            return pool.submit(log_metric).result(), devshim.reduce(1.0)

    assert ranks.run(work) == [(1000, 1)] * 2


@on("cpu2")
def test_racing_threads_get_their_own_value_or_an_error(ranks):
    def reduce_often(value):
        results = set()
        for _ in range(50):
            try:
                results.add(devshim.reduce(torch.tensor(value)).item())
            except devshim.MismatchError:
                continue
        return results

    def work(_):
        with ThreadPoolExecutor() as pool:
            in_thread = pool.submit(reduce_often, 1000.0)
            return reduce_often(1.0) <= {1.0} and in_thread.result() <= {1000.0}

    assert ranks.run(work) == [True, True]


@on("cpu2")
def test_a_mismatch_that_is_caught_holds_on_to_nothing(ranks):
    """In a reference cycle, the views of the tensors that were sent can crash Python's collector."""

    def work(rank):
        tensor = torch.ones(1 + rank)
        reference = weakref.ref(tensor)
        gc.disable()
        try:
            with contextlib.suppress(devshim.MismatchError):
                devshim.reduce(tensor)
            del tensor
            return reference() is None
        finally:
            gc.enable()

    assert ranks.run(work) == [True, True]


@on("cpu2")
def test_a_signal_handler_never_pairs_with_the_loop(ranks):
    def work(rank):
        previous = signal.signal(signal.SIGUSR2, lambda *_: devshim.reduce(1000.0))
        try:
            if rank == 1:
                os.kill(os.getpid(), signal.SIGUSR2)
            return devshim.reduce(1.0)
        finally:
            signal.signal(signal.SIGUSR2, previous)

    assert "on_signal=True" in ranks.errors(devshim.MismatchError, work)


@on("cpu2")
def test_a_handler_that_interrupts_a_call_leaves_it_whole(ranks):
    def work(rank):
        errors = []

        def handler(*_):
            try:
                devshim.reduce(1000.0)
            except devshim.DevshimError as error:
                errors.append(str(error))

        previous = signal.signal(signal.SIGALRM, handler)
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            time.sleep(1)
        result = devshim.reduce(1.0)
        signal.signal(signal.SIGALRM, previous)
        return result, ["in the middle of another" in error for error in errors]

    assert ranks.run(work) == [(1, [True]), (1, [])]
