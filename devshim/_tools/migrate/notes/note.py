"""What a rule returns."""

from collections.abc import Iterator

import libcst as cst

Notes = Iterator[tuple[cst.CSTNode, str]]


def quoted(node: cst.CSTNode) -> str:
    """Return an expression's source, on one line and cut short."""
    text = " ".join(cst.Module([]).code_for_node(node).split())
    return text if len(text) <= 40 else f"{text[:37]}..."
