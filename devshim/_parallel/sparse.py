"""Sums a sparse gradient over the ranks, by gathering their indices and values."""

import torch

from .._ops.all_gather import all_gather_tensors
from .._runtime import Call, RankContext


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


def add_gradients(first: torch.Tensor | None, second: torch.Tensor) -> torch.Tensor:
    """Add as autograd adds to `.grad`: in place into `first` where possible."""
    if first is None:
        return second
    if first.is_sparse and not second.is_sparse:
        return second + first
    if first.requires_grad or second.requires_grad:
        return first + second
    return first.add_(second)
