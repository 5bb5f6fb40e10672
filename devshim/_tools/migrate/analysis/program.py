"""Resolves one file's names: to what they were imported as, and to the expressions whose values they may hold."""

import builtins
import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import libcst as cst

from .syntax import argument, elements_of, is_constant, method_name
from .tree import Tree
from .variables import Binding, Variable, Variables, module_of

T = TypeVar("T")
# Given a call that returns one of its inputs, such as `model.to(device)`, it returns that input.
Unwrap = Callable[["Program", cst.Call], cst.BaseExpression | None]

# Each calls `fn(rank, *args)` in every rank.
LAUNCHERS = (
    "devshim.spawn",
    "torch.multiprocessing.spawn",
    "torch.multiprocessing.spawn.spawn",
    "torch_xla.launch",
    "torch_xla.distributed.xla_multiprocessing.spawn",
)


class Program:
    def __init__(self, module: cst.Module) -> None:
        self.tree = Tree(module)
        self.variables = Variables(self.tree)
        self.imports = {alias.evaluated_name for node in self.tree.all(cst.Import) for alias in node.names}
        self.imports |= {module_of(node) for node in self.tree.all(cst.ImportFrom)}
        self._names: dict[cst.CSTNode, str] = {}
        self._origins: dict[tuple[cst.CSTNode, Unwrap | None], list[cst.CSTNode]] = {}
        self._analyses: dict[object, Any] = {}

    def analysis(self, analyse: Callable[["Program"], T]) -> T:
        """Return `analyse(self)`, which is computed only once."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        result: T = self._analyses[analyse]
        return result

    def imports_any(self, *packages: str) -> bool:
        return any(name.partition(".")[0] in packages for name in self.imports)

    def name(self, node: cst.CSTNode) -> str:
        """Return the full name of something imported or built in, through any alias. For all else, return ""."""
        if node not in self._names:
            self._names[node] = ""  # This ends `a = b; b = a`.
            self._names[node] = self._resolve_name(node)
        return self._names[node]

    def callee(self, node: cst.CSTNode) -> str:
        """Return the full name of the function that `node` calls."""
        return self.name(node.func) if type(node) is cst.Call else ""

    def calls(self, *names: str) -> list[cst.Call]:
        return [call for name in names for call in self._calls_by_name.get(name, ())]

    def method_calls(self, *names: str) -> list[cst.Call]:
        """Return the calls `x.name(...)` where `x` is no imported module or class."""
        return [call for name in names for call in self._calls_by_name.get(f".{name}()", ())]

    @functools.cached_property
    def references(self) -> dict[cst.CSTNode, str]:
        """Every use of an imported name, at its full length: `torch.cuda.Event`, but not its `torch`."""
        found = {}
        for name in self.tree.all(cst.Name):
            node: cst.CSTNode = name
            if self.name(node) and node not in self.variables.targets:
                while type(self.tree.parent[node]) is cst.Attribute:
                    node = self.tree.parent[node]
                found[node] = self.name(node)
        return found

    def definition(self, node: cst.CSTNode) -> cst.FunctionDef | cst.ClassDef | None:
        """Return the function, method or class of this file that `node` names."""
        bindings = self.variables.bindings_of(node)
        if not bindings and isinstance(node, cst.Attribute) and (owner := self._class_of(node)):
            variable = self.variables.lookup(node.attr.value, owner)
            bindings = self.variables.bindings.get(variable, []) if variable.scope is owner else []
        if bindings and isinstance(bindings[-1].target, cst.FunctionDef | cst.ClassDef):
            return bindings[-1].target
        return None

    def bases(self, definition: cst.CSTNode | None) -> set[str]:
        """Return the full names of the imported classes that a class of this file derives from."""
        if not isinstance(definition, cst.ClassDef):
            return set()
        names = set()
        for base in definition.bases:
            names.add(self.name(base.value))
            parent = self.definition(base.value)
            if parent and self.tree.start[parent] < self.tree.start[definition]:
                names |= self.bases(parent)
        return names

    def callers(self, function: cst.CSTNode) -> list[cst.Call]:
        """Return this file's calls of a function, launches such as `spawn(function)` included."""
        return self._callers.get(function, [])

    def returned_by(self, call: cst.Call) -> list[cst.BaseExpression]:
        """Return the values of the `return` statements of the called function, if it is in this file."""
        function = self.definition(call.func)
        if not isinstance(function, cst.FunctionDef):
            return []
        returns = self.tree.within(function, cst.Return)
        return [node.value for node in returns if node.value and self.tree.scope[node] is function]

    def passed_to(self, parameter: cst.Param) -> list[cst.BaseExpression]:
        """Return the arguments that this file's calls pass for a parameter."""
        function = self.tree.parent[self.tree.parent[parameter]]
        if not isinstance(function, cst.FunctionDef):
            return []
        positional = [*function.params.posonly_params, *function.params.params]
        is_static = any(self.name(decorator.decorator) == "staticmethod" for decorator in function.decorators)
        if isinstance(self.tree.scope[function], cst.ClassDef) and not is_static:
            positional = positional[1:]
        position = positional.index(parameter) if parameter in positional else None
        values = []
        for call in self.callers(function):
            if self.callee(call) not in LAUNCHERS:
                values.append(argument(call, position, parameter.name.value) or parameter.default)
            elif position:
                values += (elements_of(argument(call, 1, "args")) or [])[position - 1 : position]
        return [value for value in values if value]

    def origins(self, node: cst.CSTNode | None, unwrap: Unwrap | None = None) -> list[cst.CSTNode]:
        """Follow a value back through variables, arguments and returns, to the expressions that may have made it.

        Where the trail ends, as at a loop's variable or a parameter that nobody passes, that node is the origin.
        """
        if node is None:
            return []
        if (node, unwrap) not in self._origins:
            self._origins[node, unwrap] = self._follow(node, unwrap, set())
        return self._origins[node, unwrap]

    def comes_from(self, node: cst.CSTNode | None, *functions: str) -> bool:
        """Tell whether a value may be the result of one of these functions."""
        return any(self.callee(origin) in functions for origin in self.origins(node))

    def _follow(self, node: cst.CSTNode, unwrap: Unwrap | None, seen: set[cst.CSTNode]) -> list[cst.CSTNode]:
        if node in seen:
            return []
        seen.add(node)
        sources = self._sources(node, unwrap, seen)
        return [origin for source in sources for origin in self._follow(source, unwrap, seen)] if sources else [node]

    def _sources(self, node: cst.CSTNode, unwrap: Unwrap | None, seen: set[cst.CSTNode]) -> Iterable[cst.CSTNode]:
        if isinstance(node, cst.Name | cst.Attribute) and node not in self.variables.targets and not self.name(node):
            bindings = self.variables.reaching(node) or self._attribute_bindings(node, seen)
            return [source for binding in bindings for source in self._assigned(binding, seen)]
        if isinstance(node, cst.Param):
            return self.passed_to(node)
        if isinstance(node, cst.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, cst.Call):
            inner = unwrap(self, node) if unwrap else None
            return [inner] if inner else self.returned_by(node)
        return []

    def _assigned(self, binding: Binding, seen: set[cst.CSTNode]) -> list[cst.CSTNode]:
        if not binding.value or not isinstance(binding.statement, cst.Assign | cst.AnnAssign | cst.NamedExpr):
            return [binding.target]
        values: list[cst.CSTNode] = [binding.value]
        for index in binding.indices:
            tuples = [elements_of(origin) or [] for value in values for origin in self._follow(value, None, set(seen))]
            values = [items[index] for items in tuples if index < len(items)]
        return values or [binding.target]

    def _attribute_bindings(self, node: cst.Name | cst.Attribute, seen: set[cst.CSTNode]) -> list[Binding]:
        """Find what sets `Config.device` in its class, or `args.device` in another function with the same `args`."""
        if not isinstance(node, cst.Attribute):
            return []
        owner = self.definition(node.value) or self._class_of(node)
        if owner and (bindings := self.variables.bindings.get(Variable(owner, node.attr.value))):
            return bindings if isinstance(owner, cst.ClassDef) else []
        if owner and (bindings := self.variables.bindings.get(Variable(owner, f"self.{node.attr.value}"))):
            return bindings
        if not (stores := self._attribute_stores.get(node.attr.value)):
            return []
        owners = set(self._follow(node.value, None, set(seen)))
        return [binding for owner, binding in stores if owners.intersection(self._follow(owner, None, set(seen)))]

    def _class_of(self, attribute: cst.Attribute) -> cst.ClassDef | None:
        variable = self.variables.of(attribute)
        if variable and isinstance(variable.scope, cst.ClassDef) and variable.name == f"self.{attribute.attr.value}":
            return variable.scope
        for binding in self.variables.bindings_of(attribute.value):
            function = binding.value.func if isinstance(binding.value, cst.Call) else None
            if isinstance(function, cst.Name) and isinstance(definition := self.definition(function), cst.ClassDef):
                return definition
        return None

    def _resolve_name(self, node: cst.CSTNode) -> str:
        if type(node) is cst.Attribute:
            base = self.name(node.value)
            return base and f"{base}.{node.attr.value}"
        if type(node) is not cst.Name:
            return ""
        bindings = self.variables.bindings_of(node)
        if not bindings:
            return node.value if hasattr(builtins, node.value) and node.value not in ("True", "False", "None") else ""
        names = set()
        for binding in bindings:
            if binding.imported:
                names.add(binding.imported)
            elif not isinstance(binding.statement, cst.Assign) or binding.indices:
                return ""
            elif not is_constant(binding.statement.value, "None"):  # `except ImportError: xm = None`
                names.add(self.name(binding.statement.value))
        return names.pop() if len(names) == 1 else ""

    @functools.cached_property
    def _calls_by_name(self) -> dict[str, list[cst.Call]]:
        calls = collections.defaultdict(list)
        for call in self.tree.all(cst.Call):
            calls[self.callee(call) or f".{method_name(call)}()"].append(call)
        return calls

    @functools.cached_property
    def _callers(self) -> dict[cst.CSTNode, list[cst.Call]]:
        callers: dict[cst.CSTNode, list[cst.Call]] = collections.defaultdict(list)
        for call in self.tree.all(cst.Call):
            function = argument(call, 0, "fn") if self.callee(call) in LAUNCHERS else call.func
            definition: cst.CSTNode | None = function and self.definition(function)
            if isinstance(definition, cst.ClassDef):
                bindings = self.variables.bindings.get(self.variables.lookup("__init__", definition))
                definition = bindings[-1].target if bindings else None
            if definition:
                callers[definition].append(call)
        return callers

    @functools.cached_property
    def _attribute_stores(self) -> dict[str, list[tuple[cst.BaseExpression, Binding]]]:
        stores = collections.defaultdict(list)
        for bindings in self.variables.bindings.values():
            for binding in bindings:
                if isinstance(binding.target, cst.Attribute):
                    stores[binding.target.attr.value].append((binding.target.value, binding))
        return stores
