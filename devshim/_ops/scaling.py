"""Scales gradients so that a rank of weight 0 adds nothing. Multiplying is not enough, since 0 times NaN is NaN."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch

from .weights import apply_weight

Factor = float | torch.Tensor  # A tensor stays on its device, so that nothing waits for it.


def scaled(grad: torch.Tensor, factor: Factor) -> torch.Tensor:
    """Return a dense or sparse gradient times `factor`, which is 0 even for a NaN if the factor is."""
    if not isinstance(factor, torch.Tensor) and factor in (0, 1):
        return grad if factor else torch.zeros_like(grad)
    if not grad.is_sparse:
        weighted: torch.Tensor = apply_weight(grad.clone(), factor)
        return weighted
    grad = grad.coalesce()
    values = apply_weight(grad.values().clone(), factor)
    return torch.sparse_coo_tensor(grad.indices(), values, grad.shape, check_invariants=False)


def scale_leaves(hooks: contextlib.ExitStack, factor: Factor, leaves: Iterable[torch.Tensor]) -> None:
    """Until `hooks` is closed, scale each new gradient of these leaves."""

    def scale(grad: torch.Tensor | None) -> torch.Tensor | None:
        return None if grad is None else scaled(grad, factor)

    for leaf in {id(leaf): leaf for leaf in leaves if leaf.requires_grad}.values():
        hooks.enter_context(leaf.register_hook(scale))


def drop_nans_if(hooks: contextlib.ExitStack, condition: bool | torch.Tensor, nodes: Iterable[Any]) -> None:
    """Until `hooks` is closed, turn the NaNs that these nodes give into 0, if `condition` is true."""
    if condition is not False:
        for node in nodes:
            hooks.enter_context(node.register_hook(functools.partial(_without_nans, condition)))


def _without_nans(condition: Any, grads: tuple[torch.Tensor | None, ...], _: object) -> tuple[torch.Tensor | None, ...]:
    return tuple(
        grad if grad is None or grad.is_sparse else grad.masked_fill(grad.isnan() & _to(condition, grad), 0)
        for grad in grads
    )


def _to(condition: Any, grad: torch.Tensor) -> Any:
    return condition.to(grad.device) if isinstance(condition, torch.Tensor) else condition
