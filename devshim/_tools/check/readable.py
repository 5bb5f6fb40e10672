"""Finds the tensors whose values a check can read."""

from typing import Any

import torch
from torch import nn

from ..._utils import pytree


def readable_tensors(tree: Any, path: str = "") -> dict[str, torch.Tensor]:
    """Return the readable tensors in `tree`, by path."""
    try:
        leaves = pytree.flatten(tree, path)
    except pytree.TooDeepError:  # A check must not fail on an argument that torch accepts.
        return {}
    return {leaf_path: leaf for leaf_path, leaf in leaves if is_readable(leaf)}


def is_readable(value: object) -> bool:
    """Whether this is a tensor with plain values: not sparse, nested, lazy, sharded or traced."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not value.is_nested
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not nn.parameter.is_lazy(value)
    )
