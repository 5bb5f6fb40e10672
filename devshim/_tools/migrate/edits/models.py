"""Adds `devshim.replicate`, and removes DDP.

A move doesn't show whether a model or a tensor is moved. An optimizer does show which model is trained, and by then the
model is built, initialised and loaded, whether or not a move was skipped. So that is where `replicate` goes.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from .. import devices
from ..editor import Editor
from ..program import XM, Program
from ..ranks import is_under_rank_test
from ..tree import FUNCTIONS, arguments, last_name, receiver

DDP = ("torch.nn.parallel.DistributedDataParallel", "torch.nn.parallel.distributed.DistributedDataParallel")
# These tune DDP, and don't change its result.
_DDP_OPTIONS = (
    *("device_ids", "output_device", "broadcast_buffers", "bucket_cap_mb"),
    *("find_unused_parameters", "gradient_as_bucket_view", "static_graph"),
)
_ONLY_DDP_HAS = ("no_sync", "require_backward_grad_sync", "register_comm_hook")
_PARAMETERS = ("parameters", "named_parameters")
_OPTIMIZER = re.compile(r"torch\.optim\.(?!lr_scheduler|swa_utils)(\w+\.)?[A-Z]\w*")
_OPTIMIZER_VARIABLE = re.compile(r"(\w+_)?opt(im)?(_\w+)?|\w*optimi[sz]er\w*", re.IGNORECASE)
_BUILDS_A_MODEL = re.compile(
    r"torch\.nn\.(?!Parameter$|Buffer$|\w*Loss$)[A-Z]\w*|torchvision\.models\.[\w.]+|timm\.create_model"
    r"|transformers\.\w*(Model|For)\w*\.from_\w+"
)
# What is inside one of these may never be evaluated.
_CONDITIONAL = (ast.IfExp, ast.BoolOp, *FUNCTIONS)


class _Move(NamedTuple):
    call: ast.Call
    moved: ast.expr
    device: ast.expr | None  # None for this rank's own.


def edit_models(program: Program, editor: Editor) -> None:
    if program.calls("devshim.replicate", "devshim.shard"):  # It is ported already, perhaps by hand.
        return
    wrappers = _replace_wrappers(program, editor)
    if any(not program.tests_around(wrapper) for wrapper in wrappers) or program.methods("parameters"):
        return
    trained = [(each, model) for each in _optimizer_statements(program) for model in _trained_models(program, each)]
    done: list[tuple[ast.stmt, ast.expr]] = []
    for statement, model in (*trained, *_models_updated_by_hand(program)):
        beside = [other for place, other in done if program.block(place) is program.block(statement)]
        if not any(program.is_same_variable(model, other) for other in beside):
            done.append((statement, model))
            _replicate(program, editor, model, statement)


def _replace_wrappers(program: Program, editor: Editor) -> list[ast.Call]:
    """`DDP(model)` becomes `devshim.replicate(model)`, and so `model.module` becomes `model`."""
    attributes = program.all(ast.Attribute)
    if any(node.attr in _ONLY_DDP_HAS for node in attributes):
        return []
    replaced = []
    for call in program.calls(*DDP, f"{XM}.broadcast_master_param"):
        if model := (arguments(call, "module", *_DDP_OPTIONS) or {}).get("module"):
            editor.replace(call, f"devshim.replicate({program.code(model)})")
            replaced.append(call)
    names = {last_name(program.target(call)) for call in replaced} - {""}
    for node in attributes:
        if node.attr == "module" and last_name(node.value) in names:
            editor.replace(node, program.code(node.value))
    return replaced


def _optimizer_statements(program: Program) -> list[ast.stmt]:
    statements = {program.statement(call) for call in program.all(ast.Call) if _builds_optimizer(program, call)}
    simple = [each for each in statements if not hasattr(each, "body") and not is_under_rank_test(program, each)]
    return sorted(simple, key=program.span)


def _builds_optimizer(program: Program, call: ast.Call) -> bool:
    """One that isn't torch's is known by its variable's name. A needless `replicate` changes no result."""
    if program.callee(call).startswith("torch."):
        return bool(_OPTIMIZER.fullmatch(program.callee(call)))
    return bool(_OPTIMIZER_VARIABLE.fullmatch(last_name(program.target(call))))


