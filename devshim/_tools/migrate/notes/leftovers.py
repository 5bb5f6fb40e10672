"""Notes on all that still names CUDA, torch.distributed or torch_xla after the edits."""

import libcst as cst

from .. import messages
from ..analysis import devices, models
from ..analysis.program import Program
from ..analysis.ranks import DISTRIBUTED_SAMPLERS, XM, environment_variable
from ..analysis.syntax import argument, string_value
from ..analysis.variables import module_of
from ..edits.training import DEVICE_SEEDS, TORCH_SEEDS
from .note import Notes, quoted

_PACKAGES = (
    "torch.cuda.",
    "torch.accelerator.",
    "torch.distributed.",
    "torch_xla.",
    "apex.",
    "torch.multiprocessing.spawn",
)
_HARMLESS = ("torch.cuda.empty_cache", "torch.cuda.OutOfMemoryError", "torch.distributed.is_available")
_NOTED_ELSEWHERE = (*devices.AVAILABILITY_TESTS, *DEVICE_SEEDS, *DISTRIBUTED_SAMPLERS, f"{XM}.save")

# The first entry whose text is in the name gives the cure.
_CURES = {
    "device_count": "For the number of ranks, call devshim.world_size() in a rank. spawn uses every device by default.",
    "Tensor": "Make the tensor with dtype= and device=devshim.device().",
    "current_accelerator": "Use devshim.device().",
    "Event": "To time a step, call devshim.mark_step(wait=True) and read the clock.",
    "autocast": "Use `with devshim.autocast():` inside the function.",
    "gather": "Use devshim.gather, which returns all ranks' values joined.",
    "optimizer_step": "Call optimizer.step(), and let devshim.backward reduce the gradients.",
    "educe": "Use devshim.reduce for values. Gradients need nothing: devshim.backward reduces them.",
    "broadcast": "Use devshim.broadcast, which returns the value.",
    "MpSerialExecutor": "Use `with devshim.main_first():`.",
    "spawn": "Use devshim.spawn(fn, args).",
    "DataParallel": "Use devshim.replicate(model), or devshim.shard(model) for a model that doesn't fit one device.",
    "data_parallel": "Remove it: devshim starts one rank for each device.",
    "set_device": "Remove it: devshim gives each rank its device.",
    "cuda.device": "Remove it: devshim gives each rank its device.",
    "torch.cuda.": 'Remove it, or keep it under `if devshim.device().type == "cuda":`.',
    "torch_xla.": 'Remove it, or keep it and its import under `if devshim.world().backend == "xla":`.',
    "": "It needs a process group or a device that not every backend has. Remove it, or use devshim's own call.",
}


def unportable_calls(program: Program) -> Notes:
    for node, name in program.references.items():
        is_unportable = name.startswith(_PACKAGES) or name in (*models.WRAPPERS, "torch.nn.parallel.data_parallel")
        if not is_unportable or name in (*_HARMLESS, *_NOTED_ELSEWHERE) or _is_under_backend_test(program, node):
            continue
        if name.endswith("GradScaler"):
            yield node, messages.GRAD_SCALER
        elif not name.startswith("torch.distributed.ReduceOp") and not _is_alias_definition(program, node):
            cure = next(cure for text, cure in _CURES.items() if text in name)
            yield node, messages.NO_PORTABLE_FORM.format(name=name, cure=cure)
    for statement in program.tree.all(cst.ImportFrom):
        if isinstance(statement.names, cst.ImportStar) and module_of(statement).startswith("torch"):
            yield statement, messages.STAR_IMPORT.format(name=module_of(statement))


