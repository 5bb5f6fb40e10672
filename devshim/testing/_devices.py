"""The backends that a test can use, and a budget for their compilers."""

import contextlib
import functools
from collections.abc import Iterator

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
        AssertionError: The block compiled more.

    Example:
        >>> with devshim.testing.max_compiles(2):
        ...     total = devshim.to_device(torch.ones(4)).sum().item()
    """
    limit = check_int(n, "n", 0)
    compiles_before = _count_compiles()
    yield
    compiles = _count_compiles() - compiles_before
    if compiles > limit:
        raise AssertionError(
            f"This block compiled {counted(compiles, 'graph')}, and the limit is {limit}. Each new shape is a "
            "new graph: pad to a few fixed shapes. `with devshim.check():` shows which input changes."
        )


def _count_compiles() -> int:
    by_backends = sum(get_backend(name).graph_counts().compiles for name in available_backends())
    return by_backends + compat.num_dynamo_graphs()
