"""Edits `.cuda()`, a model's move, and the DDP and DataParallel wrappers."""

import libcst as cst

from ..analysis import devices, models
from ..analysis.program import Program
from ..analysis.ranks import XM, runs_on_some_ranks
from ..analysis.syntax import argument, method_name, receiver, takes_only
from ..rewriter import Rewriter, call, expression, method

# These tune DDP, and don't change its result.
_DDP_OPTIONS = ("output_device", "find_unused_parameters", "gradient_as_bucket_view", "static_graph", "bucket_cap_mb")


def edit_wrappers(program: Program, rewriter: Rewriter) -> None:
    """`DDP(model)` becomes `devshim.replicate(model)`, and so `model.module` becomes `model`."""
    replaced = set()
    for wrapper in program.calls(*models.WRAPPERS):
        model = argument(wrapper, 0, "module")
        if model and takes_only(wrapper, "module", "device_ids", *_DDP_OPTIONS, "broadcast_buffers"):
            replaced.add(wrapper)
            model = _without_move(program, model)
            is_replicated = program.callee(model) == "devshim.replicate" or _converts_batch_norm(program, model)
            rewriter.replace(wrapper, model if is_replicated else call("devshim.replicate", model))
    for attribute in program.tree.all(cst.Attribute):
        if attribute.attr.value == "module" and replaced.intersection(program.origins(attribute.value, _unwrap_move)):
            rewriter.replace(attribute, attribute.value)
    for conversion in program.calls(models.CONVERT_BATCHNORM):
        if _converts_batch_norm(program, conversion):
            model = _without_move(program, conversion.args[0].value)
            rewriter.replace(conversion, call("devshim.replicate", model, sync_batchnorm=expression("True")))
    for broadcast in program.calls(f"{XM}.broadcast_master_param"):
        rewriter.replace(broadcast, broadcast.with_changes(func=expression("devshim.replicate")))


def edit_moves(program: Program, rewriter: Rewriter) -> None:
    for move in program.method_calls("cuda", "to"):
        if not _moves_to_own_device(program, move):
            continue
        moved = receiver(move)
        if program.callee(moved) in (*models.WRAPPERS, "devshim.replicate"):
            rewriter.replace(move, moved)
        elif _should_replicate(program, move):
            rewriter.replace(move, call("devshim.replicate", moved))
        elif models.is_model(program, moved):
            # On XLA, `.to` makes new parameters, and an optimizer that exists already would go on with the old ones.
            rewriter.replace(move, call("devshim.to_device", moved))
        elif method_name(move) == "cuda" and (non_blocking := argument(move, 1, "non_blocking")):
            rewriter.replace(move, call(method(moved, "to"), expression("devshim.device()"), non_blocking=non_blocking))
        elif method_name(move) == "cuda":
            rewriter.replace(move, call("devshim.to_device", moved))


def _moves_to_own_device(program: Program, node: cst.CSTNode) -> bool:
    if not isinstance(node, cst.Call) or program.callee(node) or method_name(node) not in ("cuda", "to"):
        return False
    if program.definition(node.func) or program.callee(receiver(node)) == "super":  # A class's own `cuda` or `to`.
        return False
    if not takes_only(node, "device", "non_blocking") or (
        method_name(node) == "to" and len(node.args) > 1 and not node.args[1].keyword
    ):
        return False
    device = argument(node, 0, "device")
    if device is None:
        return method_name(node) == "cuda" and not program.analysis(devices.uses_several_gpus)
    return devices.is_own_device(program, device) or devices.is_own_index(program, device)


def _should_replicate(program: Program, move: cst.Call) -> bool:
    tree = program.tree
    moved = receiver(move)
    if not models.is_model(program, moved) or runs_on_some_ranks(program, move):
        return False
    if models.is_module_class(program, tree.enclosing(move, cst.ClassDef)):  # A layer is replicated with its model.
        return False
    model = models.identities(program, moved)
    wrappers = program.calls(*models.WRAPPERS, *models.PLACEMENTS, f"{XM}.broadcast_master_param")
    return not any(
        tree.scope[wrapper] is tree.scope[move]
        and tree.contains(tree.block_of(wrapper), move)
        and wrapper.args
        and model & models.identities(program, wrapper.args[0].value)
        for wrapper in wrappers
    )


def _converts_batch_norm(program: Program, node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and program.callee(node) == models.CONVERT_BATCHNORM and len(node.args) == 1


def _without_move(program: Program, model: cst.BaseExpression) -> cst.BaseExpression:
    return receiver(model) if _moves_to_own_device(program, model) else model


def _unwrap_move(program: Program, node: cst.Call) -> cst.BaseExpression | None:
    if program.callee(node) == "torch.compile":
        return argument(node, 0, "model")
    return receiver(node) if method_name(node) in ("cuda", "to") and not program.callee(node) else None