def devices_and_tests(program: Program) -> Notes:
    tree = program.tree
    for call in program.method_calls("cuda"):
        if not program.definition(call.func) and not _is_under_backend_test(program, call):
            yield call, messages.DEVICE_NAME.format(name=f"`{quoted(call)}`")
    strings: list[cst.CSTNode] = [
        node
        for node in tree.all(cst.SimpleString)
        if devices.ACCELERATOR_NAME.fullmatch(node.raw_value) or node.raw_value in ("cuda:", "cuda:{}", "cuda:%d")
    ]
    strings += [tree.parent[node] for node in tree.all(cst.FormattedStringText) if node.value == "cuda:"]
    for node in strings:
        outer = tree.parent[tree.parent[node]]
        if program.callee(outer) in devices.GRAD_SCALERS:
            yield node, messages.GRAD_SCALER
        elif not _is_only_compared(program, node) and not _is_under_backend_test(program, node):
            yield node, messages.DEVICE_NAME.format(name=quoted(node))
    for call in program.calls(*devices.AVAILABILITY_TESTS):
        if _has_an_effect(program, call):
            yield call, messages.AVAILABILITY


def environment_variables(program: Program) -> Notes:
    for node in (*program.tree.all(cst.Subscript), *program.calls("os.environ.get", "os.getenv")):
        variable = environment_variable(program, node)
        if variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE") and node not in program.variables.targets:
            cure = "Use devshim.rank() and devshim.world_size(), which work under every launcher."
            yield node, messages.NO_PORTABLE_FORM.format(name=f"The variable {variable}", cure=cure)
        elif variable == "CUDA_VISIBLE_DEVICES" and node in program.variables.targets:
            cure = "Set it in the shell: devshim starts one rank for each GPU that it sees there."
            yield node, messages.NO_PORTABLE_FORM.format(name=f"Setting {variable}", cure=cure)


def seeds_and_precision(program: Program) -> Notes:
    for call in program.calls(*TORCH_SEEDS, *DEVICE_SEEDS):
        yield call, messages.SEED
    for call in program.calls("devshim.autocast"):
        dtype = argument(call, 0, "dtype")
        if dtype and program.name(dtype) in ("torch.float16", "torch.half"):
            yield call, messages.FLOAT16


def _is_only_compared(program: Program, node: cst.CSTNode) -> bool:
    """Recognise `device.type == "cuda"` and `add_argument(choices=["cuda", "cpu"])`, which place nothing."""
    parent = program.tree.parent[node]
    return isinstance(parent, cst.Comparison | cst.ComparisonTarget | cst.Element | cst.Index) or (
        isinstance(parent, cst.DictElement) and parent.key is node
    )


def _is_alias_definition(program: Program, node: cst.CSTNode) -> bool:
    """In `amp = torch.cuda.amp`, it is the uses of `amp` that count."""
    parent = program.tree.parent[node]
    return isinstance(parent, cst.Assign) and bool(program.name(parent.targets[0].target))


def _is_under_backend_test(program: Program, node: cst.CSTNode) -> bool:
    tree = program.tree
    for outer in tree.ancestors(node):
        if isinstance(outer, cst.If | cst.IfExp) and tree.contains(outer.body, node):
            if any(string_value(text) in ("cuda", "xla") for text in tree.within(outer.test, cst.SimpleString)):
                return True
            if any(
                program.callee(part) == "torch.cuda.is_available" for part in devices.conditions_of(program, outer.test)
            ):
                return True
    return False


def _has_an_effect(program: Program, call: cst.Call) -> bool:
    """A test whose result nothing reads any more, or only `pin_memory=` or `print`, changes no answer."""
    tree = program.tree
    uses: list[cst.CSTNode] = [call]
    if assign := tree.enclosing(call, cst.Assign):
        variable = program.variables.of(assign.targets[0].target)
        if isinstance(assign.value, cst.BooleanOperation) or assign.value is call:
            names = [*tree.all(cst.Name), *tree.all(cst.Attribute)]
            uses = [
                node
                for node in names
                if program.variables.of(node) == variable and node not in program.variables.targets
            ]
    for use in uses:
        arg = tree.enclosing(use, cst.Arg)
        if not arg or not (
            program.callee(tree.parent[arg]) == "print" or (arg.keyword and arg.keyword.value == "pin_memory")
        ):
            return True
    return False
