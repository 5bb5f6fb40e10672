"""Edits the loaders, the backward pass, the seeds and mixed precision."""

import ast
import re

from .. import devices
from ..editor import Editor
from ..program import XM, Program
from ..ranks import is_under_rank_test, mentions_rank
from ..tree import FUNCTIONS, arguments, constant, last_name, receiver

DEVICE_SEEDS = ("torch.cuda.manual_seed", "torch.cuda.manual_seed_all", "torch_xla.manual_seed", f"{XM}.set_rng_state")
_TORCH_SEEDS = ("torch.manual_seed", "torch.random.manual_seed")
_OTHER_SEEDS = ("random.seed", "numpy.random.seed")
_DATA_LOADERS = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")
_XLA_LOADERS = "torch_xla.distributed.parallel_loader"
_AUTOCASTS = ("torch.autocast", "torch.amp.autocast", "torch.amp.autocast_mode.autocast")
_CUDA_AUTOCASTS = ("torch.cuda.amp.autocast", "torch.cuda.amp.autocast_mode.autocast")


def edit_loaders(program: Program, editor: Editor) -> None:
    """The batches stay on the CPU, since the program may read a part of them there. Its own moves do the rest."""
    if program.calls("devshim.loader") or _replace_xla_loaders(program, editor):
        return
    if any(program.name(call.args[-1]) in _DATA_LOADERS for call in program.calls("isinstance") if call.args):
        return
    for call in program.calls(*_DATA_LOADERS):
        if not is_under_rank_test(program, call):
            editor.replace(call, f'devshim.loader({program.code(call)}, device="cpu")')


def _replace_xla_loaders(program: Program, editor: Editor) -> bool:
    """torch_xla's loaders wrap a DataLoader and move its batches, just as `devshim.loader` does."""
    loaders = program.calls(f"{_XLA_LOADERS}.MpDeviceLoader", f"{_XLA_LOADERS}.ParallelLoader")
    for call in loaders:
        if data := (arguments(call, "loader", "device", "devices") or {}).get("loader"):
            outer = program.parent[program.parent[call]]
            whole = outer if isinstance(outer, ast.Call) and receiver(outer, "per_device_loader") is call else call
            editor.replace(whole, f"devshim.loader({program.code(data)})")
    for call, owner in program.method_calls("per_device_loader") if loaders else ():
        if owner not in loaders:
            editor.replace(call, program.code(owner))
    return bool(loaders)


def edit_backward(program: Program, editor: Editor) -> None:
    # An autograd function's `backward` takes gradients, so it can't be what `loss.backward()` calls.
    has_own_method = any(len(each.args.args) - len(each.args.defaults) <= 1 for each in program.methods("backward"))
    if has_own_method or not program.imports("torch"):
        return
    for call, loss in program.method_calls("backward"):
        options = arguments(call, "retain_graph", "create_graph", "inputs")
        if options is not None and not call.args and not is_under_rank_test(program, call):
            given = [program.code(loss), *(f"{name}={program.code(value)}" for name, value in options.items())]
            editor.replace(call, f"devshim.backward({', '.join(given)})")


def edit_seeds(program: Program, editor: Editor) -> None:
    """`devshim.seed` gives each rank its own dropout, which a later seed of the device would undo."""
    for call in program.calls(*_TORCH_SEEDS):
        if len(call.args) == 1 and program.is_statement(call) and _can_seed_everything(program, call):
            editor.replace(call, f"devshim.seed({program.code(call.args[0])})")
            for other in program.calls(*DEVICE_SEEDS):
                is_beside = any(outer in program.block(call) for outer in program.ancestors(other))
                if is_beside and program.is_statement(other) and _has_same_seed(call, other):
                    editor.remove(program.statement(other))


def _can_seed_everything(program: Program, call: ast.Call) -> bool:
    """`devshim.seed` seeds Python and NumPy too, which must not change what the program draws from them."""
    if mentions_rank(call) or is_under_rank_test(program, call) or may_run_in_worker(program, call):
        return False
    others = program.calls(*_OTHER_SEEDS)
    beside = [other for other in others if program.block(other) is program.block(call) and _has_same_seed(call, other)]
    for name in set(_OTHER_SEEDS) - set(map(program.callee, beside)):
        is_repeated = any(isinstance(outer, ast.For | ast.While) for outer in program.ancestors(call))
        if program.calls(name) or (is_repeated and program.references(name.removesuffix("seed"))):
            return False
    return True


def _has_same_seed(first: ast.Call, second: ast.Call) -> bool:
    return list(map(ast.dump, first.args)) == list(map(ast.dump, second.args))


def may_run_in_worker(program: Program, node: ast.AST) -> bool:
    """Tell whether a node is in a dataset's method or a `worker_init_fn`."""
    hooks = {last_name(keyword.value) for keyword in program.all(ast.keyword) if keyword.arg == "worker_init_fn"}
    names = [getattr(outer, "name", "") for outer in program.ancestors(node) if isinstance(outer, FUNCTIONS)]
    return any(
        name in hooks or re.fullmatch(r"__getitem__|__iter__|__call__|seed_worker|worker_\w+", name) for name in names
    )


def edit_autocast(program: Program, editor: Editor) -> None:
    for call in program.calls(*_CUDA_AUTOCASTS):
        if (given := arguments(call, "enabled", "dtype")) is not None:
            _replace_autocast(program, editor, call, given, "torch.float16")
    for call in program.calls(*_AUTOCASTS):
        given = arguments(call, "device_type", "dtype", "enabled")
        if given and devices.names_accelerator(device := given.get("device_type", call)):
            default = "torch.bfloat16" if constant(device) == "xla" else "torch.float16"
            _replace_autocast(program, editor, call, given, default)
    for call in program.calls("torch_xla.amp.autocast"):
        if given := arguments(call, "device", "enabled", "dtype"):
            _replace_autocast(program, editor, call, given, "torch.bfloat16")


def _replace_autocast(
    program: Program, editor: Editor, call: ast.Call, given: dict[str, ast.expr], default_dtype: str
) -> None:
    if not isinstance(program.parent[call], ast.withitem):  # A decorator is called before the ranks may have started.
        return
    dtype = program.code(given["dtype"]) if "dtype" in given else default_dtype
    conditions = [program.operand(given["enabled"])] if "enabled" in given else []
    if conditions == ["True"]:
        conditions = []
    # float16 needs a GradScaler, and the program's is on only on CUDA.
    if not dtype.endswith(".bfloat16") and conditions != ["False"]:
        conditions.append('devshim.device().type == "cuda"')
    enabled = f", enabled={' and '.join(conditions)}" if conditions else ""
    editor.replace(call, f"devshim.autocast({dtype}{enabled})")
