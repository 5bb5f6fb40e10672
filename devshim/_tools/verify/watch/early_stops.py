"""Records the metrics that an early stop looks at, since with any patience it won't act in a few steps.

An early stop is recognised in the source: an `if` that orders numbers, and either leaves a loop, or keeps the best
value and also counts or saves. A trace function reads the numbers when that line is about to run, and changes nothing.
"""

import ast
import functools
import linecache
import numbers
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from ...._utils import compat
from ...._utils.frames import is_user_file
from ...._utils.log import log_and_ignore
from ..events import Decision
from .journal import Journal


def watch_early_stops(journal: Journal) -> None:
    def on_line(frame: FrameType, event: str, _: object) -> Any:
        operands = _early_stops_in(frame.f_code.co_filename).get(frame.f_lineno)
        if event == "line" and operands and journal.has_begun_training:
            values = tuple(value for operand in operands if (value := _read_metric(operand, frame)) is not None)
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            journal.write(Decision(journal.step, line, "an early stop, or the choice of the best model,", values))
        return on_line

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        return on_line if _early_stops_in(frame.f_code.co_filename) else None

    sys.settrace(on_call)


@functools.cache
def _early_stops_in(filename: str) -> dict[int, list[CodeType]]:
    """Return the variables in each early stop's condition, by its line."""
    if not is_user_file(filename) or "-packages" in filename:
        return {}
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # It is a notebook's cell with a magic command.
        return {}
    return {
        node.test.lineno: [compile(ast.Expression(variable), "<verify>", "eval") for variable in _variables(node.test)]
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and _is_early_stop(node)
    }


def _is_early_stop(node: ast.If) -> bool:
    if not any(isinstance(part, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for part in ast.walk(node.test)):
        return False
    if any(isinstance(statement, ast.Break) for statement in node.body):
        return True
    compared = {ast.unparse(variable) for variable in _variables(node.test)}
    parts = [part for statement in node.body + node.orelse for part in ast.walk(statement)]
    targets = [target for part in parts if isinstance(part, ast.Assign) for target in part.targets]
    keeps_best = any(ast.unparse(part) in compared for target in targets for part in ast.walk(target))
    counts_or_saves = any(
        isinstance(part, ast.AugAssign) or (isinstance(part, ast.Call) and "save" in ast.unparse(part.func))
        for part in parts
    )
    return keeps_best and counts_or_saves


def _variables(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions that can be read without calling anything, such as `self.best` or `state["best"]`."""
    if _is_variable(node):
        assert isinstance(node, ast.expr)
        yield node
    elif not isinstance(node, ast.Call):
        for child in ast.iter_child_nodes(node):
            yield from _variables(child)
    elif isinstance(node.func, ast.Attribute) and node.func.attr == "item":
        yield from _variables(node.func.value)


def _is_variable(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        return _is_variable(node.value)
    return isinstance(node, ast.Name)


def _read_metric(variable: CodeType, frame: FrameType) -> float | None:
    """Return the variable's value, unless it is a count or no number at all."""
    with (
        log_and_ignore("read a variable that the condition may never get to", Exception),
        compat.disable_torch_function(),
    ):
        value = eval(variable, frame.f_globals, frame.f_locals)
        if type(value) is torch.Tensor and value.numel() == 1 and value.is_floating_point():
            return float(value.detach())
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
            return float(value)
    return None
