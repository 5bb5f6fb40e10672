"""Edits the names of a device, the moves to it, and the tests for it.

A string stays a string, and an `if` keeps its branches. So the program's own options, such as `--device cpu` and
`--no-cuda`, work as they did.
"""

import ast
import re

from .. import devices
from ..editor import Editor
from ..program import Program
from ..tree import arguments, assigned_to, constant, last_name, receiver

_OPTION_MAKERS = ("add_argument", "add_option", "option", "field", "get", "getenv")


def edit_names(program: Program, editor: Editor) -> None:
    """Replace "cuda" where it means the program's device, and its index where that stands for the device."""
    for node in devices.accelerator_names(program):
        if _means_device(program, node):
            has_index = devices.index_in_name(node) is not None
            editor.replace(node, "str(devshim.device())" if has_index else "devshim.device().type")
    for choice in program.all(ast.IfExp):
        if _chooses_best_device(program, choice) and _means_device(program, choice):
            is_string = devices.names_accelerator(choice.body)
            editor.replace(choice, "devshim.device().type" if is_string else _device_object(program))
    for node in devices.bare_indices(program):
        editor.replace(node, "devshim.device()")


def edit_device_objects(program: Program, editor: Editor) -> None:
    for call in program.calls("torch.device"):
        kind = (arguments(call, "type", "index") or {}).get("type")
        is_named = kind and (devices.names_accelerator(kind) or _chooses_best_device(program, kind))
        if is_named and not isinstance(program.parent[call], ast.Compare):
            editor.replace(call, _device_object(program))
    for call in program.calls(*devices.CURRENT_DEVICE):
        if not call.args:
            editor.replace(call, _device_object(program))
    for call in program.calls(*devices.SET_DEVICE):
        if program.is_statement(call):
            editor.remove(program.statement(call))


def edit_moves(program: Program, editor: Editor) -> None:
    """`to_device` takes tensors and models alike, so there is no need to tell them apart."""
    if program.methods("cuda"):  # `to_device` wouldn't call a class's own.
        return
    for call, moved in program.method_calls("cuda"):
        given = arguments(call, "device", "non_blocking")
        if given is None:
            continue
        if "non_blocking" in given:
            option = f"non_blocking={program.code(given['non_blocking'])}"
            editor.replace(call, f"{program.operand(moved)}.to(devshim.device(), {option})")
        elif last_name(given.get("device")) == "device":  # The program may pass this variable to `.to` as well.
            editor.replace(call, f"devshim.to_device({program.code(moved)}, {program.code(given['device'])})")
        else:
            editor.replace(call, f"devshim.to_device({program.code(moved)})")


def edit_availability(program: Program, editor: Editor) -> None:
    """Ask for any accelerator in place of CUDA, unless the answer protects a call that needs CUDA."""
    for call in program.calls(*devices.AVAILABILITY_TESTS):
        guarded = devices.guarded_by(program, call)
        if any(guarded in program.ancestors(node) for node, _ in devices.cuda_only_uses(program)):
            continue
        outer = program.parent[call]
        if isinstance(outer, ast.UnaryOp) and isinstance(outer.op, ast.Not):
            editor.replace_with_comparison(outer, 'devshim.device().type == "cpu"')
        else:
            editor.replace_with_comparison(call, 'devshim.device().type != "cpu"')


def _chooses_best_device(program: Program, node: ast.expr) -> bool:
    """Recognise `"cuda" if torch.cuda.is_available() else "cpu"`, also with `torch.device` around each name."""

    def name_in(value: ast.expr) -> ast.expr:
        is_object = isinstance(value, ast.Call) and program.callee(value) == "torch.device" and len(value.args) == 1
        return value.args[0] if isinstance(value, ast.Call) and is_object else value

    return (
        isinstance(node, ast.IfExp)
        and program.callee(node.test) in devices.AVAILABILITY_TESTS
        and devices.names_accelerator(name_in(node.body))
        and constant(name_in(node.orelse)) == "cpu"
    )


def _device_object(program: Program) -> str:
    """`devshim.device()` has an index, which matters if the program adds one, or compares it with a plain "cuda"."""
    adds_index = re.search(r"(?i)(dev\w*|\bacc\w*)\}:\{", program.text)
    compared = [program.parent[call] for call in program.calls("torch.device", "str")]
    if adds_index or any(isinstance(node, ast.Compare) and "cuda" in program.code(node) for node in compared):
        return "torch.device(devshim.device().type)"
    return "devshim.device()"


def _means_device(program: Program, node: ast.expr) -> bool:
    """Judge a string by where it goes. Elsewhere, "cuda" may name a kernel, a key, or another library's device."""
    outer = program.parent[node]
    match outer:
        case ast.IfExp() | ast.BoolOp():
            return _means_device(program, outer)
        case ast.Return():
            return True
        case ast.Assign() | ast.AnnAssign():
            target = assigned_to(outer)
            return _is_device_name(last_name(target)) or _is_given_to_torch(program, target)
        case ast.arguments():
            positional = [*outer.posonlyargs, *outer.args]
            defaults = [*zip(positional[::-1], outer.defaults[::-1]), *zip(outer.kwonlyargs, outer.kw_defaults)]
            return any(value is node and _is_device_name(parameter.arg) for parameter, value in defaults)
        case ast.Dict():
            return any(value is node and _is_device_name(constant(key)) for key, value in zip(outer.keys, outer.values))
        case ast.keyword():
            call = program.parent[outer]
            return isinstance(call, ast.Call) and _takes_device(program, call, node, outer.arg)
        case ast.Call():
            return not isinstance(program.parent[outer], ast.Compare) and _takes_device(program, outer, node, None)
    return False


def _takes_device(program: Program, call: ast.Call, value: ast.expr, keyword: str | None) -> bool:
    name = program.callee(call)
    if last_name(call.func) in _OPTION_MAKERS:
        labels = [*map(constant, call.args), last_name(program.target(call))]
        is_default = keyword == "default" or value in call.args[1:]
        return is_default and any(map(_is_device_name, labels))
    if name.startswith("torch."):
        return not name.endswith(("autocast", "GradScaler", "init_process_group", "compile"))
    if keyword is None:
        is_own_function = any(isinstance(each, ast.FunctionDef) for each in program.bindings(call.func))
        return is_own_function or receiver(call, "to") is not None
    return _is_device_name(keyword) and (name in ("", "dict") or name.endswith("Namespace"))


def _is_given_to_torch(program: Program, variable: ast.expr | None) -> bool:
    calls = [*program.calls("torch.device"), *(call for call, _ in program.method_calls("to"))]
    given = [value for call in calls for value in call.args[:1]]
    given += [keyword.value for keyword in program.all(ast.keyword) if keyword.arg == "map_location"]
    return variable is not None and any(program.is_same_variable(value, variable) for value in given)


def _is_device_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.search(r"device|(\b|_)dev\b", name, re.IGNORECASE))
