"""The backends that a test can use, and a budget for their compilers."""

import contextlib
from collections.abc import Iterator

import torch

from .. import _backends
from .._errors import whole_number
from .._world import current


def backends() -> list[str]:
    """The names that can run here, `cpu` first, for `pytest.mark.parametrize`. It starts no device."""
    return _backends.available()


def device(backend: str) -> torch.device:
    """That backend's device in this process. For XLA, it turns autograd's worker threads off for the caller."""
    chosen = _backends.named(backend)
    if chosen.lazy:
        # The first backward pass makes those threads, so after a CPU test a runtime that starts now has none.
        torch.autograd.set_multithreading_enabled(False)
    return chosen.device(current().seat)


@contextlib.contextmanager
def max_compiles(n: int) -> Iterator[None]:
    """Fails if more than `n` graphs are compiled in the block. Eager backends compile none."""

    def compiles() -> int:
        return sum(_backends.named(name).counts().compiles for name in backends())

    allowed, before = whole_number(n, "n", 0), compiles()
    yield
    if (count := compiles() - before) > allowed:
        raise AssertionError(
            f"This block compiled {count} graph{'s' * (count > 1)}, and the limit is {allowed}. Each new shape is a "
            "new graph: pad to a few fixed shapes. `with devshim.check():` shows which input changes."
        )
