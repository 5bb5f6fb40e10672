"""Facts about single nodes of an autograd graph, and about what lies beneath them."""

import enum
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._utils import compat

# torch's numbers for a loss's `reduction`.
_REDUCTION_MEAN = 1
_REDUCTION_SUM = 2
_NORMS = {"Norm", "LinalgVectorNorm"}
_NONLINEAR_REDUCTIONS = {*_NORMS, "Dist", "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp", "Prod"}
NLL_LOSSES = {"NllLoss", "NllLoss2D"}
# With a constant of the same shape, these can be a penalty on the weights.
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Where", "Maximum", "Minimum"}
_LOOKUPS = {"Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather", "Take"}


class Combines(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    NONLINEARLY = enum.auto()


class Reduction(NamedTuple):
    """A node that takes away dimensions of its input."""

    node: Any
    combines: Combines
    source: Any  # The node that gave the input.
    shape: tuple[int, ...]  # The input's.
    dims: tuple[int, ...]

    @property
    def kept_sizes(self) -> list[int]:
        return [size for dim, size in enumerate(self.shape) if dim not in self.dims]

    @property
    def reduced_sizes(self) -> list[int]:
        return [self.shape[dim] for dim in self.dims]


def operator_of(node: Any) -> str:
    """Return "Mean" for a `MeanBackward0`. A custom function keeps its whole name, so it is never taken for torch's."""
    return _without_suffix(type(node).__name__)


@functools.lru_cache(maxsize=1024)
def _without_suffix(name: str) -> str:
    return name.partition("Backward")[0] if name[-1].isdigit() else name


def is_custom_function(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def inputs_of(node: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield the node and the shape of each operand that needs a gradient."""
    for child, output_number in node.next_functions:
        if child is not None:
            yield child, compat.output_shape(child, output_number)


def saved_integer(node: Any, name: str) -> int:
    """Autograd shows a negative argument as an unsigned one."""
    return _signed(compat.saved_argument(node, name))


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 == 1 else number


def as_reduction(node: Any) -> Reduction | None:
    operator = operator_of(node)
    of_loss = compat.saved_argument(node, "reduction")
    if operator == "Mean" or of_loss == _REDUCTION_MEAN:
        combines = Combines.MEAN
    elif operator in ("Sum", "Dot") or of_loss == _REDUCTION_SUM:
        combines = Combines.SUM
    elif operator in _NONLINEAR_REDUCTIONS:
        combines = Combines.NONLINEARLY
    else:
        return _as_squared_norm(node) if operator == "Pow" else None
    source, shape = next(inputs_of(node))
    dims = compat.saved_argument(node, "dim")
    if dims in (None, ()) or not shape:
        return Reduction(node, combines, source, shape, tuple(range(len(shape))))
    listed = (dims,) if isinstance(dims, int) else dims
    return Reduction(node, combines, source, shape, tuple(_signed(dim) % len(shape) for dim in listed))


def _as_squared_norm(power: Any) -> Reduction | None:
    """`x.norm() ** 2` is a sum."""
    norm = power.next_functions[0][0]
    if operator_of(norm) not in _NORMS or len(power.next_functions) > 1:
        return None
    order = compat.saved_argument(norm, "ord") or compat.saved_argument(norm, "p")
    reduction = as_reduction(norm) if order == compat.saved_argument(power, "exponent") else None
    return reduction and reduction._replace(node=power, combines=Combines.SUM)


def denominator_of(mean: Reduction, is_lazy: bool) -> float | torch.Tensor:
    """Return what a mean has divided by, up to a factor that is the same on every rank."""
    node = mean.node
    if operator_of(node) not in NLL_LOSSES:
        return float(math.prod(mean.reduced_sizes))
    total_weight: torch.Tensor = compat.saved_argument(node, "total_weight")
    if not is_lazy:  # On XLA it is always 1.
        return total_weight
    target, class_weights = compat.saved_argument(node, "target"), compat.saved_argument(node, "weight")
    is_counted: torch.Tensor = target != saved_integer(node, "ignore_index")
    return (is_counted if class_weights is None else class_weights[target * is_counted] * is_counted).sum()


def find_beneath(root: Any, is_wanted: Callable[[Any], bool], stop_at: Callable[[Any], bool] | None = None) -> Any:
    """Return `root` or a node beneath it that is wanted, or None."""
    seen = {root}
    stack = [root]
    while stack:
        node = stack.pop()
        if is_wanted(node):
            return node
        if stop_at is not None and stop_at(node):
            continue
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    return None


def takes_data(node: Any) -> bool:
    """Whether samples may enter the graph here. They need no gradient, so they show as a missing operand."""
    operator = operator_of(node)
    if operator == "AccumulateGrad":
        return not isinstance(node.variable, nn.Parameter)
    if operator in _LOOKUPS or operator in NLL_LOSSES or is_custom_function(node):
        return True
    if all(child is not None for child, _ in node.next_functions):
        return False
    is_elementwise = operator in _ELEMENTWISE and next(inputs_of(node))[1] == compat.output_shape(node, 0)
    return not (is_elementwise or compat.saved_argument(node, "reduction") is not None)
