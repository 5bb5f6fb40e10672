import ast
import inspect
import re
from pathlib import Path

import pytest
from worlds import python

import devshim
import devshim.testing

PACKAGE = Path(devshim.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
# From the top down. A module imports only from those after it.
LAYERS = """
    __main__ _selftest testing __init__ _launch _check _loader _checkpoint _model _console
    _collectives _step _move _random _world _agreement _backends _differences _pickling _tree _frames _errors
""".split()  # noqa: SIM905
BACKEND_NAMES = {"xla", "cuda", "mps", "xpu", "tpu"}


def layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.relative_to(PACKAGE).parts):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] if name.split(".")[0] in LAYERS else "__init__" for name in names)


def test_imports_point_down():
    upward = [
        (path.name, target)
        for path in FILES
        for target in imported_layers(path)
        if LAYERS.index(target) < LAYERS.index(layer(path))
    ]
    assert upward == [] and "_world" in imported_layers(PACKAGE / "_loader" / "__init__.py")


def test_only_the_backends_ask_which_backend_this_is():
    def asks(node):
        if isinstance(node, ast.Compare | ast.MatchValue):
            return any(getattr(part, "value", None) in tuple(BACKEND_NAMES) for part in ast.walk(node))
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        return "torch_xla" in ast.unparse(node) if is_import else getattr(node, "attr", "") in ("cuda", "is_cuda")

    askers = {layer(path) for path in FILES if any(map(asks, ast.walk(ast.parse(path.read_text()))))}
    assert askers == {"_backends"}


@pytest.mark.parametrize("environment", ["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def test_importing_is_light(environment):
    heavy = {"torch_xla", "torch._dynamo", "hypothesis", "fsspec"}
    code = f"import sys, torch, devshim; print({heavy} & set(sys.modules), torch.cuda.is_initialized())"
    assert python("-c", code, env={"DEVSHIM_BACKEND": environment}).stdout == "set() False\n"


def test_no_file_has_grown_past_one_job():
    assert [path.name for path in FILES if len(path.read_text().splitlines()) > 400] == []


def describe(name, value):
    if inspect.isclass(value):
        if issubclass(value, BaseException):
            return f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
        members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
        return f"{name}: {', '.join(sorted(member for member in members if not member.startswith('_')))}"
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return name + re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def public_names():
    modules = devshim, devshim.testing
    return [
        describe(f"{module.__name__}.{name}", getattr(module, name)) for module in modules for name in module.__all__
    ]


def test_the_public_names_and_signatures_are_the_recorded_ones():
    """Programs rely on each line of the record. One may gain a keyword, and none may go."""
    assert public_names() == Path(__file__).with_name("public_api.txt").read_text().splitlines()
