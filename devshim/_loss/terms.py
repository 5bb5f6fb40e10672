"""Reads a loss from its autograd graph, as a sum of terms that each have a denominator.

The walk starts at the loss, and goes down through whatever is linear. It stops at each reduction over the batch, and at
each node that it can't read. The divisors on the way to a term make up its denominator. A constant among them is the
same on every rank, so it cancels in a rank's share of the total.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from .._ops.all_gather import is_gather
from .._runtime import RankContext
from .._utils import compat
from .nodes import (
    NLL_LOSSES,
    Combines,
    Reduction,
    as_reduction,
    denominator_of,
    find_beneath,
    inputs_of,
    is_custom_function,
    operator_of,
    saved_integer,
    takes_data,
)

_ADDING = {"Add", "Sub", "Stack", "Cat", "Where"}
_SELECTING = {"Select", "Unbind", "Slice", "Split", "SplitWithSizes"}
_RESHAPING = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Alias"}
_LINEAR = {*_RESHAPING, "Neg", "Rsub", "ToCopy", "Clone", "MaskedFill", "NanToNum"}
# The model begins at these, so no reduction beneath them is the loss's. Batch normalisation ends in an Addcmul.
_LAYERS = {*NLL_LOSSES, "Addcmul", "Addmm", "Mm", "Bmm", "Mv", "Addmv", "Matmul", "Linear", "Convolution", "Embedding"}

Divisor = float | torch.Tensor  # A tensor is on a device, or has dimensions.
Edge = tuple[Any, int] | None  # A node and the position of one of its operands. None is the loss itself.


class Path(NamedTuple):
    """What lies between the loss and a node."""

    outer_divisors: tuple[Divisor, ...] = ()  # Above the last addition. Terms that it adds share this very tuple.
    divisors: tuple[Divisor, ...] = ()  # Beneath it.
    sizes: tuple[float, ...] = ()  # The divisors that were Python numbers, as `len(x)` is.
    factor: float = 1.0
    learned_factors: tuple[Edge, ...] = ()

    def divided_by(self, divisor: Divisor, is_size: bool) -> "Path":
        sizes = (*self.sizes, float(divisor)) if is_size else self.sizes
        return self._replace(divisors=(*self.divisors, divisor), sizes=sizes)

    def into_addition(self) -> "Path":
        return self._replace(outer_divisors=self.outer_divisors + self.divisors, divisors=()) if self.divisors else self


@dataclasses.dataclass(eq=False)
class Term:
    edge: Edge  # The term's whole gradient passes here.
    node: Any
    path: Path
    reduction: Reduction | None = None  # None if the node can't be read.
    is_nonlinear: bool = False  # The node is a function of `reduction`, which the ranks' values can't give.
    count: Divisor | None = None  # The denominator that the node itself applies.
    dividing_nodes: tuple[Any, ...] = ()  # Those beneath `edge` that give NaN if the denominator is 0.

    @property
    def own_divisors(self) -> tuple[Divisor, ...]:
        if self.reduction is None or self.is_nonlinear:
            return ()
        return self.path.divisors if self.count is None else (*self.path.divisors, self.count)

    @property
    def nearest_sizes(self) -> list[Divisor]:
        """The Python numbers among its own divisors, or among its group's if it has none."""
        divisors = self.own_divisors or self.path.outer_divisors
        return [each for each in divisors if any(each is size for size in self.path.sizes)]

    @property
    def is_sum(self) -> bool:
        return self.reduction is not None and self.reduction.combines is Combines.SUM and not self.is_nonlinear


@dataclasses.dataclass
class LossHistory:
    """What one rank has seen of its losses since the last `replicate`. Sizes can be equal by chance at a later step."""

    accepted: set[tuple[str, int]] = dataclasses.field(default_factory=set)  # By line, and by the size of the graph.
    # Whether a reduction, by its operator and dimensions, was over the batch when the sizes last told.
    is_over_batch: dict[object, bool] = dataclasses.field(default_factory=dict)


