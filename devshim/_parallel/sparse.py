"""Sums a sparse gradient over the ranks, by gathering their indices and values."""

import torch

from .._ops.all_gather import all_gather_tensors
from .._ops.weights import apply_weight
from .._runtime import Call, RankContext
from .gradient_buckets import Factor


def sum_sparse(context: RankContext, name: str, parameter: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    """All ranks call this together. `name` is the public call's."""
    call = Call(f"{name}, for a sparse gradient")
    sparse_dim = context.channel.all_reduce(call, 0 if grad is None else grad.sparse_dim(), max)
    if grad is None:
        indices = torch.empty(0, sparse_dim, dtype=torch.int64, device=parameter.device)
        values = torch.empty(0, *parameter.shape[sparse_dim:], dtype=parameter.dtype, device=parameter.device)
    else:
        grad = grad.detach().coalesce()
        indices, values = grad.indices().T, grad.values()  # Gathering joins along dimension 0.
    (indices, values), _ = all_gather_tensors(context, call, [indices, values])
    # Coalescing adds up the rows with the same index.
    return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()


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


def add_gradients(first: torch.Tensor | None, second: torch.Tensor) -> torch.Tensor:
    """Add as autograd adds to `.grad`: in place into `first` where possible."""
    if first is None:
        return second
    if first.is_sparse and not second.is_sparse:
        return second + first
    if first.requires_grad or second.requires_grad:
        return first + second
    return first.add_(second)
