"""Recognises a program's ranks: values that hold one, and code that only some of them run."""

import libcst as cst

from .program import LAUNCHERS, Program
from .syntax import argument, elements_of, index_of, is_integer, statements_of, string_value

XM = "torch_xla.core.xla_model"
DDP = ("torch.nn.parallel.DistributedDataParallel", "torch.nn.parallel.distributed.DistributedDataParallel")
DISTRIBUTED_SAMPLERS = ("torch.utils.data.DistributedSampler", "torch.utils.data.distributed.DistributedSampler")
SET_DEVICE = ("torch.cuda.set_device", "torch.accelerator.set_device_index", "torch.accelerator.set_device_idx")
RANK_FUNCTIONS = (
    *("devshim.rank", "torch.distributed.get_rank", "torch_xla.runtime.global_ordinal", f"{XM}.get_ordinal"),
    *("torch_xla.runtime.local_ordinal", f"{XM}.get_local_ordinal"),
)
IS_MAIN_FUNCTIONS = ("devshim.is_main", f"{XM}.is_master_ordinal")


def is_distributed(program: Program) -> bool:
    """Tell whether the file was written for several processes, with torch's or torch_xla's own calls."""
    launchers = [name for name in LAUNCHERS if name != "devshim.spawn"]
    return bool(program.calls(*DDP, *launchers, "torch.distributed.init_process_group", f"{XM}.optimizer_step"))


def environment_variable(program: Program, node: cst.CSTNode | None) -> str | None:
    """Return "X" for `os.environ["X"]`, `os.environ.get("X")` and `os.getenv("X")`."""
    if isinstance(node, cst.Subscript) and program.name(node.value) == "os.environ":
        return string_value(index_of(node))
    if isinstance(node, cst.Call) and program.callee(node) in ("os.environ.get", "os.getenv"):
        return string_value(argument(node, 0, "key"))
    return None


def is_rank(program: Program, node: cst.CSTNode | None) -> bool:
    """Tell whether a value is this process's rank, global or local."""
    origins = program.origins(node)
    marked = program.analysis(_origins_marked_as_ranks)
    return any(origin in marked or _reads_rank(program, origin) for origin in origins)


def depends_on_rank(program: Program, node: cst.CSTNode, depth: int = 3) -> bool:
    """Tell whether an expression uses the rank, itself or through a few variables."""
    if not program.analysis(_mentions_ranks):
        return False
    tree = program.tree
    parts = [*tree.within(node, cst.Name), *tree.within(node, cst.Attribute), *tree.within(node, cst.Call)]
    for part in parts:
        if is_rank(program, part) or program.comes_from(part, *IS_MAIN_FUNCTIONS):
            return True
        operations = (
            cst.Comparison,
            cst.BooleanOperation,
            cst.BinaryOperation,
            cst.UnaryOperation,
            cst.FormattedString,
        )
        computed = [origin for origin in program.origins(part) if isinstance(origin, operations)]
        if depth and any(depends_on_rank(program, origin, depth - 1) for origin in computed):
            return True
    return False


def is_main_test(program: Program, test: cst.CSTNode) -> bool:
    """Tell whether a condition means "this is rank 0", and nothing else."""
    return all(
        program.callee(origin) in IS_MAIN_FUNCTIONS
        or (
            isinstance(origin, cst.Comparison)
            and len(origin.comparisons) == 1
            and isinstance(origin.comparisons[0].operator, cst.Equal)
            and is_integer(origin.comparisons[0].comparator, 0)
            and is_rank(program, origin.left)
        )
        for origin in program.origins(test) or [test]
    )


def runs_on_some_ranks(program: Program, node: cst.CSTNode, visited: tuple[cst.CSTNode, ...] = ()) -> bool:
    """Tell whether code is under a test of the rank, or in a function that is called under one."""
    if not program.analysis(_mentions_ranks):
        return False
    tree = program.tree
    for outer in tree.ancestors(node):
        if isinstance(outer, cst.If | cst.IfExp) and not tree.contains(outer.test, node):
            if depends_on_rank(program, outer.test):
                return True
        elif isinstance(outer, cst.FunctionDef):
            if any(
                _returns_on_some_ranks(program, line) for line in outer.body.body if tree.end[line] <= tree.start[node]
            ):
                return True
            callers = [] if outer in visited else program.callers(outer)
            return any(runs_on_some_ranks(program, call, (*visited, outer)) for call in callers)
    return False


def is_inside_context(program: Program, node: cst.CSTNode, *names: str, depth: int = 3) -> bool:
    """Tell whether code is in a `with` block of one of these functions, or is only called from such blocks."""
    for outer in program.tree.ancestors(node):
        if isinstance(outer, cst.With) and any(program.callee(item.item) in names for item in outer.items):
            return True
        if isinstance(outer, cst.FunctionDef):
            callers = program.callers(outer) if depth else []
            return bool(callers) and all(is_inside_context(program, call, *names, depth=depth - 1) for call in callers)
    return False


def _returns_on_some_ranks(program: Program, statement: cst.CSTNode) -> bool:
    return (
        isinstance(statement, cst.If)
        and any(isinstance(last, cst.Return) for last in statements_of(statement.body)[-1:])
        and depends_on_rank(program, statement.test)
    )


def _reads_rank(program: Program, node: cst.CSTNode) -> bool:
    if isinstance(node, cst.Attribute):
        # A launcher passes the rank as `--local_rank` or `--rank`, and `devshim.world()` has the same two names.
        # A plain `.rank` is too common (a tensor's, LoRA's) to count in a file that has nothing else about ranks.
        return node.attr.value == "local_rank" or (node.attr.value == "rank" and program.analysis(_mentions_ranks))
    if isinstance(node, cst.Call) and program.callee(node) == "int":
        return environment_variable(program, argument(node, 0)) in ("RANK", "LOCAL_RANK")
    return program.callee(node) in RANK_FUNCTIONS


def _mentions_ranks(program: Program) -> bool:
    return (
        is_distributed(program)
        or bool(program.calls(*RANK_FUNCTIONS, *IS_MAIN_FUNCTIONS, "devshim.spawn", "devshim.world"))
        or any(node.attr.value == "local_rank" for node in program.tree.all(cst.Attribute))
        or any(string_value(node) in ("RANK", "LOCAL_RANK") for node in program.tree.all(cst.SimpleString))
    )


def _origins_marked_as_ranks(program: Program) -> set[cst.CSTNode]:
    """Collect a launched function's first parameter, and what DDP is given as its device."""
    marked: set[cst.CSTNode] = set()
    for call in program.calls(*LAUNCHERS):
        launched = argument(call, 0, "fn")
        function = launched and program.definition(launched)
        if isinstance(function, cst.FunctionDef):
            marked.update(function.params.params[:1])
    for call in program.calls(*DDP):
        for device in elements_of(argument(call, 1, "device_ids")) or []:
            marked.update(
                origin for origin in program.origins(device) if not isinstance(origin, cst.Call | cst.Integer)
            )
    return marked
