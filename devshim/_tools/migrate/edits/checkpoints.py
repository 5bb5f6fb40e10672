"""Edits `torch.save` and `torch.load`, where the value is surely a checkpoint and the file a path."""

import libcst as cst

from ..analysis import models
from ..analysis.program import Program
from ..analysis.ranks import XM, depends_on_rank, is_main_test, runs_on_some_ranks
from ..analysis.syntax import argument, is_constant, method_name, statements_of, takes_only
from ..rewriter import Rewriter, call

_OPENERS = ("open", "io.BytesIO", "io.open", "gzip.open", "tempfile.TemporaryFile", "tempfile.NamedTemporaryFile")


def edit_saves(program: Program, rewriter: Rewriter) -> None:
    for node in program.calls("torch.save", f"{XM}.save"):
        if not _saves_checkpoint(program, node):
            continue
        if runs_on_some_ranks(program, node):
            guard = _guard_of(program, node)
            if guard is None:
                continue
            rewriter.unwrap(guard)  # All ranks must call `save`, and rank 0 writes.
        _rename(rewriter, node, "devshim.save")


def edit_loads(program: Program, rewriter: Rewriter) -> None:
    """`devshim.load` gives tensors on the CPU, which makes no difference to `load_state_dict`."""
    loads = program.calls("torch.load")
    restored = _restored_values(program) if loads else set()
    for node in loads:
        path = argument(node, 0, "f")
        weights_only = argument(node, None, "weights_only")
        if (
            node in restored
            and path
            and takes_only(node, "f", "map_location", "weights_only")
            and (weights_only is None or is_constant(weights_only, "True"))
            and _is_shared_path(program, path)
            and not runs_on_some_ranks(program, node)
        ):
            rewriter.replace(node, call("devshim.load", path))


def _rename(rewriter: Rewriter, node: cst.Call, function: str) -> None:
    no_equal = cst.MaybeSentinel.DEFAULT
    arguments = [arg.with_changes(keyword=None, equal=no_equal) for arg in node.args]
    rewriter.replace(node, node.with_changes(func=cst.parse_expression(function), args=arguments))


def _saves_checkpoint(program: Program, node: cst.Call) -> bool:
    if len(node.args) != 2 or any(arg.star for arg in node.args):
        return False
    value = argument(node, 0, "obj")
    if value is not node.args[0].value or not _is_shared_path(program, node.args[1].value):
        return False
    origins = program.origins(value)
    return bool(origins) and all(_is_checkpoint(program, origin) for origin in origins)


def _is_checkpoint(program: Program, node: cst.CSTNode) -> bool:
    if isinstance(node, cst.Dict):
        values = [element.value for element in node.elements]
    elif isinstance(node, cst.Call) and program.callee(node) == "dict":
        values = [arg.value for arg in node.args]
    else:
        return method_name(node) == "state_dict"
    # `devshim.save` would store a model by its `state_dict()`, and the code that loads the file expects the model.
    if any(models.is_model(program, value) for value in values):
        return False
    return any(method_name(origin) == "state_dict" for value in values for origin in program.origins(value))


def _is_shared_path(program: Program, node: cst.CSTNode) -> bool:
    """Tell whether a value is a path, not an open file, and the same on all ranks."""
    for origin in program.origins(node):
        is_opened_by_with = isinstance(program.tree.parent[origin], cst.AsName)
        if is_opened_by_with or program.callee(origin) in _OPENERS or method_name(origin) == "open":
            return False
    return not depends_on_rank(program, node)


def _guard_of(program: Program, node: cst.Call) -> cst.If | None:
    """Return the `if rank == 0:` that holds nothing but saves, this one among them."""
    guard = program.tree.parent.get(program.tree.block_of(node))
    if not isinstance(guard, cst.If) or guard.orelse or isinstance(program.tree.parent[guard], cst.If):
        return None
    if not is_main_test(program, guard.test) or runs_on_some_ranks(program, guard):
        return None
    for statement in statements_of(guard.body):
        value = statement.value if isinstance(statement, cst.Expr) else None
        if (
            not isinstance(value, cst.Call)
            or program.callee(value) != "torch.save"
            or not _saves_checkpoint(program, value)
        ):
            return None
    return guard


def _restored_values(program: Program) -> set[cst.CSTNode]:
    """Return the values that reach a `load_state_dict`, whole or by one of their keys."""
    found: set[cst.CSTNode] = set()
    pending = [argument(node, 0, "state_dict") for node in program.method_calls("load_state_dict")]
    while pending:
        for origin in set(program.origins(pending.pop())) - found:
            found.add(origin)
            if isinstance(origin, cst.Subscript):
                pending.append(origin.value)
    return found
