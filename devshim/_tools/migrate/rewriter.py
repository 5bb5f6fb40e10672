"""Collects edits to a tree, and applies them. Only the nodes around an edit are rebuilt, so the rest stays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import libcst as cst

from .analysis.tree import Tree, child_fields

# Such an expression keeps its meaning in any position, without parentheses.
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)
_LOOSE_POSITIONS = (cst.Assign, cst.Expr, cst.Return, cst.If, cst.While, cst.Arg, cst.BooleanOperation)


def expression(code: str) -> cst.BaseExpression:
    return cst.parse_expression(code)


def call(
    function: str | cst.BaseExpression, *args: cst.BaseExpression, **keywords: cst.BaseExpression | None
) -> cst.Call:
    """Build a call. Keywords that are None are left out."""
    equal = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    arguments = [cst.Arg(value) for value in args]
    arguments += [cst.Arg(value, cst.Name(name), equal) for name, value in keywords.items() if value is not None]
    return cst.Call(expression(function) if isinstance(function, str) else function, arguments)


def method(value: cst.BaseExpression, name: str) -> cst.Attribute:
    return cst.Attribute(value if isinstance(value, _ATOMS) else parenthesized(value), cst.Name(name))


def parenthesized(value: cst.BaseExpression) -> cst.BaseExpression:
    return value if value.lpar else value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def comments_in(node: cst.CSTNode) -> list[cst.Comment]:
    if isinstance(node, cst.Comment):
        return [node]
    return [comment for child in node.children for comment in comments_in(child)]


class Rewriter:
    """A replacement may hold nodes of the old tree, even the replaced one. Edits inside them are applied too."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._edits: dict[cst.CSTNode, Sequence[cst.CSTNode]] = {}
        self._holds_edits: set[cst.CSTNode] = set()
        self._moved_comments: dict[cst.CSTNode, list[cst.EmptyLine]] = {}  # They go above these statements.
        self.notes: list[tuple[cst.CSTNode, str]] = []  # About edits that leave no trace for a later note to find.
        self.predecessors: dict[cst.CSTNode, cst.CSTNode] = {}  # For each new node, the one whose place it took.

    @property
    def has_edits(self) -> bool:
        return bool(self._edits)

    def replace(self, old: cst.BaseExpression, new: cst.BaseExpression | str) -> None:
        """Replace an expression. The first edit of a node wins."""
        new = expression(new) if isinstance(new, str) else new
        is_wrapped = isinstance(new, cst.Call) and any(arg.value is old for arg in new.args)
        if old.lpar and not is_wrapped:  # They may be what lets the line go on.
            new = new.with_changes(lpar=old.lpar, rpar=old.rpar)
        elif not isinstance(new, _ATOMS) and not isinstance(self._tree.parent[old], _LOOSE_POSITIONS):
            new = parenthesized(new)
        self.replace_node(old, new)

    def replace_node(self, old: cst.CSTNode, *new: cst.CSTNode) -> None:
        """Replace a node by any number of others. Comments that would be lost move to lines of their own."""
        if old in self._edits:
            return
        self._edits[old] = new
        self._holds_edits.update([old, *self._tree.ancestors(old)])
        if not isinstance(old, cst.BaseStatement) and (comments := comments_in(old)):
            kept = {comment for node in new for comment in comments_in(node)}
            statement = next(node for node in self._tree.ancestors(old) if isinstance(node, cst.BaseStatement))
            lines = self._moved_comments.setdefault(statement, [])
            lines += [cst.EmptyLine(comment=comment) for comment in comments if comment not in kept]

    def remove_call(self, node: cst.Call) -> None:
        """Remove a call, unless its result is used."""
        if statement := self._tree.statement_of(node):
            self.replace_node(statement)

    def unwrap(self, branch: cst.If) -> None:
        """Replace an `if` by its body."""
        body = branch.body
        if isinstance(body, cst.IndentedBlock):
            lines: list[cst.CSTNode] = [*branch.leading_lines, *_comment_line(body.header), *body.body, *body.footer]
        else:
            suite = cst.ensure_type(body, cst.SimpleStatementSuite)
            lines = [cst.SimpleStatementLine(suite.body, branch.leading_lines, suite.trailing_whitespace)]
        self.replace_node(branch, *lines)

    def apply(self) -> cst.Module:
        (module,) = self._rebuild(self._tree.module)
        return cst.ensure_type(module, cst.Module)

    def _rebuild(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        if node in self._tree.start and node not in self._holds_edits:
            return [node]
        if node in self._edits:
            results = [result for new in self._edits.pop(node) for result in self._rebuild(new)]
        else:
            results = self._rebuild_children(self._with_moved_comments(node))
        if node in self._tree.start:
            for result in results:
                if result not in self._tree.start:
                    self.predecessors.setdefault(result, node)
        return results

    def _with_moved_comments(self, node: cst.CSTNode) -> cst.CSTNode:
        if isinstance(node, cst.SimpleStatementLine | cst.BaseCompoundStatement) and node in self._moved_comments:
            return node.with_changes(leading_lines=[*node.leading_lines, *self._moved_comments[node]])
        return node

    def _rebuild_children(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        changes: dict[str, Any] = {}
        for name in child_fields(type(node)):
            value = getattr(node, name)
            if isinstance(value, tuple | list):
                changes[name] = [result for item in value for result in self._rebuild(item)]
            elif isinstance(value, cst.CSTNode):
                (changes[name],) = self._rebuild(value)
        if isinstance(node, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            body = changes["body"]
            if not body and isinstance(node, cst.SimpleStatementLine):
                return [*node.leading_lines, *_comment_line(node.trailing_whitespace)]
            if body and len(body) < len(node.body):
                body[-1] = body[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
        elif isinstance(node, cst.IndentedBlock | cst.Module):
            changes["body"], left_over = _attach_comments(changes["body"])
            changes["footer"] = [*left_over, *node.footer]
        elif isinstance(node, cst.If) and not changes["body"].body and self._is_plain_guard(node):
            return [*node.leading_lines, *(cst.EmptyLine(comment=text) for text in comments_in(changes["body"]))]
        return [dataclasses.replace(node, **changes)]  # LibCST writes `pass` for a block that is empty.

    def _is_plain_guard(self, branch: cst.If) -> bool:
        """Tell whether an `if` can go with its last statement: it has no other branch, and its test calls nothing."""
        tree = self._tree
        if branch not in tree.parent or branch.orelse or isinstance(tree.parent[branch], cst.If):
            return False
        return not tree.within(branch.test, cst.Call) and not tree.within(branch.test, cst.NamedExpr)


def _comment_line(end_of_line: cst.TrailingWhitespace) -> list[cst.EmptyLine]:
    return [cst.EmptyLine(comment=end_of_line.comment)] if end_of_line.comment else []


def _attach_comments(items: list[Any]) -> tuple[list[cst.CSTNode], list[cst.EmptyLine]]:
    """Hand the comments and blank lines between statements to the statement that follows. Return those left over."""
    statements = []
    pending: list[cst.EmptyLine] = []
    for item in items:
        if isinstance(item, cst.EmptyLine):
            pending.append(item)
            continue
        if item.leading_lines and not any(line.comment for line in pending):
            pending = []
        statements.append(item.with_changes(leading_lines=[*pending, *item.leading_lines]) if pending else item)
        pending = []
    return statements, pending if any(line.comment for line in pending) else []
