"""Follows a rank's share of the batch through a ported program, to find the values that differ between ranks."""

import collections
from typing import NamedTuple

import libcst as cst

from .program import Program
from .ranks import depends_on_rank
from .syntax import argument, index_of, is_integer, method_name, receiver
from .tree import children
from .variables import Binding, Variable

DATA_LOADERS = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")
COLLECTIVES = ("devshim.reduce", "devshim.gather", "devshim.broadcast")

_ITERATORS = {
    *("enumerate", "iter", "zip", "itertools.islice", "itertools.cycle", "devshim.progress"),
    *("tqdm.tqdm", "tqdm.auto.tqdm", "tqdm.notebook.tqdm", "tqdm.autonotebook.tqdm"),
}
_COLLECTING_METHODS = ("append", "extend", "update", "add", "add_batch")
_SAME_ON_ALL_RANKS = {"device", "dtype", "ndim", "dim", "keys", "is_cuda", "requires_grad"}


class Update(NamedTuple):
    """A statement that adds to a variable: `total += x`, `items.append(x)` or `table[k] = x`."""

    node: cst.CSTNode
    variable: cst.BaseExpression
    values: list[cst.BaseExpression]


def is_loader(program: Program, node: cst.CSTNode | None) -> bool:
    origins = program.origins(node, _unwrap_iterator)
    for origin in origins:
        if isinstance(origin, cst.Subscript):  # loaders["train"]
            tables = program.origins(origin.value)
            calls = [call for table in tables for call in program.tree.within(table, cst.Call)]
            if any(program.callee(call) == "devshim.loader" for call in calls):
                return True
    return any(program.callee(origin) in ("devshim.loader", *DATA_LOADERS) for origin in origins)


def batch_loops(program: Program) -> set[cst.CSTNode]:
    """Return the loops over a loader, and those that move or train on items that come from another file."""
    loops: set[cst.CSTNode] = set()
    tree = program.tree
    uses = [*program.calls("devshim.to_device", "devshim.backward"), *program.method_calls("to")]
    candidates: list[cst.For | cst.CompFor] = [*tree.all(cst.For), *tree.all(cst.CompFor)]
    for loop in candidates:
        is_foreign = any(_is_foreign(program, origin) for origin in program.origins(loop.iter, _unwrap_iterator))
        if is_loader(program, loop.iter) or (is_foreign and any(tree.contains(loop, use) for use in uses)):
            loops.add(loop)
    return loops


def is_straight_from_loader(program: Program, node: cst.CSTNode) -> bool:
    """Tell whether a value is a part of a batch, as the loader gave it. It used to be on the CPU, and no longer is."""
    if isinstance(node, cst.Subscript):
        return is_straight_from_loader(program, node.value)
    loops = [binding.statement for binding in program.variables.reaching(node)]
    return bool(loops) and all(isinstance(loop, cst.For) and is_loader(program, loop.iter) for loop in loops)


def is_in_batch_loop(program: Program, node: cst.CSTNode, depth: int = 3) -> bool:
    """Tell whether code runs once for each batch of a loader."""
    tree = program.tree
    loops = tree.loops_around(node)
    takes_next = [call for call in program.calls("next") if is_loader(program, argument(call, 0))]
    if any(loop in program.analysis(batch_loops) or any(tree.contains(loop, c) for c in takes_next) for loop in loops):
        return True
    function = tree.enclosing(node, cst.FunctionDef)
    callers = program.callers(function) if function and depth else []
    return any(is_in_batch_loop(program, call, depth - 1) for call in callers)


def seeded_by_rank(program: Program) -> set[cst.CSTNode]:
    """Return the objects that give each rank data of its own, as an environment does after `reset(seed=rank)`."""
    seeded: set[cst.CSTNode] = set()
    for call in program.tree.all(cst.Call):
        seed = argument(call, 0 if method_name(call) == "seed" else None, "seed")
        if seed and depends_on_rank(program, seed):
            seeded.update(program.origins(receiver(call)) if method_name(call) and not program.callee(call) else [call])
    return seeded


def updates(program: Program) -> list[Update]:
    found = [Update(node, _container(node.target), [node.value]) for node in program.tree.all(cst.AugAssign)]
    for call in program.method_calls(*_COLLECTING_METHODS):
        if program.tree.statement_of(call):
            found.append(Update(call, _container(receiver(call)), [arg.value for arg in call.args]))
    for assign in program.tree.all(cst.Assign):
        target = assign.targets[0].target
        if isinstance(target, cst.Subscript):
            found.append(Update(assign, _container(target), [assign.value]))
        elif isinstance(assign.value, cst.BinaryOperation) and isinstance(assign.value.operator, cst.Add):
            variable = program.variables.of(target)
            if variable and variable == program.variables.of(assign.value.left):
                found.append(Update(assign, target, [assign.value.right]))
    return found


