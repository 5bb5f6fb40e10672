"""Edits the backward pass, seeding and mixed precision."""

import libcst as cst

from ..analysis import devices
from ..analysis.program import Program
from ..analysis.ranks import XM, depends_on_rank, runs_on_some_ranks
from ..analysis.syntax import argument, code_of, receiver, takes_only
from ..rewriter import Rewriter, call, expression

TORCH_SEEDS = ("torch.manual_seed", "torch.random.manual_seed")
DEVICE_SEEDS = (
    *("torch.cuda.manual_seed", "torch.cuda.manual_seed_all", "torch.cuda.random.manual_seed"),
    *("torch.cuda.random.manual_seed_all", "torch_xla.manual_seed", f"{XM}.set_rng_state"),
)
_OTHER_SEEDS = ("random.seed", "numpy.random.seed")


def edit_backward(program: Program, rewriter: Rewriter) -> None:
    for node in program.method_calls("backward"):
        options = [arg.keyword.value if arg.keyword else None for arg in node.args]
        if (
            all(option in ("retain_graph", "create_graph", "inputs") for option in options)
            and is_tensors_backward(program, node)
            and not runs_on_some_ranks(program, node)
        ):
            arguments = [cst.Arg(receiver(node)), *node.args]
            rewriter.replace(node, cst.Call(expression("devshim.backward"), arguments))


def is_tensors_backward(program: Program, node: cst.Call) -> bool:
    """Tell `loss.backward()` from a method of the same name in one of the user's classes."""
    uses_torch = program.imports_any("torch", "torch_xla", "torchvision", "transformers", "devshim")
    return uses_torch and not program.definition(node.func) and program.callee(receiver(node)) != "super"


def edit_seeds(program: Program, rewriter: Rewriter) -> None:
    tree = program.tree
    covered = [node for node in program.calls(*TORCH_SEEDS) if _can_become_devshim_seed(program, node)]
    for node in covered:
        rewriter.replace(node, call("devshim.seed", node.args[0].value))
    for node in program.calls(*DEVICE_SEEDS):
        if len(node.args) == 1 and any(
            tree.scope[other] is tree.scope[node]
            and tree.contains(tree.block_of(other), node)
            and _same_seed(node, other)
            for other in (*covered, *program.calls("devshim.seed"))
        ):
            rewriter.remove_call(node)


def edit_mixed_precision(program: Program, rewriter: Rewriter) -> None:
    """The dtype stays what it was. CUDA's default is float16, and XLA's is bfloat16."""
    for node in program.calls("torch.cuda.amp.autocast", "torch.cuda.amp.autocast_mode.autocast"):
        if takes_only(node, "enabled", "dtype"):
            dtype = argument(node, 1, "dtype") or expression("torch.float16")
            _replace_autocast(program, rewriter, node, dtype, argument(node, 0, "enabled"))
    for node in program.calls(*devices.AUTOCASTS):
        device = argument(node, 0, "device_type")
        if (
            device
            and devices.names_accelerator(program, device)
            and takes_only(node, "device_type", "dtype", "enabled")
        ):
            default = expression("torch.float16") if "cuda" in code_of(device) else None
            _replace_autocast(
                program, rewriter, node, argument(node, 1, "dtype") or default, argument(node, 2, "enabled")
            )
    for node in program.calls("torch_xla.amp.autocast"):
        if takes_only(node, "device", "enabled", "dtype"):
            _replace_autocast(program, rewriter, node, argument(node, 2, "dtype"), argument(node, 1, "enabled"))


def _replace_autocast(
    program: Program,
    rewriter: Rewriter,
    node: cst.Call,
    dtype: cst.BaseExpression | None,
    enabled: cst.BaseExpression | None,
) -> None:
    # A decorator is called when its function is defined, which may be before the ranks start.
    if not isinstance(program.tree.parent[node], cst.Decorator):
        rewriter.replace(node, call("devshim.autocast", *([dtype] if dtype else []), enabled=enabled))


def _can_become_devshim_seed(program: Program, node: cst.Call) -> bool:
    """`devshim.seed` seeds Python and NumPy too, which must not undo what the program does with them."""
    tree = program.tree
    if len(node.args) != 1 or node.args[0].star or not tree.statement_of(node) or depends_on_rank(program, node):
        return False
    if runs_on_some_ranks(program, node) or _is_in_loader_worker(program, node):
        return False
    others = program.calls(*_OTHER_SEEDS)
    neighbours = [other for other in others if tree.block_of(other) is tree.block_of(node)]
    if any(tree.start[other] < tree.start[node] and not _same_seed(node, other) for other in neighbours):
        return False
    unseeded_here = {name.rpartition(".")[0] for name in _OTHER_SEEDS} - {
        program.callee(other).rpartition(".")[0] for other in neighbours
    }
    for package in unseeded_here:
        seeds = program.calls(f"{package}.seed")
        is_used = any(name.startswith(f"{package}.") for name in program.references.values())
        if seeds or (is_used and tree.loops_around(node)):
            return False
    return True


def _is_in_loader_worker(program: Program, node: cst.Call) -> bool:
    function = program.tree.enclosing(node, cst.FunctionDef)
    if function is None:
        return False
    hooks = [argument(other, None, "worker_init_fn") for other in program.tree.all(cst.Call)]
    return function.name.value in ("__getitem__", "__iter__") or any(
        hook and program.definition(hook) is function for hook in hooks
    )


def _same_seed(first: cst.Call, second: cst.Call) -> bool:
    return bool(first.args and second.args) and code_of(first.args[0].value) == code_of(second.args[0].value)
