"""What the names in a file stand for."""

import ast
import collections
import functools
from collections.abc import Iterator

from .tree import Tree, assigned_to

XM = "torch_xla.core.xla_model"


class Program(Tree):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        # By scope and name, the nodes that give a variable a value.
        self._bindings: dict[tuple[ast.AST, str], list[ast.AST]] = collections.defaultdict(list)
        declared = {(self.scope[node], name) for node in self.all(ast.Global) for name in node.names}
        for name, node in self._find_bindings():
            scope = self.scope[node]
            self._bindings[self.module if (scope, name) in declared else scope, name].append(node)
        self._callees = {call: self.name(call.func) for call in self.all(ast.Call)}
        self._calls_by_name: dict[str, list[ast.Call]] = collections.defaultdict(list)
        self._calls_by_method: dict[str, list[tuple[ast.Call, ast.expr]]] = collections.defaultdict(list)
        for call, name in self._callees.items():
            self._calls_by_name[name].append(call)
            if isinstance(call.func, ast.Attribute):
                self._calls_by_method[call.func.attr].append((call, call.func.value))

    def _find_bindings(self) -> Iterator[tuple[str, ast.AST]]:
        yield from ((node.id, node) for node in self.all(ast.Name) if isinstance(node.ctx, ast.Store))
        yield from ((node.arg, node) for node in self.all(ast.arg))
        yield from ((node.name, node) for node in self.all(ast.FunctionDef))
        yield from ((node.name, node) for node in self.all(ast.ClassDef))
        yield from ((name_bound_by(node), node) for node in self.all(ast.alias))

    def bindings(self, node: ast.AST | None) -> list[ast.AST]:
        """Return the targets, parameters, definitions and imports that give this variable a value."""
        if not isinstance(node, ast.Name):
            return []
        scope = self.scope[node]
        while (scope, node.id) not in self._bindings and scope is not self.module:
            scope = self.scope[scope]
            if isinstance(scope, ast.ClassDef):  # A method doesn't see its class's variables.
                scope = self.scope[scope]
        return self._bindings.get((scope, node.id), [])

    def values(self, node: ast.expr) -> list[ast.AST]:
        """Return what is assigned to a variable, or else the node that binds it. Other nodes are their own value."""
        values = []
        for binding in self.bindings(node):
            statement = self.parent[binding]
            is_assigned = isinstance(statement, ast.Assign | ast.AnnAssign)
            values.append((getattr(statement, "value", None) if is_assigned else None) or binding)
        return values or [node]

    def name(self, node: ast.AST | None) -> str:
        """Return the full name of what was imported or is built in, such as "torch.nn.Linear", and otherwise ""."""
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            return ""
        names = {self._imported_name(binding) for binding in self.bindings(node)} or {node.id}
        if attributes:  # After `from torch.utils import data`, a batch is often called `data` too.
            names.discard("")
        return ".".join([*names, *attributes]) if len(names) == 1 else ""

    def _imported_name(self, binding: ast.AST) -> str:
        if not isinstance(binding, ast.alias):
            return ""
        statement = self.parent[binding]
        if isinstance(statement, ast.ImportFrom):
            return f"{'.' * statement.level}{statement.module or ''}.{binding.name}"
        return binding.name if binding.asname else name_bound_by(binding)

    def callee(self, node: ast.AST | None) -> str:
        """Return the full name of the function that a call calls."""
        return self._callees[node] if isinstance(node, ast.Call) else ""

    def calls(self, *names: str) -> list[ast.Call]:
        return [call for name in names for call in self._calls_by_name.get(name, ())]

    def method_calls(self, *methods: str) -> list[tuple[ast.Call, ast.expr]]:
        """Return each call of a method with one of these names, and the object that it is called on."""
        return [found for method in methods for found in self._calls_by_method.get(method, ())]

    def references(self, *prefixes: str) -> list[tuple[ast.expr, str]]:
        """Return each use of an imported name that starts with one of these prefixes, and its full name."""
        return [(node, name) for node, name in self._references if name.startswith(prefixes)]

    @functools.cached_property
    def _references(self) -> list[tuple[ast.expr, str]]:
        found = []
        imported = {name_bound_by(alias) for alias in self.all(ast.alias)}
        for root in self.all(ast.Name):
            if root.id in imported:
                node: ast.expr = root
                while isinstance(outer := self.parent[node], ast.Attribute):
                    node = outer
                found.append((node, self.name(node)))
        return found

    def imports(self, prefix: str) -> list[ast.alias]:
        return [
            alias
            for alias in self.all(ast.alias)
            if (getattr(self.parent[alias], "module", None) or alias.name).startswith(prefix)
        ]

    def methods(self, name: str) -> list[ast.FunctionDef]:
        """Return the methods of this name that the file's own classes define."""
        functions = self.all(ast.FunctionDef)
        return [each for each in functions if each.name == name and isinstance(self.parent[each], ast.ClassDef)]

    def is_same_variable(self, first: ast.expr, second: ast.expr) -> bool:
        """Compare two names, or two attributes such as `self.model`."""
        if isinstance(first, ast.Attribute) and isinstance(second, ast.Attribute):
            return first.attr == second.attr and self.is_same_variable(first.value, second.value)
        if isinstance(first, ast.Name) and isinstance(second, ast.Name):
            return first.id == second.id and self.bindings(first) == self.bindings(second)
        return False

    def target(self, value: ast.expr) -> ast.expr | None:
        """Return the variable that a value is directly assigned to."""
        return assigned_to(self.parent[value])


def name_bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
