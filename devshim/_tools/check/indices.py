"""Refuses the indices and labels that the CPU refuses, before CUDA asserts on them or XLA ignores them."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._utils import pytree
from ..._utils.errors import BadIndexError
from ..._utils.log import logger
from .locations import describe_call
from .readable import is_readable

_HINTS = {
    "id": "An embedding needs a row for each id: give it the largest id + 1 rows, or renumber the ids from 0.",
    "label": "Number the classes from 0, give the model an output for each, and mark unused labels with ignore_index.",
    "index": "Check the code that makes the index, and the dimension that it is used on.",
    "probability": "Scale targets to [0, 1], and pass raw scores to binary_cross_entropy_with_logits.",
}
_DEFAULT_IGNORE_INDEX = -100


class _Constraint(NamedTuple):
    """The range that one argument's values must be in."""

    noun: str  # A key of `_HINTS`.
    values: Any
    low: int
    high: float
    reason: str
    ignored_value: int | None = None


# Each function below takes a torch function's name and its arguments by name.
Arguments = dict[str, Any]


def _embedding(name: str, arguments: Arguments) -> list[_Constraint]:
    rows = len(arguments["weight"])
    ids = arguments.get("indices", arguments.get("input"))
    return [_Constraint("id", ids, 0, rows - 1, f"the table has {rows} rows")]


def _binary_cross_entropy(name: str, arguments: Arguments) -> list[_Constraint]:
    return [_Constraint("probability", arguments[role], 0, 1, f"in the {role}") for role in ("input", "target")]


def _one_hot(name: str, arguments: Arguments) -> list[_Constraint]:
    classes = arguments.get("num_classes", -1)
    high = math.inf if classes == -1 else classes - 1
    return [_Constraint("label", arguments.get("input"), 0, high, f"num_classes is {classes}")]


def _class_loss(name: str, arguments: Arguments) -> list[_Constraint]:
    if "linear_weight" in arguments:
        classes = len(arguments["linear_weight"])
    else:
        scores = arguments["input"]
        classes = scores.shape[min(1, scores.ndim - 1)]
    low = -1 if name.startswith("multilabel") else 0  # There, -1 ends a sample's list of labels.
    ignored_value = arguments.get("ignore_index")
    if ignored_value is None and "margin" not in name:
        ignored_value = _DEFAULT_IGNORE_INDEX
    return [_Constraint("label", arguments["target"], low, classes - 1, f"there are {classes} classes", ignored_value)]


def _index_along_dimension(name: str, arguments: Arguments) -> list[_Constraint]:
    tensor = arguments["input"]
    dim = arguments.get("dim")
    size = tensor.shape[dim] if dim is not None and tensor.ndim else tensor.numel()
    low = -size if name in ("take", "put", "index_fill") else 0
    reason = f"there are {size} elements" if dim is None else f"dimension {dim} of shape {tuple(tensor.shape)}"
    return [_Constraint("index", arguments.get("index", arguments.get("indices")), low, size - 1, reason)]


def _subscript(name: str, arguments: Arguments) -> list[_Constraint]:
    """For `tensor[key]`, work out which dimension each part of the key applies to."""
    shape = arguments["input"].shape
    key = arguments["indices"]
    has_parts = isinstance(key, tuple) or (isinstance(key, list) and not all(isinstance(part, int) for part in key))
    parts = [part for part in (key if has_parts else [key]) if part is not None]
    parts = [part if isinstance(part, slice) or part is ... else _as_cpu_tensor(part) for part in parts]
    dims_under_ellipsis = len(shape) - sum(_dims_consumed(part) for part in parts if part is not ...)
    constraints = []
    dim = 0
    for part in parts:
        if torch.is_tensor(part) and not _is_mask(part):
            reason = f"dimension {dim} of shape {tuple(shape)}"
            constraints.append(_Constraint("index", part, -shape[dim], shape[dim] - 1, reason))
        dim += dims_under_ellipsis if part is ... else _dims_consumed(part)
    return constraints


def _is_mask(part: Any) -> bool:
    return torch.is_tensor(part) and part.dtype in (torch.bool, torch.uint8)


def _dims_consumed(part: Any) -> int:
    return part.ndim if _is_mask(part) else 1


class _Rule(NamedTuple):
    leading_parameters: tuple[str, ...]
    find_constraints: Callable[[str, Arguments], list[_Constraint]]


