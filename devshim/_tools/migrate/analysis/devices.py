"""Recognises expressions that name a device, and the tests that choose between devices."""

import re

import libcst as cst

from .program import Program
from .ranks import XM, is_rank
from .syntax import argument, is_integer, method_name, string_value, takes_only

AVAILABILITY_TESTS = ("torch.cuda.is_available", "torch.accelerator.is_available")
MPS_TESTS = ("torch.backends.mps.is_available", "torch.mps.is_available")
CURRENT_DEVICE = ("devshim.device", "torch.accelerator.current_accelerator", f"{XM}.xla_device", "torch_xla.device")
AUTOCASTS = ("torch.autocast", "torch.amp.autocast", "torch.amp.autocast_mode.autocast")
GRAD_SCALERS = ("torch.GradScaler", "torch.amp.GradScaler", "torch.amp.grad_scaler.GradScaler")
ACCELERATOR_NAME = re.compile(r"(cuda|xla)(:\d+)?")


def names_accelerator(program: Program, node: cst.CSTNode | None) -> bool:
    """Tell whether this very expression spells the one accelerator that the process uses."""
    if (text := string_value(node)) is not None:
        return text in ("cuda", "xla") or (text in ("cuda:0", "xla:0") and not program.analysis(uses_several_gpus))
    if isinstance(node, cst.FormattedString) and len(node.parts) == 2:
        prefix, index = node.parts
        if isinstance(prefix, cst.FormattedStringText) and isinstance(index, cst.FormattedStringExpression):
            return prefix.value == "cuda:" and is_own_index(program, index.expression)
    if not isinstance(node, cst.Call):
        return False
    if program.callee(node) == "torch.device" and takes_only(node, "type", "index"):
        kind = argument(node, 0, "type")
        if (position := argument(node, 1, "index")) is not None:
            return string_value(kind) == "cuda" and is_own_index(program, position)
        return names_accelerator(program, kind) or is_rank(program, kind)
    return program.callee(node) in CURRENT_DEVICE and not node.args


def is_own_index(program: Program, node: cst.CSTNode) -> bool:
    """Tell whether a number is the index of this process's one GPU."""
    if is_integer(node, 0):
        return not program.analysis(uses_several_gpus)
    return is_rank(program, node) or program.comes_from(node, "torch.cuda.current_device")


def is_own_device(program: Program, node: cst.CSTNode | None) -> bool:
    """Tell whether a value is surely the device that devshim gives this rank."""
    origins = program.origins(node, _unwrap_device)
    return bool(origins) and all(
        program.callee(origin) == "devshim.device"
        or (isinstance(origin, cst.Attribute) and program.callee(origin.value) == "devshim.device")
        for origin in origins
    )


def spelled_device(program: Program, node: cst.CSTNode) -> str | None:
    """Return "accelerator", "mps" or "cpu" for an expression that spells one of them out."""
    if names_accelerator(program, node):
        return "accelerator"
    text = string_value(
        argument(node, 0) if isinstance(node, cst.Call) and program.callee(node) == "torch.device" else node
    )
    return text if text in ("mps", "cpu") else None


def conditions_of(program: Program, test: cst.CSTNode, depth: int = 4) -> list[cst.CSTNode]:
    """Split a test at each `and`, also through variables such as `use_cuda`."""
    conditions = []
    for origin in program.origins(test):
        if depth and isinstance(origin, cst.BooleanOperation) and isinstance(origin.operator, cst.And):
            conditions += conditions_of(program, origin.left, depth - 1) + conditions_of(
                program, origin.right, depth - 1
            )
        else:
            conditions.append(origin)
    return conditions


def device_arguments(program: Program) -> list[cst.BaseExpression]:
    """Return the arguments that torch will read as devices."""
    found = []
    for call in program.tree.all(cst.Call):
        name = program.callee(call)
        method = "" if name else method_name(call) or ""
        if method == "to" or name == "torch.device":
            found.append(argument(call, 0, "device"))
        elif name == "torch.load":
            found.append(argument(call, 1, "map_location"))
        elif method.startswith("new_") or (name.startswith("torch.") and _takes_any_device(name)):
            found.append(argument(call, None, "device"))
    return [value for value in found if value]


def uses_several_gpus(program: Program) -> bool:
    """Tell whether the file names a GPU other than the first, so that "cuda:0" means one of several."""
    indices = [argument(call, 0, "device") for call in program.method_calls("cuda", "to")]
    indices += [argument(call, 1, "index") for call in program.calls("torch.device")]
    texts = [string_value(node) or "" for node in program.tree.all(cst.SimpleString)]
    return any(isinstance(index, cst.Integer) and not is_integer(index, 0) for index in indices) or any(
        re.fullmatch(r"cuda:[1-9]\d*", text) for text in texts
    )


def _takes_any_device(function: str) -> bool:
    return function not in ("torch.Generator", *GRAD_SCALERS) and not function.startswith("torch.cuda.")


def _unwrap_device(program: Program, call: cst.Call) -> cst.BaseExpression | None:
    return argument(call, 0) if program.callee(call) in ("torch.device", "str") and len(call.args) == 1 else None
