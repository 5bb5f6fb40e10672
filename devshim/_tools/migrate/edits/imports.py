"""Adds the imports that the edits need, and removes those that they left without a use."""

import libcst as cst

from ..analysis.program import Program
from ..analysis.syntax import string_value
from ..analysis.variables import Variable, module_of, name_bound_by
from ..rewriter import Rewriter

Import = cst.Import | cst.ImportFrom


def used_imports(program: Program) -> set[str]:
    """Return the names that were bound by an import and are used."""
    names = {node.value for node in program.tree.all(cst.Name) if program.name(node)}
    exported = program.variables.bindings.get(Variable(program.tree.module, "__all__"), [])
    strings = [node for binding in exported for node in program.tree.within(binding.statement, cst.SimpleString)]
    return names | {string_value(node) or "" for node in strings}


def add_missing(program: Program, rewriter: Rewriter) -> None:
    """Import what the edits use, after the imports that stand before its first use."""
    tree = program.tree
    names = [node for node in tree.all(cst.Name) if node.value in ("devshim", "torch")]
    uses = [node for node in names if not program.variables.bindings_of(node)]
    if not uses:
        return
    before = [line for line in tree.module.body if tree.end[line] <= tree.start[uses[0]]]
    packages = sorted({node.value for node in uses}, reverse=True)
    statements = [cst.parse_statement(f"import {package}") for package in packages]
    imports = [line for line in before if _is_import_line(line)]
    if imports:
        # Code that stands before torch's import may set the environment for it, so ours comes no earlier.
        last = next((line for line in imports if _imports_torch(line)), imports[0])
        for line in before[before.index(last) + 1 :]:
            if not _is_import_line(line):
                break
            last = line
        rewriter.replace_node(last, last, *statements)
    elif before and tree.module.get_docstring() is not None:
        rewriter.replace_node(before[0], before[0], *statements)
    else:
        first = tree.module.body[len(before)]
        rewriter.replace_node(first, *statements, first)


def remove_unused(program: Program, rewriter: Rewriter, used_before: set[str]) -> None:
    """torch_xla's imports go when nothing uses any of them, since they fail wherever it is not installed."""
    used = used_imports(program)
    needs_xla = any(name.partition(".")[0] == "torch_xla" for name in program.references.values())
    statements: list[Import] = [*program.tree.all(cst.Import), *program.tree.all(cst.ImportFrom)]
    for statement in statements:
        if isinstance(statement.names, cst.ImportStar) or program.tree.enclosing(statement, cst.Try):
            continue
        kept = []
        for alias in statement.names:
            package = _package_of(statement, alias)
            name = name_bound_by(alias)
            is_stale = name in used_before or (package == "torch_xla" and not needs_xla)
            if name in used or name == "torch" or not is_stale or package not in ("torch", "torch_xla"):
                kept.append(alias)
        if not kept:
            rewriter.replace_node(statement)
        elif len(kept) < len(statement.names):
            kept[-1] = kept[-1].with_changes(comma=statement.names[-1].comma)
            rewriter.replace_node(statement, statement.with_changes(names=kept))


def _package_of(statement: Import, alias: cst.ImportAlias) -> str:
    return (module_of(statement) if isinstance(statement, cst.ImportFrom) else alias.evaluated_name).partition(".")[0]


def _is_import_line(line: cst.CSTNode) -> bool:
    return isinstance(line, cst.SimpleStatementLine) and all(isinstance(part, Import) for part in line.body)


def _imports_torch(line: cst.CSTNode) -> bool:
    first = cst.ensure_type(line, cst.SimpleStatementLine).body[0]
    if not isinstance(first, Import) or isinstance(first.names, cst.ImportStar):
        return False
    return _package_of(first, first.names[0]) == "torch"