_ALONG_DIMENSION = _Rule(("input", "dim", "index"), _index_along_dimension)
_CLASS_LOSS = _Rule(("input", "target"), _class_loss)
# By the function's name without underscores at its ends. Methods, in-place forms and modules all arrive under these.
_RULES = {
    **dict.fromkeys(["gather", "scatter", "scatter_add", "scatter_reduce"], _ALONG_DIMENSION),
    **dict.fromkeys(["index_select", "index_add", "index_copy", "index_reduce", "index_fill"], _ALONG_DIMENSION),
    **dict.fromkeys(["take", "put"], _Rule(("input", "index"), _index_along_dimension)),
    "take_along_dim": _Rule(("input", "indices", "dim"), _index_along_dimension),
    **dict.fromkeys(["getitem", "setitem", "index_put"], _Rule(("input", "indices"), _subscript)),
    **dict.fromkeys(["embedding", "embedding_bag"], _Rule(("weight", "indices", "offsets"), _embedding)),
    **dict.fromkeys(["cross_entropy", "nll_loss", "multi_margin_loss", "multilabel_margin_loss"], _CLASS_LOSS),
    "linear_cross_entropy": _Rule(("input", "linear_weight", "target"), _class_loss),
    "binary_cross_entropy": _Rule(("input", "target"), _binary_cross_entropy),
    "one_hot": _Rule(("input", "num_classes"), _one_hot),
}
# `F.embedding` takes its first two arguments in the other order than `torch.embedding` does.
_FUNCTIONAL_EMBEDDING = _Rule(("input", "weight"), _embedding)


def takes_indices(function_name: str) -> bool:
    return function_name.strip("_") in _RULES


def check_indices(function_name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """Raise `BadIndexError` if this call has an index out of range."""
    name = function_name.strip("_")
    rule = _FUNCTIONAL_EMBEDDING if name.startswith("embedding") and inspect.isfunction(function) else _RULES[name]
    try:
        constraints = rule.find_constraints(name, dict(zip(rule.leading_parameters, args)) | kwargs)
        constraints = [constraint._replace(values=_as_cpu_tensor(constraint.values)) for constraint in constraints]
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        # A malformed call is left for torch to refuse, and a meta tensor has no values.
        logger.debug("Could not check the indices of %s(): %r", function_name, error)
        return
    for constraint in constraints:
        is_bad = _find_violations(constraint)
        if is_bad is None or not is_bad.any():
            continue
        # The CPU's own embedding_bag reads out of bounds in some modes, so it isn't asked.
        if name == "embedding_bag" or not _cpu_accepts(function, args, kwargs):
            raise _bad_index_error(function_name, constraint, is_bad)


def _find_violations(constraint: _Constraint) -> torch.Tensor | None:
    """Return a mask of the values that are out of range, or None if the constraint doesn't apply."""
    values = constraint.values
    # Floating-point targets of a class loss are probabilities, not labels.
    if not is_readable(values) or values.is_floating_point() != (constraint.noun == "probability"):
        return None
    if not values.is_floating_point():
        values = values.long()  # A narrow dtype would overflow in the comparisons.
    is_bad: torch.Tensor = ~((values >= constraint.low) & (values <= constraint.high))  # A NaN is bad too.
    if constraint.ignored_value is not None:
        is_bad &= values != constraint.ignored_value
    return is_bad


def _bad_index_error(function_name: str, constraint: _Constraint, is_bad: torch.Tensor) -> BadIndexError:
    position = is_bad.nonzero()[0].tolist()
    value = constraint.values[tuple(position)].item()
    at_position = f" at position {position}" if position else ""
    num_bad = int(is_bad.sum())
    how_many = f" {num_bad} of {is_bad.numel()} values are outside it." if num_bad > 1 else ""
    return BadIndexError(
        f"Bad {constraint.noun} {value}{at_position}, passed to {describe_call(function_name)}. The valid range is "
        f"{constraint.low} to {constraint.high} ({constraint.reason}).{how_many} {_HINTS[constraint.noun]}"
    )


def _as_cpu_tensor(values: Any) -> torch.Tensor:
    return torch.func.debug_unwrap(torch.as_tensor(values, device="cpu")).detach()


def _cpu_accepts(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Run the call on the CPU. That has the last word, since what is allowed at the edges varies by release."""
    args, kwargs = pytree.map_leaves(
        lambda leaf: _as_cpu_tensor(leaf).clone() if torch.is_tensor(leaf) else leaf, (args, kwargs)
    )
    try:
        function(*args, **kwargs)
    except (IndexError, RuntimeError, ValueError):
        return False
    return True
