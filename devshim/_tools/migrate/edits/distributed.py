"""Edits `torch.distributed`'s calls and the launch of the ranks."""

import libcst as cst

from ..analysis.program import LAUNCHERS, Program
from ..analysis.ranks import environment_variable, is_distributed
from ..analysis.syntax import argument, is_constant, is_integer, takes_only
from ..rewriter import Rewriter, call, expression, method

_DIST = "torch.distributed"
_CALLS_WITHOUT_ARGUMENTS = {
    f"{_DIST}.get_rank": "devshim.rank()",
    f"{_DIST}.get_world_size": "devshim.world_size()",
    f"{_DIST}.is_initialized": "devshim.world_size() > 1",
}
_VARIABLES = {
    "RANK": "devshim.rank()",
    "LOCAL_RANK": "devshim.world().local_rank",
    "WORLD_SIZE": "devshim.world_size()",
}
_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}
_DEVICE_COUNTS = ("torch.cuda.device_count", "torch.accelerator.device_count")


def edit_setup(program: Program, rewriter: Rewriter) -> None:
    for node in program.calls(f"{_DIST}.init_process_group"):
        rewriter.remove_call(node)
    for node in program.calls(f"{_DIST}.destroy_process_group"):
        if not node.args:
            rewriter.remove_call(node)
    for node in program.calls(*_CALLS_WITHOUT_ARGUMENTS):
        if not node.args:
            rewriter.replace(node, _CALLS_WITHOUT_ARGUMENTS[program.callee(node)])
    for node in program.calls("int") if is_distributed(program) else ():
        variable = environment_variable(program, argument(node, 0))
        if variable in _VARIABLES and len(node.args) == 1:
            rewriter.replace(node, _VARIABLES[variable])


def edit_collectives(program: Program, rewriter: Rewriter) -> None:
    """torch's collectives write into their argument, behind autograd's back, and so do their replacements."""
    for node in program.calls(f"{_DIST}.barrier"):
        if takes_only(node, "", "", "device_ids") and all(arg.keyword for arg in node.args):
            rewriter.replace(node, "devshim.barrier()")
    for node in program.calls(f"{_DIST}.all_reduce"):
        given = argument(node, 1, "op")
        op = _OPS.get(program.name(given).removeprefix(f"{_DIST}.ReduceOp.")) if given else "sum"
        is_async = not is_constant(argument(node, None, "async_op") or cst.Name("False"), "False")
        if op and takes_only(node, "tensor", "op", "async_op") and not is_async and argument(node, 2) is None:
            _write_in_place(program, rewriter, node, "devshim.reduce", cst.SimpleString(f'"{op}"'))
    for node in program.calls(f"{_DIST}.broadcast"):
        if (source := argument(node, 1, "src")) and takes_only(node, "tensor", "src"):
            _write_in_place(program, rewriter, node, "devshim.broadcast", source)
    for node in program.calls(f"{_DIST}.broadcast_object_list"):
        objects = argument(node, 0, "object_list")
        statement = program.tree.statement_of(node)
        if statement and isinstance(objects, cst.Name) and takes_only(node, "object_list", "src"):
            value = call("devshim.broadcast", objects, src=argument(node, 1, "src"))
            rewriter.replace_node(statement, cst.Assign([cst.AssignTarget(_whole_list(objects))], value))


def edit_launches(program: Program, rewriter: Rewriter) -> None:
    for node in program.calls(*(name for name in LAUNCHERS if name != "devshim.spawn")):
        function = argument(node, 0, "fn")
        is_xla = program.callee(node).startswith("torch_xla.")
        if program.callee(node) == "torch_xla.launch":
            is_plain = takes_only(node, "fn", "args", "start_method")
            nprocs = None
        else:
            join = argument(node, 3, "join")
            is_plain = takes_only(node, "fn", "args", "nprocs", "join", "start_method")
            is_plain = is_plain and (join is None or is_constant(join, "True"))
            nprocs = argument(node, 2, "nprocs") or (None if is_xla else expression("1"))
        if function is None or not is_plain:
            continue
        if nprocs in program.tree.start and _means_every_device(program, nprocs, is_xla):
            nprocs = None
        rewriter.replace(node, call("devshim.spawn", function, args=argument(node, 1, "args"), nprocs=nprocs))


def _means_every_device(program: Program, nprocs: cst.BaseExpression, is_xla: bool) -> bool:
    # torch_xla can start one process or all of them, and nothing in between.
    return all(
        program.callee(origin) in _DEVICE_COUNTS
        or is_constant(origin, "None")
        or (is_xla and isinstance(origin, cst.Integer) and not is_integer(origin, 1))
        for origin in program.origins(nprocs)
    )


def _whole_list(name: cst.Name) -> cst.Subscript:
    return cst.Subscript(name.deep_clone(), [cst.SubscriptElement(cst.Slice(None, None))])


def _write_in_place(
    program: Program, rewriter: Rewriter, node: cst.Call, function: str, option: cst.BaseExpression
) -> None:
    tensor = argument(node, 0, "tensor")
    if tensor is None or not program.tree.statement_of(node):
        return
    # The tensor is named twice, so it must hold no call. Gradients are `devshim.backward`'s to reduce.
    attributes = [attribute.attr.value for attribute in program.tree.within(tensor, cst.Attribute)]
    if not program.tree.within(tensor, cst.Call) and "grad" not in attributes:
        target = call(method(tensor.deep_clone(), "detach"))
        rewriter.replace(node, call(method(target, "copy_"), call(function, tensor, option)))
