"""A file's text with its syntax tree, and ways to get around in both."""

import ast
import collections
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)
Positioned = ast.expr | ast.stmt
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = {*FUNCTIONS, ast.ClassDef, ast.Module}
_LEAVES = {ast.Name, ast.Constant}


def parse(code: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as an invalid escape in a string, which is not ours to report.
        return ast.parse(code)


def split_lines(text: str) -> list[str]:
    """Split where Python does, and keep the line ends. `str.splitlines` would split at a form feed too."""
    return list(io.StringIO(text, newline=""))


class Tree:
    def __init__(self, text: str) -> None:
        self.text = text
        self.lines = split_lines(text)
        self.line_starts = list(itertools.accumulate(map(len, self.lines), initial=0))
        self.module = parse("\n".join(line.rstrip("\r\n") for line in self.lines))
        self.parent: dict[ast.AST, ast.AST] = {}
        self.scope: dict[ast.AST, ast.AST] = {}  # The function, class or module that holds each node.
        self._nodes_by_type: dict[type, list[Any]] = collections.defaultdict(list)
        self._index()

    def _index(self) -> None:
        """This is most of the tool's time, and `ast.iter_child_nodes` would double it."""
        nodes: list[ast.AST] = [self.module]
        for node in nodes:
            if type(node) in _LEAVES:
                continue
            scope = node if type(node) in _SCOPES else self.scope[node]
            for field in node._fields:
                value = getattr(node, field)
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST) and field != "ctx":
                        self.parent[child] = node
                        self.scope[child] = scope
                        self._nodes_by_type[type(child)].append(child)
                        nodes.append(child)

    def all(self, kind: type[Node]) -> list[Node]:
        """Return the nodes of one type, outer ones before those inside them."""
        return self._nodes_by_type[kind]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.ancestors(node)) if isinstance(outer, ast.stmt))

    def block(self, node: ast.AST) -> list[ast.stmt]:
        """Return the statement that holds a node, and those beside it."""
        statement = self.statement(node)
        fields = ast.iter_fields(self.parent[statement])
        return next(value for _, value in fields if isinstance(value, list) and statement in value)

    def is_statement(self, call: ast.Call) -> bool:
        """Tell whether a call stands by itself, so that nothing uses its result."""
        return isinstance(self.parent[call], ast.Expr)

    def is_in_f_string(self, node: ast.AST) -> bool:
        return any(isinstance(outer, ast.JoinedStr) for outer in self.ancestors(node))

    def tests_around(self, node: ast.AST) -> list[ast.expr]:
        """Return the conditions of the `if`s that hold a node."""
        return [outer.test for outer in self.ancestors(node) if isinstance(outer, ast.If | ast.IfExp)]

    def span(self, node: Positioned) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def code(self, node: Positioned) -> str:
        if self.is_in_f_string(node):
            return ast.unparse(node)  # Before Python 3.12, positions in an f-string can be off.
        start, end = self.span(node)
        return self.text[start:end]

    def operand(self, node: ast.expr) -> str:
        """Return an expression's code in a form that keeps its meaning anywhere."""
        is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant)
        return self.code(node) if is_atom and node.lineno == node.end_lineno else f"({self.code(node)})"

    def _offset(self, line: int, num_bytes: int) -> int:
        return self.line_starts[line - 1] + len(self.lines[line - 1].encode()[:num_bytes].decode(errors="ignore"))


def arguments(call: ast.Call, *parameters: str) -> dict[str, ast.expr] | None:
    """Match a call's arguments to these parameters. Return None if it has any other."""
    if len(call.args) > len(parameters) or any(isinstance(value, ast.Starred) for value in call.args):
        return None
    if any(keyword.arg not in parameters for keyword in call.keywords):
        return None
    return dict(zip(parameters, call.args)) | {str(keyword.arg): keyword.value for keyword in call.keywords}


def keyword_value(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def receiver(node: ast.AST | None, *methods: str) -> ast.expr | None:
    """Return `x` for a call `x.method(...)` of one of these methods."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in methods:
        return node.func.value
    return None


def last_name(node: ast.AST | None) -> str:
    """Return "device" for `device`, `args.device` and `config["device"]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return ""


def constant(node: ast.AST | None) -> object:
    return node.value if isinstance(node, ast.Constant) else None


def assigned_to(statement: ast.AST) -> ast.expr | None:
    """Return the first target of an assignment."""
    if isinstance(statement, ast.Assign):
        return statement.targets[0]
    return statement.target if isinstance(statement, ast.AnnAssign) else None
