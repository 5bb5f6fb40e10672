"""Finds the lines of some nodes, by marking them in a copy of the tree and printing it.

LibCST's PositionProvider finds those of all nodes, which takes longer than parsing and editing together.
"""

import re
from collections.abc import Sequence

import libcst as cst

from .analysis.tree import Tree
from .rewriter import Rewriter, parenthesized

_MARK = re.compile(r"__devshim_mark_(\d+)__")
_Markable = cst.BaseExpression | cst.SimpleStatementLine | cst.BaseCompoundStatement


def line_numbers(tree: Tree, nodes: Sequence[cst.CSTNode]) -> list[int]:
    """Return the line on which each of these expressions or statements starts."""
    markable = [_markable(tree, node) for node in nodes]
    marked = list(dict.fromkeys(markable))
    rewriter = Rewriter(tree)
    for index, node in enumerate(marked):
        mark = f"__devshim_mark_{index}__"
        if isinstance(node, cst.BaseExpression):
            rewriter.replace_node(node, parenthesized(cst.BinaryOperation(cst.Name(mark), cst.Add(), node)))
        else:
            comment = cst.EmptyLine(indent=False, comment=cst.Comment(f"#{mark}"))
            rewriter.replace_node(node, node.with_changes(leading_lines=[*node.leading_lines, comment]))

    found: dict[cst.CSTNode, int] = {}
    number = 1
    for line in re.split(r"\r\n?|\n", rewriter.apply().code):
        found.update((marked[int(index)], number) for index in _MARK.findall(line))
        if not line.startswith("#__devshim_mark_"):
            number += 1
    return [found[node] for node in markable]


def _markable(
    tree: Tree, node: cst.CSTNode
) -> cst.BaseExpression | cst.SimpleStatementLine | cst.BaseCompoundStatement:
    outwards = [outer for outer in (node, *tree.ancestors(node)) if isinstance(outer, _Markable)]
    # The parts of "a" "b" must stay strings.
    return next(outer for outer in outwards if not isinstance(tree.parent[outer], cst.ConcatenatedString))
