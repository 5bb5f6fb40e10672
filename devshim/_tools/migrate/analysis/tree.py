"""An index of a LibCST tree: each node's parent, scope and place in the source.

LibCST's metadata providers give the same, but they visit every space and comma, and take five times as long as parsing.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import libcst as cst

Node = TypeVar("Node", bound=cst.CSTNode)

SCOPES = (cst.FunctionDef, cst.Lambda, cst.ClassDef, cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)
LOOPS = (cst.For, cst.While)

# These fields hold layout, or names that are not variables.
_SKIPPED_FIELDS = {
    *("lpar", "rpar", "lbracket", "rbracket", "lbrace", "rbrace", "comma", "semicolon", "colon", "dot", "equal"),
    *("header", "footer", "leading_lines", "lines_after_decorators", "first_colon", "second_colon"),
    *("operator", "attr", "keyword", "names", "module", "relative", "star"),
}


@functools.cache
def child_fields(node_type: type) -> tuple[str, ...]:
    """Return the names of the fields that can hold code."""
    names = [field.name for field in dataclasses.fields(node_type)]
    if node_type in (cst.FunctionDef, cst.ClassDef, cst.Param):
        names.remove("name")
    return tuple(name for name in names if name not in _SKIPPED_FIELDS and "whitespace" not in name)


def children(node: cst.CSTNode) -> list[cst.CSTNode]:
    found: list[cst.CSTNode] = []
    for name in child_fields(type(node)):
        value = getattr(node, name)
        if type(value) in (tuple, list):
            found += value
        elif hasattr(value, "deep_clone"):  # Quicker than isinstance() with an abstract class.
            found.append(value)
    return found


class Tree:
    def __init__(self, module: cst.Module) -> None:
        self.module = module
        self.parent: dict[cst.CSTNode, cst.CSTNode] = {}
        self.scope: dict[cst.CSTNode, cst.CSTNode] = {}
        # Nodes are numbered in source order. A node and its contents have the numbers start[node] to end[node] - 1.
        self.start: dict[cst.CSTNode, int] = {}
        self.end: dict[cst.CSTNode, int] = {}
        self._nodes: list[cst.CSTNode] = []
        self._by_type: dict[type, list[Any]] = collections.defaultdict(list)
        self._add(module, module)

    def _add(self, node: cst.CSTNode, scope: cst.CSTNode) -> None:
        self.scope[node] = scope
        self.start[node] = len(self._nodes)
        self._nodes.append(node)
        self._by_type[type(node)].append(node)
        is_definition = type(node) in (cst.FunctionDef, cst.Lambda, cst.ClassDef)
        for child in children(node):
            self.parent[child] = node
            # Defaults, decorators and base classes are evaluated outside of their definition.
            is_inside = child is getattr(node, "body", None) if is_definition else type(node) in SCOPES
            self._add(child, node if is_inside else scope)
        self.end[node] = len(self._nodes)

    def all(self, node_type: type[Node]) -> list[Node]:
        return self._by_type.get(node_type, [])

    def within(self, node: cst.CSTNode, node_type: type[Node]) -> list[Node]:
        """Return the nodes of one type in `node`, itself included."""
        nodes: list[Any] = self._nodes[self.start[node] : self.end[node]]
        return [inner for inner in nodes if type(inner) is node_type]

    def contains(self, outer: cst.CSTNode, inner: cst.CSTNode) -> bool:
        return self.start[outer] <= self.start[inner] < self.end[outer]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def enclosing(self, node: cst.CSTNode, node_type: type[Node]) -> Node | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, node_type)), None)

    def loops_around(self, node: cst.CSTNode) -> list[cst.For | cst.While]:
        """Return the loops of the same function whose bodies hold `node`, innermost first."""
        loops = []
        for outer in self.ancestors(node):
            if type(outer) is cst.FunctionDef:
                break
            if isinstance(outer, LOOPS) and self.contains(outer.body, node):
                loops.append(outer)
        return loops

    def statement_of(self, call: cst.CSTNode) -> cst.Expr | None:
        """Return the statement that consists of `call` alone, which means that its result is not used."""
        parent = self.parent[call]
        return parent if isinstance(parent, cst.Expr) else None

    def block_of(self, node: cst.CSTNode) -> cst.CSTNode:
        blocks = (cst.IndentedBlock, cst.SimpleStatementSuite, cst.Module)
        return next(outer for outer in self.ancestors(node) if type(outer) in blocks)
