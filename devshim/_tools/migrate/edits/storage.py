"""Edits the calls that read and write files, so that the ranks don't get in each other's way."""

import ast

from ..editor import Editor
from ..program import XM, Program
from ..ranks import has_rank_test, is_under_rank_test, mentions_rank
from ..tree import arguments, last_name, receiver
from .models import DDP
from .training import may_run_in_worker

_OPENERS = ("open", "BytesIO", "TemporaryFile", "NamedTemporaryFile")


def edit_saves(program: Program, editor: Editor) -> None:
    """`devshim.save` turns objects into plain values. So whatever may hold one stays with `torch.save`, on rank 0."""
    for call in program.calls("torch.save", f"{XM}.save"):
        given = arguments(call, "obj", "f")
        is_torchs = program.callee(call) == "torch.save"
        if not given or len(given) < 2 or not _is_shared_path(program, given["f"]) or is_under_rank_test(program, call):
            continue
        # A program that was written for several ranks has seen to this itself.
        if (is_torchs and (has_rank_test(program) or program.calls(*DDP))) or may_run_in_worker(program, call):
            continue
        statement = program.statement(call)
        if _holds_only_states(program, given["obj"]):
            editor.replace(call, f"devshim.save({program.code(given['obj'])}, {program.code(given['f'])})")
        elif is_torchs and program.is_statement(call) and editor.is_alone(statement):
            editor.put_under(statement, "if devshim.is_main():")
            editor.insert_after(statement, "devshim.barrier()")


def edit_loads(program: Program, editor: Editor) -> None:
    """`devshim.load` gives tensors on the CPU, which makes no difference to `load_state_dict`."""
    for call in program.calls("torch.load"):
        path = (arguments(call, "f", "map_location") or {}).get("f")
        if path and _is_shared_path(program, path) and _is_only_restored(program, call) and not has_rank_test(program):
            editor.replace(call, f"devshim.load({program.code(path)})")


def edit_folders(program: Program, editor: Editor) -> None:
    """Another rank may make the folder between a test that it is missing and the call."""
    for call in program.calls("os.makedirs", "os.mkdir"):
        is_tested = any("exists" in code or "isdir" in code for code in map(program.code, program.tests_around(call)))
        if is_tested and (given := arguments(call, "path")) and program.code(call).startswith("os."):
            editor.replace(call, f"os.makedirs({program.code(given['path'])}, exist_ok=True)")


def _holds_only_states(program: Program, node: ast.expr) -> bool:
    """Recognise a `state_dict()`, and a dict of them with constants and loop counters."""
    if program.methods("state_dict") or _is_changed_by_key(program, node):
        return False
    for value in program.values(node):
        entries = value.values if isinstance(value, ast.Dict) else [value]
        states = [entry for entry in entries if receiver(entry, "state_dict")]
        if not states or not all(entry in states or _is_number_or_text(program, entry) for entry in entries):
            return False
    return True


def _is_changed_by_key(program: Program, variable: ast.expr) -> bool:
    changed = [node.value for node in program.all(ast.Subscript) if isinstance(node.ctx, ast.Store)]
    changed += [owner for _, owner in program.method_calls("update")]
    return any(program.is_same_variable(variable, other) for other in changed)


def _is_number_or_text(program: Program, node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_number_or_text(program, node.left) and _is_number_or_text(program, node.right)
    loops = [program.parent[binding] for binding in program.bindings(node)]
    is_counter = bool(loops) and all(
        isinstance(each, ast.For) and program.callee(each.iter) == "range" for each in loops
    )
    return is_counter or isinstance(node, ast.Constant)


def _is_only_restored(program: Program, load: ast.Call) -> bool:
    """Tell whether a loaded value goes nowhere but to `load_state_dict`, whole or by its keys."""
    uses: list[ast.AST] = [load]
    if isinstance(variable := program.target(load), ast.Name):
        uses = [
            node for node in program.all(ast.Name) if node is not variable and program.is_same_variable(node, variable)
        ]
    for use in uses:
        while isinstance(program.parent[use], ast.Subscript):
            use = program.parent[use]
        if not receiver(program.parent[use], "load_state_dict"):
            return False
    return bool(uses)


def _is_shared_path(program: Program, node: ast.expr) -> bool:
    """Tell whether a value is the same on all ranks, and is no file that was opened here."""
    has_rank = any(isinstance(value, ast.expr) and mentions_rank(value) for value in program.values(node))
    return not has_rank and not is_open_file(program, node)


def is_open_file(program: Program, node: ast.expr) -> bool:
    return any(
        isinstance(program.parent[value], ast.withitem) or last_name(getattr(value, "func", None)) in _OPENERS
        for value in program.values(node)
    )
