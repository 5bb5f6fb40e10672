"""Notes on numbers that cover one rank's samples: collected, reported, or used for a decision."""

import libcst as cst

from .. import messages
from ..analysis import batches
from ..analysis.batches import DataFlow
from ..analysis.program import Program
from ..analysis.ranks import runs_on_some_ranks
from ..analysis.syntax import argument, method_name, receiver
from ..analysis.tree import children
from ..analysis.variables import Variable
from .note import Notes, quoted

_REPORTING_FUNCTIONS = (
    "print",
    "devshim.print",
    "wandb.log",
    "logging.info",
    "logging.debug",
    "logging.warning",
    "mlflow.log_metric",
)
_ACTING_FUNCTIONS = ("devshim.save", "devshim.backward", "torch.save", "sys.exit")
_REPORTING_METHODS = ("add_scalar", "add_scalars", "info", "log", "set_postfix", "set_description", "writerow")


def collected_metrics(program: Program) -> Notes:
    flow = program.analysis(DataFlow)
    # What is added up for a collective call is right, and so is a loss that is added up from its terms.
    used: set[Variable | None] = set()
    for call in program.calls(*batches.COLLECTIVES):
        used |= {program.variables.of(source) for arg in call.args for source in flow.sources(arg.value)}
    for update in program.analysis(batches.updates):
        variable = program.variables.of(update.variable)
        if variable is None or variable in used:
            continue
        if _is_torchmetrics(program, update) or runs_on_some_ranks(program, update.node):
            continue
        if _outlives_the_batch(program, update) and any(flow.is_per_rank(value) for value in update.values):
            is_object = method_name(update.node) in ("update", "add", "add_batch")
            message = messages.METRIC_OBJECT if is_object else messages.SUMMED_METRIC
            yield update.node, message.format(name=quoted(update.variable))


def reported_metrics(program: Program) -> Notes:
    methods = [call for call in program.method_calls(*_REPORTING_METHODS) if program.tree.statement_of(call)]
    for call in (*program.calls(*_REPORTING_FUNCTIONS), *methods):
        if names := _per_rank_names(program, *(arg.value for arg in call.args)):
            yield call, messages.REPORTED_METRIC.format(names=names)


def decisions(program: Program) -> Notes:
    tree = program.tree
    branches: list[cst.If | cst.While] = [*tree.all(cst.If), *tree.all(cst.While)]
    tests = [branch.test for branch in branches if _changes_the_run(program, branch)]
    for call in program.method_calls("step"):
        is_scheduler = program.comes_from(receiver(call), "torch.optim.lr_scheduler.ReduceLROnPlateau")
        if is_scheduler and (metric := argument(call, 0, "metrics")):
            tests.append(metric)
    for test in tests:
        if (names := _per_rank_names(program, test)) and not runs_on_some_ranks(program, test):
            yield test, messages.DECISION.format(names=names)


def _per_rank_names(program: Program, *nodes: cst.CSTNode) -> str:
    """List the names that make these expressions differ between ranks."""
    parts = [part for node in nodes for part in _per_rank_parts(program, node)]
    return ", ".join(dict.fromkeys(f"`{quoted(part)}`" for part in parts))


def _per_rank_parts(program: Program, node: cst.CSTNode) -> list[cst.CSTNode]:
    if not program.analysis(DataFlow).is_per_rank(node):
        return []
    if program.variables.bindings_of(node):
        return [node]
    return [part for child in children(node) for part in _per_rank_parts(program, child)] or [node]


def _outlives_the_batch(program: Program, update: batches.Update) -> bool:
    """Tell a running total from a variable that each batch sets anew, such as the loss before `loss += penalty`."""
    tree = program.tree
    bindings = program.variables.bindings_of(update.variable)
    fresh = [binding for binding in bindings if not isinstance(binding.statement, cst.AugAssign)]
    earlier = [binding for binding in fresh if tree.start[binding.statement] < tree.start[update.node]]
    local = [binding for binding in earlier if tree.scope[binding.target] is tree.scope[update.node]]
    if batches.is_in_batch_loop(program, update.node):
        return not local or not batches.is_in_batch_loop(program, local[-1].target)
    loops = tree.loops_around(update.node)
    return bool(loops and local and program.calls("devshim.split")) and not tree.contains(loops[0], local[-1].target)


def _is_torchmetrics(program: Program, update: batches.Update) -> bool:
    """torchmetrics' objects reduce over the ranks themselves."""
    return any(program.callee(origin).startswith("torchmetrics.") for origin in program.origins(update.variable))


def _changes_the_run(program: Program, branch: cst.If | cst.While) -> bool:
    tree = program.tree
    jumps = [*tree.within(branch, cst.Break), *tree.within(branch, cst.Continue)]
    if isinstance(branch, cst.While) or jumps:
        loops = [branch, *tree.loops_around(branch)] if isinstance(branch, cst.While) else tree.loops_around(branch)
        # Each rank may leave an inner loop in its own time, such as an episode, if the ranks don't meet in it.
        return len(loops) < 2 or _communicates(program, loops[0], set())
    if not batches.is_in_batch_loop(program, branch):
        return bool(tree.within(branch, cst.Assign) or tree.within(branch, cst.AugAssign)) or _acts(program, branch)
    return _acts(program, branch)


def _communicates(program: Program, node: cst.CSTNode, seen: set[cst.CSTNode]) -> bool:
    tree = program.tree
    seen.add(node)
    meetings = [*program.analysis(batches.batch_loops), *program.calls(*batches.COLLECTIVES, *_ACTING_FUNCTIONS)]
    if any(tree.contains(node, meeting) for meeting in meetings):
        return True
    functions = {program.definition(call.func) for call in tree.within(node, cst.Call)}
    return any(_communicates(program, function, seen) for function in functions if function and function not in seen)


def _acts(program: Program, branch: cst.If) -> bool:
    calls = program.tree.within(branch.body, cst.Call)
    return any(program.callee(call) in _ACTING_FUNCTIONS or method_name(call) == "step" for call in calls)
