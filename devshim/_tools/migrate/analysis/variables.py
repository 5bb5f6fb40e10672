"""Finds where each variable is bound, by Python's rules of scope, and which bindings can reach a use."""

import collections
import dataclasses
from typing import NamedTuple

import libcst as cst
from libcst.helpers import get_full_name_for_node

from .tree import Tree


class Variable(NamedTuple):
    scope: cst.CSTNode  # For `self.model`, the class.
    name: str  # Dotted for an attribute.


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """One place that gives a variable a value."""

    target: cst.CSTNode  # The name that is assigned, or the parameter, definition or import.
    statement: cst.CSTNode
    value: cst.BaseExpression | None = None  # The right side, or what a loop iterates over.
    indices: tuple[int, ...] = ()  # Where `target` stands in `a, (b, c) = value`.
    imported: str | None = None  # The full name, for an import.


class Variables:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.bindings: dict[Variable, list[Binding]] = collections.defaultdict(list)
        self.targets: set[cst.CSTNode] = set()
        self._cache: dict[cst.CSTNode, Variable | None] = {}
        self._declared: dict[Variable, cst.CSTNode] = {}  # `global` and `nonlocal` statements.
        declarations: list[cst.Global | cst.Nonlocal] = [*tree.all(cst.Global), *tree.all(cst.Nonlocal)]
        for statement in declarations:
            for item in statement.names:
                self._declared[Variable(tree.scope[statement], item.name.value)] = statement
        self._deferred: list[Binding] = []  # Those that need every scope's own names to be known.
        self._add_imports()
        self._add_definitions()
        self._add_assignments()
        for binding in self._deferred:
            if variable := self.of(binding.target):
                self.bindings[variable].append(binding)

    def of(self, node: cst.CSTNode) -> Variable | None:
        """Return the variable that a name such as `x` or `self.x.y` refers to."""
        if node not in self._cache:
            self._cache[node] = self._resolve(node)
        return self._cache[node]

    def lookup(self, name: str, scope: cst.CSTNode) -> Variable:
        """Return the variable that `name` means in `scope`. Built-in and unknown names count as the module's."""
        innermost = scope
        while scope is not self._tree.module:
            variable = Variable(scope, name)
            if isinstance(self._declared.get(variable), cst.Global):
                break
            if variable in self.bindings and (scope is innermost or type(scope) is not cst.ClassDef):
                return variable
            scope = self._tree.scope[scope]
        return Variable(self._tree.module, name)

    def bindings_of(self, node: cst.CSTNode) -> list[Binding]:
        variable = self.of(node)
        return self.bindings.get(variable, []) if variable else []

    def reaching(self, use: cst.CSTNode) -> list[Binding]:
        """Return the bindings whose value `use` may see: all but those surely overwritten, or still to come."""
        tree = self._tree
        bindings = self.bindings_of(use)
        if len(bindings) < 2:
            return bindings
        local = [binding for binding in bindings if tree.scope[binding.statement] is tree.scope[use]]
        certain = [binding for binding in local if self._always_precedes(binding, use)]
        if not certain:
            return bindings
        last = max(certain, key=lambda binding: tree.start[binding.target])
        loops = [loop for loop in tree.loops_around(use) if not tree.contains(loop, last.statement)]
        return [
            binding
            for binding in bindings
            if binding is last
            or (binding not in local and type(binding.target) is not cst.Param)
            or tree.start[last.target] < tree.start[binding.target] < self._start_of_statement(use)
            or any(tree.contains(loop, binding.statement) for loop in loops)
        ]

    def _start_of_statement(self, node: cst.CSTNode) -> int:
        statements = (cst.BaseSmallStatement, cst.BaseCompoundStatement)
        return self._tree.start[next(outer for outer in self._tree.ancestors(node) if isinstance(outer, statements))]

    def _always_precedes(self, binding: Binding, use: cst.CSTNode) -> bool:
        tree = self._tree
        statement = binding.statement
        if isinstance(statement, cst.For | cst.With):
            return tree.contains(statement.body, use)
        is_assignment = isinstance(statement, cst.Assign | cst.AnnAssign | cst.AugAssign)
        return is_assignment and tree.end[statement] <= tree.start[use] and tree.contains(tree.block_of(statement), use)

    def _resolve(self, node: cst.CSTNode) -> Variable | None:
        if type(node) is cst.Name:
            return self.lookup(node.value, self._tree.scope[node])
        if type(node) is not cst.Attribute or (base := self.of(node.value)) is None:
            return None
        if isinstance(base.scope, cst.FunctionDef) and type(owner := self._tree.scope[base.scope]) is cst.ClassDef:
            parameters = base.scope.params.params
            if parameters and parameters[0].name.value == base.name and not base.scope.decorators:
                return Variable(owner, f"self.{node.attr.value}")
        return Variable(base.scope, f"{base.name}.{node.attr.value}")

    def _add_imports(self) -> None:
        for statement in self._tree.all(cst.Import):
            for alias in statement.names:
                imported = alias.evaluated_name if alias.asname else name_bound_by(alias)
                self._bind(name_bound_by(alias), Binding(statement, statement, imported=imported))
        for from_statement in self._tree.all(cst.ImportFrom):
            for alias in () if isinstance(from_statement.names, cst.ImportStar) else from_statement.names:
                imported = f"{module_of(from_statement)}.{alias.evaluated_name}"
                self._bind(name_bound_by(alias), Binding(from_statement, from_statement, imported=imported))

    def _add_definitions(self) -> None:
        tree = self._tree
        definitions: list[cst.FunctionDef | cst.ClassDef] = [*tree.all(cst.FunctionDef), *tree.all(cst.ClassDef)]
        for definition in definitions:
            self._bind(definition.name.value, Binding(definition, definition))
        for parameter in tree.all(cst.Param):
            function = tree.parent[tree.parent[parameter]]
            self.bindings[Variable(function, parameter.name.value)].append(Binding(parameter, function))

    def _add_assignments(self) -> None:
        tree = self._tree
        for assign in tree.all(cst.Assign):
            for target in assign.targets:
                self._assign(target.target, assign, assign.value)
        others: list[cst.AnnAssign | cst.AugAssign | cst.NamedExpr]
        others = [*tree.all(cst.AnnAssign), *tree.all(cst.AugAssign), *tree.all(cst.NamedExpr)]
        for other in others:
            if other.value:
                self._assign(other.target, other, other.value)
        loops: list[cst.For | cst.CompFor] = [*tree.all(cst.For), *tree.all(cst.CompFor)]
        for loop in loops:
            self._assign(loop.target, loop, loop.iter)
        for as_name in tree.all(cst.AsName):
            owner = tree.parent[as_name]
            if isinstance(owner, cst.WithItem):
                self._assign(as_name.name, tree.parent[owner], owner.item)
            else:
                self._assign(as_name.name, owner, None)

    def _assign(
        self,
        target: cst.CSTNode,
        statement: cst.CSTNode,
        value: cst.BaseExpression | None,
        indices: tuple[int, ...] = (),
    ) -> None:
        self.targets.add(target)
        if isinstance(target, cst.Name):
            self._bind(target.value, Binding(target, statement, value, indices))
        elif isinstance(target, cst.Attribute):
            self._deferred.append(Binding(target, statement, value, indices))
        elif isinstance(target, cst.Tuple | cst.List):
            for index, element in enumerate(target.elements):
                self._assign(element.value, statement, value, (*indices, index))

    def _bind(self, name: str, binding: Binding) -> None:
        variable = Variable(self._tree.scope[binding.target], name)
        if variable not in self._declared:
            self.bindings[variable].append(binding)
        elif isinstance(self._declared[variable], cst.Global):
            self.bindings[Variable(self._tree.module, name)].append(binding)
        else:
            self._deferred.append(binding)


def name_bound_by(alias: cst.ImportAlias) -> str:
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


def module_of(statement: cst.ImportFrom) -> str:
    name = get_full_name_for_node(statement.module) if statement.module else ""
    return f"{'.' * len(statement.relative)}{name}"
