"""Edits torch_xla's calls."""

import libcst as cst

from ..analysis.models import MODEL_WRAPPER
from ..analysis.program import Program
from ..analysis.ranks import XM
from ..analysis.syntax import argument, is_constant, string_value, takes_only
from ..rewriter import Rewriter, call, expression, method

_RUNTIME = "torch_xla.runtime"
_CALLS_WITHOUT_ARGUMENTS = {
    f"{XM}.get_ordinal": "devshim.rank()",
    f"{_RUNTIME}.global_ordinal": "devshim.rank()",
    f"{XM}.get_local_ordinal": "devshim.world().local_rank",
    f"{_RUNTIME}.local_ordinal": "devshim.world().local_rank",
    f"{XM}.xrt_world_size": "devshim.world_size()",
    f"{_RUNTIME}.world_size": "devshim.world_size()",
    f"{XM}.is_master_ordinal": "devshim.world().local_rank == 0",
}
_OPS = {"REDUCE_SUM": "sum", "REDUCE_MIN": "min", "REDUCE_MAX": "max", "REDUCE_MUL": "prod"}
_OPS_BY_FUNCTION = {"sum": "sum", "min": "min", "max": "max", "numpy.mean": "mean", "numpy.sum": "sum"}


def edit_runtime_calls(program: Program, rewriter: Rewriter) -> None:
    for node in program.calls(*_CALLS_WITHOUT_ARGUMENTS):
        if not node.args:
            rewriter.replace(node, _CALLS_WITHOUT_ARGUMENTS[program.callee(node)])
    for node in program.calls(f"{XM}.is_master_ordinal"):
        if is_constant(argument(node, 0, "local"), "False"):
            rewriter.replace(node, "devshim.is_main()")


def edit_helpers(program: Program, rewriter: Rewriter) -> None:
    for node in program.calls(f"{XM}.mark_step", "torch_xla.sync"):
        if takes_only(node, "wait"):
            rewriter.replace(node, call("devshim.mark_step", wait=argument(node, 0, "wait")))
    for node in program.calls(f"{XM}.master_print"):
        if all(arg.keyword is None or arg.keyword.value == "flush" for arg in node.args):
            rewriter.replace(node, node.with_changes(func=expression("devshim.print")))
    for node in program.calls(f"{XM}.send_cpu_data_to_device"):
        if len(node.args) == 2 and not any(arg.keyword or arg.star for arg in node.args):
            rewriter.replace(node, node.with_changes(func=expression("devshim.to_device")))
    for node in program.calls(MODEL_WRAPPER):
        if model := argument(node, 0, "model"):
            rewriter.replace(node, model)


def edit_steps(program: Program, rewriter: Rewriter) -> None:
    """`devshim.backward` reduces the gradients, so these calls can go only where the file has it."""
    if not program.calls("devshim.backward"):
        return
    for node in program.calls(f"{XM}.reduce_gradients"):
        if takes_only(node, "optimizer"):
            rewriter.remove_call(node)
    for node in program.calls(f"{XM}.optimizer_step"):
        optimizer = argument(node, 0, "optimizer")
        barrier = argument(node, 1, "barrier")
        if optimizer is None or not takes_only(node, "optimizer", "barrier"):
            continue
        step = call(method(optimizer, "step"))
        if barrier is None or is_constant(barrier, "False"):
            rewriter.replace(node, step)
        elif is_constant(barrier, "True") and (statement := program.tree.statement_of(node)):
            line = program.tree.parent[statement]
            if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
                stepping = line.with_changes(body=[cst.Expr(step)])
                rewriter.replace_node(line, stepping, cst.SimpleStatementLine([cst.Expr(call("devshim.mark_step"))]))


def edit_collectives(program: Program, rewriter: Rewriter) -> None:
    for node in program.calls(f"{XM}.rendezvous"):
        if takes_only(node, "tag") and program.tree.statement_of(node):
            rewriter.replace(node, "devshim.barrier()")
    for node in program.calls(f"{XM}.all_gather"):
        if (value := argument(node, 0, "value")) and takes_only(node, "value"):
            rewriter.replace(node, call("devshim.gather", value))
    for node in program.calls(f"{XM}.all_reduce"):
        kind = argument(node, 0, "reduce_type")
        value = argument(node, 1, "inputs")
        # Given a list, it works in place.
        is_list = any(isinstance(origin, cst.List | cst.ListComp) for origin in program.origins(value))
        if kind and value and takes_only(node, "reduce_type", "inputs") and not is_list:
            op = string_value(kind) or _OPS.get(program.name(kind).removeprefix(f"{XM}."))
            if op in _OPS.values() and not program.tree.statement_of(node):
                rewriter.replace(node, call("devshim.reduce", value, cst.SimpleString(f'"{op}"')))
    for node in program.calls(f"{XM}.mesh_reduce"):
        value = argument(node, 1, "data")
        function = argument(node, 2, "reduce_fn")
        if value and function and (op := _OPS_BY_FUNCTION.get(program.name(function))):
            rewriter.replace(node, call("devshim.reduce", value, cst.SimpleString(f'"{op}"')))