def _trained_models(program: Program, optimizer: ast.stmt) -> list[ast.expr]:
    """Return the models that the statement names. If it names none, its parameter groups were made just before."""
    variables = [node for node in ast.walk(optimizer) if isinstance(node, ast.Name | ast.Attribute)]
    named = [node for node in variables if _is_model(program, node) and _is_evaluated(program, node)]
    # Of `model.head.parameters()`, take all of the model, for the sake of its batch normalisation.
    models = [node for node in named if not any(other is not node and other in ast.walk(node) for other in named)]
    if models:
        return sorted(models, key=program.span)
    before = [
        statement
        for outer in (optimizer, *program.ancestors(optimizer))
        if isinstance(outer, ast.stmt) and program.scope[outer] is program.scope[optimizer]
        for statement in program.block(outer)
        if statement.lineno < outer.lineno
    ]
    owners = [owner for _, owner in program.method_calls(*_PARAMETERS) if program.statement(owner) in before]
    return [owner for owner in owners if _is_evaluated(program, owner) and _is_model(program, owner)]


def _models_updated_by_hand(program: Program) -> Iterator[tuple[ast.stmt, ast.expr]]:
    """Find `for p in model.parameters(): p -= lr * p.grad`. The training loop around it stands for the optimizer."""
    for update in program.all(ast.For):
        model = receiver(update.iter, "parameters")
        if model is None or not re.search(r"(-=|\.add_\(|\.sub_\().*\.grad\b", program.code(update)):
            continue
        loops = [
            outer
            for outer in program.ancestors(update)
            if isinstance(outer, ast.For | ast.While) and program.scope[outer] is program.scope[update]
            if not any(outer in program.ancestors(binding) for binding in program.bindings(model))
        ]
        if loops:
            yield loops[-1], model


def _is_evaluated(program: Program, variable: ast.expr) -> bool:
    """Tell whether a variable surely has a value before its statement runs."""
    statement = program.statement(variable)
    for node in ast.walk(variable):
        if any(program.statement(binding) is statement for binding in program.bindings(node)):
            return False  # It is a comprehension's.
    outer = next(node for node in program.ancestors(variable) if node is statement or isinstance(node, _CONDITIONAL))
    return outer is statement


def _is_model(program: Program, variable: ast.expr) -> bool:
    """A model is what the file asks for its parameters, or builds from a class that is known to be a module."""
    if last_name(variable) == "self":  # A model is replicated by the code that builds it.
        return False
    if any(program.is_same_variable(variable, owner) for _, owner in program.method_calls(*_PARAMETERS)):
        return True
    values = [move.moved if (move := _as_move(program, value)) else value for value in program.values(variable)]
    builders = [value for value in values if not (isinstance(value, ast.Name) and value.id == last_name(variable))]
    return bool(builders) and all(_builds_model(program, value) for value in builders)


def _builds_model(program: Program, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    classes = [each for each in program.bindings(node.func) if isinstance(each, ast.ClassDef)]
    names = [program.callee(node), *(program.name(base) for each in classes for base in each.bases)]
    return any(map(_BUILDS_A_MODEL.fullmatch, names))


def _replicate(program: Program, editor: Editor, model: ast.expr, optimizer: ast.stmt) -> None:
    """Replicate a model on the device that the program has chosen for it. If that is unclear, it stays put."""
    name = program.code(model)
    block = program.block(optimizer)
    position = block.index(optimizer)
    device = f", device=next({name}.parameters()).device"
    if moves := [move for statement in block if (move := _move_of(program, model, statement))]:
        move = moves[-1]
        move_position = block.index(program.statement(move.call))
        destination = f", device={program.code(move.device)}" if move.device else ""
        if move_position < position:
            device = destination
            if not _mentions(program, block[move_position + 1 : position], model):
                editor.replace(move.call, f"devshim.replicate({program.code(move.moved)}{device})")
                return
        if receiver(move.call, "to"):  # On XLA it makes new parameters, which unties weights and strands an optimizer.
            editor.replace(move.call, f"devshim.to_device({program.code(move.moved)}{destination})")
    editor.insert_before(optimizer, f"devshim.replicate({name}{device})")


def _mentions(program: Program, statements: list[ast.stmt], variable: ast.expr) -> bool:
    nodes = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.expr)]
    return any(program.is_same_variable(node, variable) for node in nodes)


def _move_of(program: Program, model: ast.expr, statement: ast.stmt) -> _Move | None:
    """Recognise `model.to(device)` and `model = Net().to(device)`."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr):
        return None
    move = _as_move(program, statement.value)
    return move if move and program.is_same_variable(program.target(move.call) or move.moved, model) else None


def _as_move(program: Program, node: ast.AST | None) -> _Move | None:
    if not isinstance(node, ast.Call):
        return None
    if program.callee(node) == "devshim.to_device" and len(node.args) == 1 and not node.keywords:
        return _Move(node, node.args[0], None)
    moved = receiver(node, "to")
    device = (arguments(node, "device") or {}).get("device")
    if moved is None or device is None:
        return None
    if devices.is_own_device(program, device):
        return _Move(node, moved, None)
    return _Move(node, moved, device) if "device" in last_name(device).lower() else None
