"""Recognises models: by their class, or by methods that only a `torch.nn.Module` has."""

import libcst as cst

from .program import Program
from .ranks import DDP
from .syntax import argument, method_name, receiver

WRAPPERS = (*DDP, "torch.nn.DataParallel", "torch.nn.parallel.DataParallel")
CONVERT_BATCHNORM = "torch.nn.SyncBatchNorm.convert_sync_batchnorm"
PLACEMENTS = ("devshim.replicate", "devshim.shard")
MODEL_WRAPPER = "torch_xla.distributed.xla_multiprocessing.MpModelWrapper"

_FUNCTIONS_THAT_KEEP_THE_MODEL = {
    *(*WRAPPERS, *PLACEMENTS, CONVERT_BATCHNORM, MODEL_WRAPPER),
    *("devshim.to_device", "torch.compile"),
}
_METHODS_THAT_KEEP_THE_MODEL = {"to", "cuda", "cpu", "train", "eval", "apply", "float", "double", "half", "bfloat16"}
_MODULE_METHODS = ("parameters", "named_parameters", "modules", "eval", "zero_grad")


def identities(program: Program, node: cst.CSTNode | None) -> set[cst.CSTNode]:
    """Return where a model was made, looking through moves and wrappers. Two names for one model share an entry."""
    return set(program.origins(node, _unwrap_model))


def is_model(program: Program, node: cst.CSTNode) -> bool:
    used_as_models = program.analysis(_used_as_models)
    return any(origin in used_as_models or _builds_model(program, origin) for origin in identities(program, node))


def is_module_class(program: Program, definition: cst.CSTNode | None) -> bool:
    return any(name.startswith("torch.nn.") for name in program.bases(definition))


def placed_models(program: Program) -> set[cst.CSTNode]:
    """Return the identities of all that goes through `replicate` or `shard`."""
    placed = set()
    for call in program.calls(*PLACEMENTS):
        model = argument(call, 0, "model")
        for part in model.elements if isinstance(model, cst.List | cst.Tuple) else ():
            placed |= identities(program, part.value)
        placed |= identities(program, model)
    return placed


def _builds_model(program: Program, node: cst.CSTNode) -> bool:
    if isinstance(node, cst.Param):
        return node.annotation is not None and program.name(node.annotation.annotation) == "torch.nn.Module"
    if not isinstance(node, cst.Call):
        return False
    name = program.callee(node)
    package, _, last = name.rpartition(".")
    if package == "torch.nn":
        return last not in ("Parameter", "Buffer") and not last.endswith("Loss")
    if name.startswith("transformers."):
        return "Model" in name or "For" in name
    if package == "torchvision.models" or name == "timm.create_model":
        return True
    return is_module_class(program, program.definition(node.func))


def _used_as_models(program: Program) -> set[cst.CSTNode]:
    uses = [receiver(call) for call in program.method_calls(*_MODULE_METHODS)]
    return {origin for use in uses for origin in identities(program, use)}


def _unwrap_model(program: Program, call: cst.Call) -> cst.BaseExpression | None:
    if name := program.callee(call):
        return call.args[0].value if name in _FUNCTIONS_THAT_KEEP_THE_MODEL and call.args else None
    is_kept = method_name(call) in _METHODS_THAT_KEEP_THE_MODEL and not program.definition(call.func)
    return receiver(call) if is_kept else None
