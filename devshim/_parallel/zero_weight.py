"""Hooks with which a rank of weight 0 adds nothing. Scaling its loss by 0 is not enough, since 0 times NaN is NaN."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .sparse import scaled


@contextlib.contextmanager
def keep_only_if(counts: bool | torch.Tensor, leaves: Iterable[torch.Tensor]) -> Iterator[None]:
    """In the block, make the leaves' new gradients 0 unless `counts`, which may be on the device."""
    factor = counts if isinstance(counts, torch.Tensor) else float(counts)
    hook = functools.partial(_scale_if_present, factor)
    with contextlib.ExitStack() as hooks:
        for leaf in leaves:
            hooks.enter_context(leaf.register_hook(hook))
        yield


def _scale_if_present(factor: float | torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else scaled(grad, factor)


@contextlib.contextmanager
def drop_nans(nodes: Iterable[Any]) -> Iterator[None]:
    """In the block, turn the NaNs that these nodes give into 0.

    This is for a graph with `gather` in it, through which the other ranks' gradients reach this rank's parameters.
    """
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(_without_nans))
        yield


def _without_nans(grads: tuple[torch.Tensor | None, ...], _: object) -> tuple[torch.Tensor | None, ...]:
    return tuple(grad if grad is None or grad.is_sparse else grad.masked_fill(grad.isnan(), 0) for grad in grads)