class DataFlow:
    """Finds what an expression is computed from, within one file."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs: dict[cst.CSTNode, list[cst.CSTNode]] = {}
        self._updates: dict[Variable | None, list[Update]] = collections.defaultdict(list)
        for update in program.analysis(updates):
            if not isinstance(update.node, cst.AugAssign) or isinstance(update.node.target, cst.Subscript):
                self._updates[program.variables.of(update.variable)].append(update)
        self._updates.pop(None, None)

    def is_per_rank(self, node: cst.CSTNode) -> bool:
        """Tell whether a value is computed from this rank's samples, with no collective call in between."""
        program = self._program
        return any(
            source in program.analysis(batch_loops)
            or program.callee(source) == "devshim.split"
            or (isinstance(source, cst.Call) and self._takes_own_data(source))
            for source in self.sources(node)
        )

    def sources(self, node: cst.CSTNode) -> set[cst.CSTNode]:
        """Return all that a value is computed from, as far back as a collective call or a loop over batches."""
        found = {node}
        pending = [node]
        while pending:
            fresh = set(self.inputs(pending.pop())) - found
            found |= fresh
            pending += fresh
        return found

    def inputs(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Return what a value is directly computed from."""
        if node not in self._inputs:
            self._inputs[node] = self._find_inputs(node)
        return self._inputs[node]

    def _takes_own_data(self, call: cst.Call) -> bool:
        program = self._program
        if method_name(call) and (seeded := program.analysis(seeded_by_rank)):
            return not seeded.isdisjoint(program.origins(receiver(call)))
        return program.callee(call) == "next" and is_loader(program, argument(call, 0))

    def _find_inputs(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        program = self._program
        if node in program.analysis(batch_loops) or program.name(node) or _is_same_on_all_ranks(node):
            return []
        if isinstance(node, cst.Call):
            if program.callee(node) in (*COLLECTIVES, "devshim.split"):
                return []
            if program.callee(node) == "len" and program.analysis(_splits_another_dimension):
                return []
            if returned := program.returned_by(node):
                return [*returned]
        if isinstance(node, cst.Param):
            return [*program.passed_to(node)]
        if isinstance(node, cst.Name | cst.Attribute):
            bindings = program.variables.reaching(node)
            inputs = [source for binding in bindings for source in self._inputs_of_binding(binding)]
            for update in self._updates.get(program.variables.of(node), []):
                if not self._is_overwritten(update, bindings, node):
                    inputs += [update.variable, *update.values]
            return inputs if bindings else inputs + children(node)
        return children(node)

    def _is_overwritten(self, update: Update, bindings: list[Binding], use: cst.CSTNode) -> bool:
        """Tell whether the variable is assigned anew between an update and a use, as by `items = gather(items)`."""
        start = self._program.tree.start
        return bool(bindings) and all(start[update.node] < start[binding.target] < start[use] for binding in bindings)

    def _inputs_of_binding(self, binding: Binding) -> list[cst.CSTNode]:
        program = self._program
        if binding.value is None:
            return [binding.target] if isinstance(binding.target, cst.Param) else []
        if binding.statement in program.analysis(batch_loops):
            origins = program.origins(binding.value, _unwrap_progress_bar)
            is_counter = binding.indices == (0,) and any(program.callee(origin) == "enumerate" for origin in origins)
            return [] if is_counter else [binding.statement]
        if isinstance(binding.statement, cst.AugAssign):
            return [binding.target, binding.value]
        if len(binding.indices) == 1 and isinstance(binding.statement, cst.Assign):
            origins = program.origins(binding.value)
            tuples = [
                node for node in origins if isinstance(node, cst.Tuple) and binding.indices[0] < len(node.elements)
            ]
            if len(tuples) == len(origins):
                return [node.elements[binding.indices[0]].value for node in tuples]
        return [binding.value]


def _splits_another_dimension(program: Program) -> bool:
    """Tell whether the samples are columns, as a recurrent network's are, so that `len` doesn't count them."""
    dimensions = [argument(call, 1, "dim") for call in program.calls("devshim.split")]
    return bool(dimensions) and all(dimension and not is_integer(dimension, 0) for dimension in dimensions)


def _container(node: cst.BaseExpression) -> cst.BaseExpression:
    while isinstance(node, cst.Subscript):
        node = node.value
    return node


def _is_same_on_all_ranks(node: cst.CSTNode) -> bool:
    """Tell whether this is a fact about a batch that its length doesn't change, such as `x.shape[1]`."""
    if isinstance(node, cst.Subscript) and isinstance(node.value, cst.Attribute) and node.value.attr.value == "shape":
        return not is_integer(index_of(node), 0)
    if isinstance(node, cst.Call) and method_name(node) == "size" and node.args:
        return not is_integer(node.args[0].value, 0)
    return isinstance(node, cst.Attribute) and node.attr.value in _SAME_ON_ALL_RANKS


def _is_foreign(program: Program, origin: cst.CSTNode) -> bool:
    """Tell whether a value was made outside of this file, by code of the user's."""
    if isinstance(origin, cst.Call):
        return "." in program.callee(origin) and not program.callee(origin).startswith(
            ("torch.", "numpy.", "itertools.", "tqdm.")
        )
    return isinstance(origin, cst.Param | cst.Attribute) or origin in program.variables.targets


def _unwrap_iterator(program: Program, call: cst.Call) -> cst.BaseExpression | None:
    if program.callee(call) not in _ITERATORS or not call.args:
        return None
    # In `zip(range(n), loader)`, the batches come from the second.
    return next((arg.value for arg in call.args if program.callee(arg.value) != "range"), None)


def _unwrap_progress_bar(program: Program, call: cst.Call) -> cst.BaseExpression | None:
    return None if program.callee(call) in ("enumerate", "zip") else _unwrap_iterator(program, call)
