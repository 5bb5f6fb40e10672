"""The backends that a test can use, and a budget for their compilers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._backends import available_backends, get_backend
from .._runtime import current_context
from .._utils import compat
from .._utils.arguments import check_int
from .._utils.text import counted


def backends() -> list[str]:
    """List the backends that can run here, for `pytest.mark.parametrize`. This starts no device.

    Returns:
        Their names, "cpu" first.

    Example:
        >>> devshim.testing.backends()[0]
        'cpu'
    """
    return available_backends()


def device(backend: str) -> torch.device:
    """Get a backend's device in this process.

    Autograd makes its worker threads at the first backward pass. If that came before XLA was started, it has none for
    XLA, and every backward pass there would fail. In that case alone, this makes autograd run in the calling thread.

    Args:
        backend: One of `backends()`.

    Returns:
        The device.

    Raises:
        BackendError: The backend can't run here.

    Example:
        >>> torch.ones(2, device=devshim.testing.device("cpu"))
        tensor([1., 1.])
    """
    chosen = get_backend(backend)
    chosen_device = chosen.device(current_context().rank_info)
    if chosen.is_lazy and torch.autograd.is_multithreading_enabled() and not _has_autograd_thread(chosen_device):
        torch.autograd.set_multithreading_enabled(False)
    return chosen_device


@functools.cache
def _has_autograd_thread(device: torch.device) -> bool:
    with torch.inference_mode(False), torch.enable_grad(), compat.disable_torch_function():
        probe = torch.zeros((), device=device, requires_grad=True)
        try:
            probe.clone().backward()
        except RuntimeError:
            return False
    return True


@contextlib.contextmanager
def max_compiles(n: int) -> Iterator[None]:
    """Fail if a block compiles too many graphs. XLA's graphs count, and so do `torch.compile`'s.

    Args:
        n: The most graphs that the block may compile.

    Returns:
        A context manager.

    Raises:
        AssertionError: The block compiled more. Or it used XLA and no graph ran, because no result was read and no
            step ended, so that there was nothing to count.

    Example:
        >>> with devshim.testing.max_compiles(2):
        ...     total = devshim.to_device(torch.ones(4)).sum().item()
    """
    limit = check_int(n, "n", 0)
    before = _count_work()
    yield
    compiles, executions, traced_operators = (now - then for now, then in zip(_count_work(), before))
    if traced_operators > 0 and executions == 0:
        raise AssertionError(
            "This block used XLA, but ran no graph, so its compiles can't be counted. XLA compiles only when a result "
            "is needed: read each one with .cpu(), or keep it and call devshim.mark_step(), as the real program would."
        )
    if compiles > limit:
        raise AssertionError(
            f"This block compiled {counted(compiles, 'graph')}, and the limit is {limit}. Each new shape is a "
            "new graph: pad to a few fixed shapes. `with devshim.check():` shows which input changes."
        )


class _Work(NamedTuple):
    compiles: int
    executions: int
    traced_operators: int


def _count_work() -> _Work:
    all_backends = [get_backend(name) for name in available_backends()]
    counts = [backend.graph_counts() for backend in all_backends]
    return _Work(
        compiles=sum(count.compiles for count in counts) + compat.num_dynamo_graphs(),
        executions=sum(count.executions for count in counts),
        traced_operators=sum(backend.num_traced_operators() for backend in all_backends),
    )
