"""Adds the imports that the edits need, and removes torch_xla's."""

import ast
import itertools

from ..editor import Editor
from ..program import Program


def add_imports(program: Program, editor: Editor) -> None:
    """Import what the edits use, after the imports that stand before its first use."""
    missing = [node for node in program.all(ast.Name) if node.id in ("torch", "devshim") and not program.bindings(node)]
    if not any(node.id == "devshim" for node in missing):
        return
    lines = [f"import {package}" for package in sorted({node.id for node in missing}, reverse=True)]
    first_use = min(node.lineno for node in missing)
    before = [statement for statement in program.module.body if (statement.end_lineno or 0) < first_use]
    runs = [list(run) for is_import, run in itertools.groupby(before, _is_import) if is_import]
    # Code that stands before torch's import may set the environment for it, so ours comes no earlier.
    of_torch = [program.parent[alias] for alias in program.imports("torch")]
    runs = [run for run in runs if any(statement in of_torch for statement in run)] or runs[-1:]
    if runs and editor.is_alone(runs[0][-1]):
        editor.insert_after(runs[0][-1], *lines)
    else:
        for line in lines:
            editor.insert_before(program.module.body[len(before)], line)


def remove_xla_imports(program: Program, editor: Editor) -> None:
    """They fail wherever torch_xla is not installed."""
    if not program.imports("devshim") or program.references("torch_xla"):
        return
    aliases = program.imports("torch_xla")
    for statement in {program.statement(alias) for alias in aliases}:
        is_optional = isinstance(program.parent[statement], ast.Try)  # The program may go by whether it fails.
        if not is_optional and all(alias in aliases for alias in ast.iter_child_nodes(statement)):
            editor.remove(statement)


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)
