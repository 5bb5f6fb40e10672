"""Notes on data that the ranks would not share, or not divide."""

import libcst as cst

from .. import messages
from ..analysis import batches
from ..analysis.batches import DataFlow
from ..analysis.program import Program
from ..analysis.ranks import DISTRIBUTED_SAMPLERS
from ..analysis.syntax import argument, code_of, method_name, receiver
from .note import Notes, quoted

_DATA = "torch.utils.data"
_RANDOM_SPLITS = (f"{_DATA}.random_split", f"{_DATA}.dataset.random_split")
_RANDOM_DRAWS = (
    "torch.rand",
    "torch.randn",
    "torch.randint",
    "torch.normal",
    "torch.randn_like",
    "torch.rand_like",
    "torch.randperm",
)
_SHAPED = (*_RANDOM_DRAWS, "torch.zeros", "torch.ones", "torch.full", "torch.empty", "torch.arange", "torch.eye")


def random_data(program: Program) -> Notes:
    for call in program.calls(*_RANDOM_SPLITS):
        if not argument(call, 2, "generator") and not _is_broadcast(program, call):
            yield call, messages.RANDOM_SPLIT
    flow = program.analysis(DataFlow)
    holders = program.calls(*batches.DATA_LOADERS, f"{_DATA}.TensorDataset", f"{_DATA}.Subset", "devshim.split")
    data = {source for call in holders for arg in call.args for source in flow.sources(arg.value)}
    for call in program.calls(*_RANDOM_DRAWS):
        if argument(call, None, "generator") or _is_broadcast(program, call):
            continue
        if call in data or _is_in_constructor_of_dataset(program, call):
            yield call, messages.RANDOM_SPLIT if program.callee(call) == "torch.randperm" else messages.RANDOM_DATA


def hand_made_batches(program: Program) -> Notes:
    for call in program.calls("devshim.backward"):
        if batches.is_in_batch_loop(program, call):
            continue
        is_divided = bool(program.calls("devshim.split")) or bool(program.analysis(batches.seeded_by_rank))
        if not is_divided and not argument(call, None, "weight"):
            yield call, messages.HAND_MADE_BATCHES
        if not program.calls("devshim.mark_step"):
            yield call, messages.NO_MARK_STEP


def loaders(program: Program) -> Notes:
    for call in program.calls(*DISTRIBUTED_SAMPLERS):
        yield call, messages.DISTRIBUTED_SAMPLER
    wrapped = {
        origin: call
        for call in program.calls("devshim.loader")
        for origin in program.origins(argument(call, 0, "data"))
    }
    for call in program.calls(*batches.DATA_LOADERS):
        if call not in wrapped:
            yield call, messages.PLAIN_LOADER
        elif _is_stream(program, argument(call, 0, "dataset")) and not argument(wrapped[call], None, "shard"):
            yield call, messages.STREAM


def batches_on_the_cpu(program: Program) -> Notes:
    """Find parts of a batch that the program never moved, and uses with NumPy or with tensors on the CPU."""
    tree = program.tree
    flow = program.analysis(DataFlow)
    groups = [[node.left, node.right] for node in tree.all(cst.BinaryOperation)]
    groups += [[node.left, node.comparisons[0].comparator] for node in tree.all(cst.Comparison)]
    groups += [[receiver(call), call.args[0].value] for call in program.method_calls("eq", "ne") if call.args]
    for operands in groups:
        for batch, other in (operands, operands[::-1]):
            if batches.is_straight_from_loader(program, batch) and _is_on_cpu(program, other):
                yield batch, messages.BATCH_ON_DEVICE.format(name=quoted(batch))
    for call in tree.all(cst.Call):
        for arg in call.args if program.callee(call).startswith(("numpy.", "sklearn.", "matplotlib.")) else ():
            if batches.is_straight_from_loader(program, arg.value) and flow.is_per_rank(arg.value):
                yield arg.value, messages.BATCH_ON_DEVICE.format(name=quoted(arg.value))


