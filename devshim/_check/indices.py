"""Refuses the indices and labels that the CPU refuses, before a device asserts or ignores them."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _tree
from .._errors import BadIndexError
from .places import name_call, tensors_in

_CURES = {
    "id": "An embedding needs a row for each id: give it the largest id + 1 rows, or renumber the ids from 0.",
    "label": "Number the classes from 0, give the model an output for each, and mark unused labels with ignore_index.",
    "index": "Check the code that makes the index, and the dimension that it is used on.",
    "probability": "Scale targets to [0, 1], and pass raw scores to binary_cross_entropy_with_logits.",
}
_ALONG_A_DIMENSION = "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_reduce"
# Each function's leading parameters. Methods, in-place forms and modules all arrive under these names.
PARAMETERS = {
    **dict.fromkeys([*_ALONG_A_DIMENSION.split(), "index_fill"], "input dim index"),
    **dict.fromkeys(["take", "put"], "input index"),
    **dict.fromkeys(["getitem", "setitem", "index_put"], "input indices"),
    **dict.fromkeys(["embedding", "embedding_bag"], "weight indices offsets"),
    **dict.fromkeys(["cross_entropy", "nll_loss", "multi_margin_loss", "multilabel_margin_loss"], "input target"),
    "linear_cross_entropy": "input linear_weight target",
    "binary_cross_entropy": "input target",
    "take_along_dim": "input indices dim",
    "one_hot": "input num_classes",
}


class _Range(NamedTuple):
    kind: str
    values: Any
    low: int
    high: float
    reason: str
    ignored: int | None = None


def _ranges(name: str, given: dict[str, Any]) -> Iterator[_Range]:
    source: Any = given.get("input")
    if name.startswith("embedding"):
        rows = len(given["weight"])
        yield _Range("id", given.get("indices", source), 0, rows - 1, f"the table has {rows} rows")
    elif name == "binary_cross_entropy":
        yield from (_Range("probability", given[role], 0, 1, f"in the {role}") for role in ("input", "target"))
    elif name == "one_hot":
        classes = given.get("num_classes", -1)
        yield _Range("label", source, 0, math.inf if classes == -1 else classes - 1, f"num_classes is {classes}")
    elif "target" in given:
        is_multilabel = name.startswith("multilabel")
        classes = len(given["linear_weight"]) if "linear_weight" in given else source.shape[min(1, source.ndim - 1)]
        ignored = None if "margin" in name else -100 if given.get("ignore_index") is None else given["ignore_index"]
        yield _Range("label", given["target"], -is_multilabel, classes - 1, f"there are {classes} classes", ignored)
    elif name in ("getitem", "setitem", "index_put"):
        yield from _subscript_ranges(source.shape, given["indices"])
    else:
        dim = given.get("dim")
        size = source.shape[dim] if dim is not None and source.ndim else source.numel()
        low = -size if name in ("take", "put", "index_fill") else 0
        reason = f"there are {size} elements" if dim is None else f"dimension {dim} of shape {tuple(source.shape)}"
        yield _Range("index", given.get("index", given.get("indices")), low, size - 1, reason)


def _subscript_ranges(shape: torch.Size, key: Any) -> Iterator[_Range]:
    is_tuple = isinstance(key, tuple) or (isinstance(key, list) and not all(isinstance(part, int) for part in key))
    parts = list(key) if is_tuple else [key]
    parts = [part if isinstance(part, slice) or part is ... else _on_host(part) for part in parts if part is not None]
    is_mask = [torch.is_tensor(part) and part.dtype in (torch.bool, torch.uint8) for part in parts]
    widths = [part.ndim if mask else int(part is not ...) for part, mask in zip(parts, is_mask)]
    dim = 0
    for part, mask, width in zip(parts, is_mask, widths):
        if torch.is_tensor(part) and not mask:
            yield _Range("index", part, -shape[dim], shape[dim] - 1, f"dimension {dim} of shape {tuple(shape)}")
        dim += len(shape) - sum(widths) if part is ... else width


def _on_host(values: Any) -> torch.Tensor:
    return torch.func.debug_unwrap(torch.as_tensor(values, device="cpu")).detach()


def _cpu_accepts(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Has the last word, since what is allowed at the edges (empty tensors, negative indices) varies by release."""
    args, kwargs = _tree.map_leaves(lambda x: _on_host(x).clone() if torch.is_tensor(x) else x, (args, kwargs))
    with contextlib.suppress(IndexError, RuntimeError, ValueError):
        function(*args, **kwargs)
        return True
    return False


def check_indices(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    base = name.strip("_")
    is_swapped = base.startswith("embedding") and inspect.isfunction(function)  # F.embedding, not torch.embedding
    given = dict(zip(("input weight" if is_swapped else PARAMETERS[base]).split(), args)) | kwargs
    try:
        ranges = [each._replace(values=_on_host(each.values)) for each in _ranges(base, given)]
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return  # a malformed call is torch's to refuse, and a meta tensor has no values
    for kind, values, low, high, reason, ignored in ranges:
        if not tensors_in(values) or values.is_floating_point() != (kind == "probability"):  # soft labels
            continue
        values = values if values.is_floating_point() else values.long()
        is_bad = ~((values >= low) & (values <= high)) & (True if ignored is None else values != ignored)
        # The CPU's own embedding_bag reads out of bounds in some modes, so it is not asked.
        if is_bad.any() and (base == "embedding_bag" or not _cpu_accepts(function, args, kwargs)):
            position = is_bad.nonzero()[0].tolist()
            where = f" at position {position}" if position else ""
            others = f" {int(is_bad.sum())} of {values.numel()} values are outside it." if is_bad.sum() > 1 else ""
            raise BadIndexError(
                f"Bad {kind} {values[tuple(position)].item()}{where}, passed to {name_call(name)}. "
                f"The valid range is {low} to {high} ({reason}).{others} {_CURES[kind]}"
            )
