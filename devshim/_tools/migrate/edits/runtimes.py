"""Edits the calls of `torch.distributed` and torch_xla that devshim has a form of."""

import ast

from ..editor import Editor
from ..program import XM, Program
from ..tree import arguments, constant, last_name

_DIST = "torch.distributed"
_XR = "torch_xla.runtime"
_XMP = "torch_xla.distributed.xla_multiprocessing"

# For each function, its parameters and its replacement. A call with other arguments than these stays.
_REPLACEMENTS: dict[str, dict[tuple[str, ...], str]] = {
    "torch.cuda.synchronize": {(): "devshim.mark_step(wait=True)", ("device",): "devshim.mark_step(wait=True)"},
    "torch.accelerator.synchronize": {(): "devshim.mark_step(wait=True)"},
    "torch.nn.SyncBatchNorm.convert_sync_batchnorm": {("module",): "{module}"},
    f"{_DIST}.get_rank": {(): "devshim.rank()"},
    f"{_DIST}.get_world_size": {(): "devshim.world_size()"},
    f"{_DIST}.barrier": {(): "devshim.barrier()"},
    f"{XM}.get_ordinal": {(): "devshim.rank()"},
    f"{_XR}.global_ordinal": {(): "devshim.rank()"},
    f"{XM}.get_local_ordinal": {(): "devshim.world().local_rank"},
    f"{_XR}.local_ordinal": {(): "devshim.world().local_rank"},
    f"{XM}.xrt_world_size": {(): "devshim.world_size()"},
    f"{_XR}.world_size": {(): "devshim.world_size()"},
    f"{XM}.is_master_ordinal": {(): "(devshim.world().local_rank == 0)"},
    f"{XM}.mark_step": {(): "devshim.mark_step()", ("wait",): "devshim.mark_step(wait={wait})"},
    "torch_xla.sync": {(): "devshim.mark_step()", ("wait",): "devshim.mark_step(wait={wait})"},
    f"{XM}.wait_device_ops": {(): "devshim.mark_step(wait=True)"},
    f"{XM}.rendezvous": {("tag",): "devshim.barrier()"},
    f"{XM}.all_gather": {("value",): "devshim.gather({value})"},
    f"{XM}.send_cpu_data_to_device": {("datas", "device"): "devshim.to_device({datas}, {device})"},
    f"{_XMP}.MpModelWrapper": {("model",): "{model}"},
}
_OPS = {
    f"{_DIST}.ReduceOp.SUM": "sum",
    f"{_DIST}.ReduceOp.AVG": "mean",
    f"{_DIST}.ReduceOp.MIN": "min",
    f"{_DIST}.ReduceOp.MAX": "max",
    f"{XM}.REDUCE_SUM": "sum",
    f"{XM}.REDUCE_MIN": "min",
    f"{XM}.REDUCE_MAX": "max",
    "numpy.sum": "sum",
    "numpy.mean": "mean",
    "sum": "sum",
    "min": "min",
    "max": "max",
}


def edit_simple_calls(program: Program, editor: Editor) -> None:
    for call in program.calls(*_REPLACEMENTS):
        for parameters, template in _REPLACEMENTS[program.callee(call)].items():
            given = arguments(call, *parameters)
            if given is not None and len(given) == len(parameters):
                editor.replace(call, template.format(**{name: program.operand(given[name]) for name in given}))
    for call in program.calls(f"{XM}.master_print"):
        if all(keyword.arg == "flush" for keyword in call.keywords):
            editor.replace(call.func, "devshim.print")
    for call in program.calls(f"{_DIST}.init_process_group", f"{_DIST}.destroy_process_group"):
        if program.is_statement(call):
            editor.remove(program.statement(call))


def edit_xla_steps(program: Program, editor: Editor) -> None:
    """`devshim.backward` reduces the gradients, so these calls can go only where the file has it."""
    if not program.calls("devshim.backward"):
        return
    for call in program.calls(f"{XM}.reduce_gradients"):
        if arguments(call, "optimizer") and program.is_statement(call):
            editor.remove(program.statement(call))
    for call in program.calls(f"{XM}.optimizer_step"):
        given = arguments(call, "optimizer", "barrier")
        if given and editor.is_alone(statement := program.statement(call)) and program.is_statement(call):
            editor.replace(call, f"{program.operand(given['optimizer'])}.step()")
            if "barrier" in given:
                editor.insert_after(statement, "devshim.mark_step()")


def edit_collectives(program: Program, editor: Editor) -> None:
    for call in program.calls(f"{XM}.mesh_reduce"):
        given = arguments(call, "tag", "data", "reduce_fn")
        if given and (op := _op(program, given.get("reduce_fn"))):
            editor.replace(call, f'devshim.reduce({program.code(given["data"])}, "{op}")')
    for call in program.calls(f"{XM}.all_reduce"):
        given = arguments(call, "reduce_type", "inputs")
        # Given a list, it works in place, and then its result is not used.
        if given and (op := _op(program, given.get("reduce_type"))) and not program.is_statement(call):
            editor.replace(call, f'devshim.reduce({program.code(given["inputs"])}, "{op}")')
    for call in program.calls(f"{_DIST}.all_reduce"):
        given = arguments(call, "tensor", "op")
        if given and (op := _op(program, given["op"]) if "op" in given else "sum"):
            _write_in_place(program, editor, call, given["tensor"], "devshim.reduce", f'"{op}"')
    for call in program.calls(f"{_DIST}.broadcast"):
        if (given := arguments(call, "tensor", "src")) and len(given) == 2:
            _write_in_place(program, editor, call, given["tensor"], "devshim.broadcast", program.code(given["src"]))


def edit_launches(program: Program, editor: Editor) -> None:
    for call in program.calls("torch.multiprocessing.spawn", f"{_XMP}.spawn", "torch_xla.launch"):
        is_xla = program.callee(call).startswith("torch_xla")
        given = arguments(call, "fn", "args", "nprocs", "join", "start_method")
        if not given or ("join" in given and constant(given["join"]) is not True):
            continue
        parts = [program.code(given["fn"])]
        if "args" in given:
            parts.append(f"args={program.code(given['args'])}")
        nprocs = given.get("nprocs")
        if is_xla:  # torch_xla starts one process or all of them, and nothing in between.
            parts += ["nprocs=1"] if constant(nprocs) == 1 else []
        elif nprocs is None:
            parts.append("nprocs=1")
        elif not all(program.callee(value).endswith(".device_count") for value in program.values(nprocs)):
            parts.append(f"nprocs={program.code(nprocs)}")
        editor.replace(call, f"devshim.spawn({', '.join(parts)})")


def _op(program: Program, node: ast.expr | None) -> str | None:
    return _OPS.get(program.name(node) or str(constant(node)))


def _write_in_place(
    program: Program, editor: Editor, call: ast.Call, tensor: ast.expr, function: str, option: str
) -> None:
    """torch's collectives write into their argument, behind autograd's back, and so do their replacements."""
    # The tensor is named twice, so it must hold no call. Gradients are `devshim.backward`'s to reduce.
    is_plain = not any(isinstance(node, ast.Call) or last_name(node) == "grad" for node in ast.walk(tensor))
    if is_plain and program.is_statement(call):
        code = program.operand(tensor)
        editor.replace(call, f"{code}.detach().copy_({function}({code}, {option}))")