def fixed_batch_sizes(program: Program) -> Notes:
    """Find shapes and divisors in the loop that are written with the DataLoader's `batch_size`."""
    tree = program.tree
    sizes = [argument(call, 1, "batch_size") for call in program.calls(*batches.DATA_LOADERS)]
    names = {code_of(size) for size in sizes if isinstance(size, cst.Name | cst.Attribute)}
    shaping = [*program.calls(*_SHAPED), *program.method_calls("view", "reshape", "expand", "repeat")]
    uses = [arg.value for call in shaping for arg in call.args]
    uses += [element.value for use in uses if isinstance(use, cst.Tuple | cst.List) for element in use.elements]
    for operation in tree.all(cst.BinaryOperation):
        if isinstance(operation.operator, cst.Divide):
            uses.append(operation.right)
    flow = program.analysis(DataFlow)
    for use in uses:
        is_size = isinstance(use, cst.Attribute) and use.attr.value == "batch_size"
        if is_size or (names and isinstance(use, cst.Name | cst.Attribute) and code_of(use) in names):
            function = tree.enclosing(use, cst.FunctionDef)
            gathered = any(tree.enclosing(c, cst.FunctionDef) is function for c in program.calls("devshim.gather"))
            if batches.is_in_batch_loop(program, use) and not flow.is_per_rank(use) and not gathered:
                yield use, messages.FIXED_BATCH_SIZE.format(name=quoted(use))


def hidden_states(program: Program) -> Notes:
    """Find an RNN's first state that is made for the whole batch, which is usually done before the loop."""
    tree = program.tree
    scopes_with_loops = {tree.scope[loop] for loop in tree.all(cst.For)}
    for call in program.method_calls("init_hidden"):
        size = argument(call, 0)
        is_batch_size = isinstance(size, cst.Name | cst.Attribute) and code_of(size).endswith(("batch_size", "bsz"))
        is_for_a_loop = tree.scope[call] in scopes_with_loops or batches.is_in_batch_loop(program, call)
        if size and is_batch_size and is_for_a_loop and not program.analysis(DataFlow).is_per_rank(size):
            yield size, messages.FIXED_BATCH_SIZE.format(name=quoted(size))


def scaling_by_world_size(program: Program) -> Notes:
    """Find learning rates and batch sizes that are computed from the number of ranks."""
    if not program.calls("devshim.world_size"):
        return
    flow = program.analysis(DataFlow)
    settings = [argument(call, 1, "batch_size") for call in program.calls(*batches.DATA_LOADERS)]
    settings += [
        argument(call, 1, "lr")
        for call in program.tree.all(cst.Call)
        if program.callee(call).startswith("torch.optim.")
    ]
    for source in {source for setting in settings if setting for source in flow.sources(setting)}:
        if isinstance(source, cst.BinaryOperation):
            sides = (source.left, source.right)
            if any(program.comes_from(side, "devshim.world_size") for side in sides):
                yield source, messages.WORLD_SIZE


def _is_broadcast(program: Program, call: cst.Call) -> bool:
    flow = program.analysis(DataFlow)
    return any(call in flow.sources(arg.value) for node in program.calls("devshim.broadcast") for arg in node.args)


def _is_in_constructor_of_dataset(program: Program, call: cst.Call) -> bool:
    function = program.tree.enclosing(call, cst.FunctionDef)
    bases = program.bases(program.tree.enclosing(call, cst.ClassDef))
    return function is not None and function.name.value == "__init__" and any(name.startswith(_DATA) for name in bases)


def _is_stream(program: Program, dataset: cst.CSTNode | None) -> bool:
    classes = [program.definition(origin.func) for origin in program.origins(dataset) if isinstance(origin, cst.Call)]
    return any(name.endswith(".IterableDataset") for definition in classes for name in program.bases(definition))


def _is_on_cpu(program: Program, node: cst.CSTNode) -> bool:
    """Recognise the result of `.cpu()`, also after more methods, as in `output.cpu().argmax(1)`."""
    return any(method_name(origin) == "cpu" for origin in program.origins(node, _unwrap_method))


def _unwrap_method(program: Program, call: cst.Call) -> cst.BaseExpression | None:
    return None if program.callee(call) or method_name(call) in (None, "cpu", "to") else receiver(call)