class LossReader:
    """`num_samples` is the size of this rank's share of the latest batch, if that is known."""

    def __init__(self, context: RankContext, root: Any, num_samples: int | None, has_gathers: bool) -> None:
        self.terms: list[Term] = []
        self._num_samples = num_samples
        self._has_gathers = has_gathers
        self._layouts = context.state(LossHistory).is_over_batch
        self._is_lazy = context.backend.is_lazy
        self._stack: list[tuple[Any, Edge, Path]] = [(root, None, Path())]
        while self._stack:
            self._visit(*self._stack.pop())

    def _follow(self, node: Any, path: Path, only: int | None = None) -> None:
        for position, (child, _) in enumerate(node.next_functions):
            if child is not None and only in (None, position):
                self._stack.append((child, (node, position), path))

    def _visit(self, node: Any, edge: Edge, path: Path) -> None:
        operator = operator_of(node)
        if operator in _ADDING:
            self._follow(node, path.into_addition())
        elif operator in _LINEAR or (operator in _SELECTING and self._batch_reductions(node)):
            self._follow(node, path)
        elif operator in ("Mul", "Div") or (operator == "Dot" and self._reductions_beneath(node)):
            self._visit_product(node, edge, path)
        elif (reduction := as_reduction(node)) and reduction.combines is not Combines.NONLINEARLY:
            self._visit_reduction(reduction, edge, path)
        else:
            self._add_function(node, edge, path, self._local_reductions(node, stop_at_samples=True))

    def _add_function(self, node: Any, edge: Edge, path: Path, beneath: list[Reduction]) -> None:
        reduction = next(iter(beneath), None)
        self.terms.append(Term(edge, node, path, reduction, is_nonlinear=reduction is not None))

    def _visit_product(self, node: Any, edge: Edge, path: Path) -> None:
        operands = [child for child, _ in node.next_functions]
        is_division = operator_of(node) == "Div"
        if len(operands) == 1 or operands[1] is None:
            self._visit_constant(node, "other", path)
        elif operands[0] is None and not is_division:
            self._visit_constant(node, "self", path)
        else:
            left, right = ([] if each is None else self._local_reductions(each) for each in operands)
            if not (left or right) or (right and (left or is_division)):
                self._add_function(node, edge, path, right)
            else:
                path = path._replace(learned_factors=(*path.learned_factors, (node, 1 if left else 0)))
                self._follow(node, path, only=0 if left else 1)

    def _visit_constant(self, node: Any, name: str, path: Path) -> None:
        if operator_of(node) == "Div":
            saved = compat.saved_argument(node, name)
            divisor = _as_divisor(saved)
            if isinstance(divisor, float) or divisor.numel() == 1:
                path = path.divided_by(divisor, is_size=compat.is_python_number(saved))
            elif self._add_sums_with_own_divisors(node, divisor, path):
                return
        elif operator_of(node) == "Mul" and math.prod(compat.output_shape(node, 0)) == 1:
            factor = _as_divisor(compat.saved_argument(node, name))
            if isinstance(factor, float) and 0 < factor < math.inf:
                path = path._replace(factor=path.factor * factor)
        self._follow(node, path)

    def _add_sums_with_own_divisors(self, node: Any, divisors: torch.Tensor, path: Path) -> bool:
        """Recognise several means in one tensor, as in `(each * mask).sum(0) / mask.sum(0)`."""
        source = node.next_functions[0][0]
        found = self._batch_reductions(source) if operator_of(source) in ("Sum", "Stack") else []
        if not found or any(each.combines is not Combines.SUM for each in found):
            return False
        path = path.into_addition() if operator_of(source) == "Stack" else path
        self.terms.append(Term((node, 0), found[0].node, path.divided_by(divisors, is_size=False), found[0]))
        return True

    def _visit_reduction(self, reduction: Reduction, edge: Edge, path: Path) -> None:
        node, source, operator = reduction.node, reduction.source, operator_of(reduction.node)
        count = _as_divisor(denominator_of(reduction, self._is_lazy)) if reduction.combines is Combines.MEAN else None
        if operator in ("Mean", "Sum") and self._combines_terms(reduction):
            self._follow(node, path if count is None else path.divided_by(count, is_size=True))
        elif operator not in ("Mean", "Sum", *NLL_LOSSES) and (beneath := self._reductions_beneath(node)):
            self._add_function(node, edge, path, beneath)
        elif (divisor := _scalar_divisor_of(source)) is not None:  # As in `(each * mask / mask.sum()).sum()`.
            count = divisor if count is None else divisor * count
            self.terms.append(Term(edge, node, path, reduction, count=count, dividing_nodes=(source,)))
        else:
            has_class_weights = operator in NLL_LOSSES and compat.saved_argument(node, "weight") is not None
            self.terms.append(Term(edge, node, path, reduction, False, count, (node,) if has_class_weights else ()))

    def _combines_terms(self, reduction: Reduction) -> bool:
        """Whether the samples were reduced further down, so that this only adds up terms."""
        source = reduction.source
        if not reduction.shape or (operator_of(source) == "Stack" and len(reduction.shape) == 1):
            return True
        inner = as_reduction(source) if reduction.combines is Combines.SUM and operator_of(source) == "Mean" else None
        if inner and self._num_samples in inner.reduced_sizes and self._num_samples not in inner.kept_sizes:
            return True  # The samples needn't be along dimension 0.
        return bool(self._batch_reductions(source))

    def _local_reductions(self, node: Any, stop_at_samples: bool = False) -> list[Reduction]:
        found = self._batch_reductions(node, stop_at_samples)
        return [each for each in found if not self.is_same_on_all_ranks(each.node, each)]

    def _reductions_beneath(self, node: Any) -> list[Reduction]:
        node = node.next_functions[0][0] if operator_of(node) == "Pow" else node  # A squared norm is one reduction.
        operands = [child for child, _ in node.next_functions if child is not None]
        return [each for operand in operands for each in self._local_reductions(operand, stop_at_samples=True)]

    def _batch_reductions(self, root: Any, stop_at_samples: bool = False) -> list[Reduction]:
        """Return the reductions over the batch from which `root` is computed element by element."""
        found = []
        seen = {root}
        stack = [root]
        while stack:
            node = stack.pop()
            operator = operator_of(node)
            reduction = as_reduction(node)
            if reduction and self._is_over_batch(reduction):
                found.append(reduction)
                continue
            stacks_samples = operator == "Stack" and len(node.next_functions) == self._num_samples
            if operator in _LAYERS or is_custom_function(node) or (stop_at_samples and stacks_samples):
                continue
            may_resize = reduction or operator in ("Stack", "Cat") or operator in _SELECTING
            for child, shape in inputs_of(node):
                is_elementwise = may_resize or math.prod(shape) == math.prod(compat.output_shape(node, 0))
                if is_elementwise and sum(size > 1 for size in shape) <= 2 and child not in seen:
                    seen.add(child)
                    stack.append(child)
        return found

    def _is_over_batch(self, reduction: Reduction) -> bool:
        """The samples are along dimension 0, unless the sizes show that they are not."""
        if not reduction.kept_sizes:
            return bool(reduction.shape)
        if 0 not in reduction.dims or operator_of(reduction.source) == "Stack":
            return False
        if self._has_gathers and _comes_from_gathers_alone(reduction.node):
            return True  # It has no dimension for this rank's samples, whatever its sizes are.
        known = self._layouts
        key = (operator_of(reduction.node), reduction.dims, len(reduction.shape))
        if self._num_samples in reduction.kept_sizes and self._num_samples in reduction.reduced_sizes:
            return known.get(key, True)
        known[key] = self._num_samples not in reduction.kept_sizes
        return known[key]

    def is_gathered(self, node: Any, reduction: Reduction | None) -> bool:
        """Whether a value covers all ranks' samples, and not this rank's rows of what was gathered."""
        gather = find_beneath(node, is_gather) if self._has_gathers else None
        if gather is None or reduction is None:
            return gather is not None
        return not any(reduction.shape[:1] == (rows.stop - rows.start,) for rows in gather.local_rows)

    def is_same_on_all_ranks(self, node: Any, reduction: Reduction | None) -> bool:
        """A penalty on the weights is, and so is a term over gathered values. Any weights give their mean."""
        return find_beneath(node, takes_data) is None or self.is_gathered(node, reduction)

    def is_of_one_sample(self, term: Term) -> bool:
        """Whether a term in a mean of terms is one sample's loss, from a loop over the samples."""
        num_rows = self._num_samples or math.prod(term.path.sizes)
        node, is_in_loss, has_seen_share = term.node, True, False
        while activations := [each for each in inputs_of(node) if operator_of(each[0]) not in ("AccumulateGrad", "T")]:
            child, shape = activations[0]
            operator = operator_of(node)
            is_in_loss = is_in_loss and (operator not in _LAYERS or operator in NLL_LOSSES)
            if shape[:1] == (num_rows,):
                is_cut = operator in _SELECTING and compat.output_shape(node, 0) != shape
                if is_in_loss and is_cut and saved_integer(node, "dim") == 0:
                    return True
                has_seen_share = True
            if not is_in_loss and (has_seen_share or self._num_samples not in term.path.sizes):
                return False
            node = child
        return self._num_samples in term.path.sizes and not has_seen_share


def _comes_from_gathers_alone(root: Any) -> bool:
    """Whether every path from `root` ends in a gather, and none picks rows from it."""

    def is_local(node: Any) -> bool:
        return operator_of(node) in (*_SELECTING, "Index", "IndexSelect", "AccumulateGrad")

    return find_beneath(root, is_local, stop_at=is_gather) is None


def _as_divisor(value: Any) -> Divisor:
    """Only its size matters, since its sign is the same in a rank's part and in the total."""
    if isinstance(value, torch.Tensor) and (value.numel() != 1 or not value.is_cpu):
        return value.detach()
    return float(abs(value.item() if isinstance(value, torch.Tensor) else value))


def _scalar_divisor_of(node: Any) -> Divisor | None:
    if operator_of(node) != "Div" or any(child is not None for child, _ in node.next_functions[1:]):
        return None
    divisor = compat.saved_argument(node, "other")
    return None if getattr(divisor, "ndim", 0) else _as_divisor(divisor)
