"""Small questions about one node, which need no knowledge of the rest of the program."""

from collections.abc import Sequence

import libcst as cst

_EMPTY_MODULE = cst.Module([])


def code_of(node: cst.CSTNode) -> str:
    """Return a node's source without spaces, for telling whether two expressions are the same."""
    return "".join(_EMPTY_MODULE.code_for_node(node).split())


def argument(call: cst.Call, position: int | None, keyword: str = "") -> cst.BaseExpression | None:
    """Return the argument that is passed at `position` or as `keyword`."""
    for index, arg in enumerate(call.args):
        if arg.star:
            position = None
        elif arg.keyword.value == keyword if arg.keyword else index == position:
            return arg.value
    return None


def takes_only(call: cst.Call, *parameters: str) -> bool:
    """Tell whether a call passes nothing but `parameters`, by keyword or in this order."""
    return all(
        not arg.star and (arg.keyword.value in parameters if arg.keyword else index < len(parameters))
        for index, arg in enumerate(call.args)
    )


def method_name(node: cst.CSTNode) -> str | None:
    """Return "f" for `x.f(...)`."""
    if type(node) is cst.Call and type(node.func) is cst.Attribute:
        return node.func.attr.value
    return None


def receiver(call: cst.CSTNode) -> cst.BaseExpression:
    """Return `x` for `x.f(...)`."""
    return cst.ensure_type(cst.ensure_type(call, cst.Call).func, cst.Attribute).value


def string_value(node: cst.CSTNode | None) -> str | None:
    if type(node) is cst.SimpleString and "b" not in node.prefix:
        return node.raw_value
    return None


def is_constant(node: cst.CSTNode | None, name: str) -> bool:
    """Tell whether a node is `True`, `False` or `None`, whichever `name` says."""
    return type(node) is cst.Name and node.value == name


def is_integer(node: cst.CSTNode | None, value: int) -> bool:
    return type(node) is cst.Integer and node.evaluated_value == value


def index_of(subscript: cst.Subscript) -> cst.BaseExpression | None:
    """Return `i` for `x[i]`, and None for slices and several indices."""
    first = subscript.slice[0].slice
    return first.value if len(subscript.slice) == 1 and isinstance(first, cst.Index) else None


def elements_of(node: cst.CSTNode | None) -> list[cst.BaseExpression] | None:
    """Return the items of a list or tuple that is written out in full."""
    if isinstance(node, cst.Tuple | cst.List) and all(type(element) is cst.Element for element in node.elements):
        return [element.value for element in node.elements]
    return None


def statements_of(block: cst.BaseSuite) -> Sequence[cst.CSTNode]:
    """Return a block's statements, with lines such as `a; b` taken apart."""
    statements: list[cst.CSTNode] = []
    for line in block.body:
        statements += line.body if isinstance(line, cst.SimpleStatementLine) else [line]
    return statements
