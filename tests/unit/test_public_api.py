import ast
import inspect
import re
from pathlib import Path

import pytest

import devshim
import devshim.testing

from support.worlds import python

PACKAGE = Path(devshim.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
BACKEND_NAMES = {"xla", "cuda", "mps", "xpu", "tpu"}


def layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_only_the_backends_ask_which_backend_this_is():
    """`migrate` names backends too, but only to find them in the user's code."""

    def asks(node):
        if isinstance(node, ast.Compare | ast.MatchValue):
            return any(getattr(part, "value", None) in tuple(BACKEND_NAMES) for part in ast.walk(node))
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        return "torch_xla" in ast.unparse(node) if is_import else getattr(node, "attr", "") in ("cuda", "is_cuda")

    files = [path for path in FILES if path.parent.name != "migrate" and path.parents[1].name != "migrate"]
    askers = {layer(path) for path in files if any(map(asks, ast.walk(ast.parse(path.read_text()))))}
    assert askers == {"_backends"}


@pytest.mark.parametrize("environment", ["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def test_the_import_loads_nothing_and_the_first_call_only_the_core(environment):
    libraries = {"torch_xla", "torch._dynamo", "hypothesis", "fsspec", "psutil"}
    code = f"""if True:
        import sys, torch, devshim
        print([name for name in sys.modules if name.startswith("devshim.") and "._utils" not in name])
        devshim.rank()
        heavy = {libraries} | {{"devshim._launch", "devshim._tools", "devshim.testing"}}
        print(heavy & set(sys.modules), torch.cuda.is_initialized(), "devshim._checkpoint" in sys.modules)
    """
    assert python("-c", code, env={"DEVSHIM_BACKEND": environment}).stdout == "[]\nset() False True\n"


def test_names_that_are_loaded_late_are_listed_too():
    imported = {}
    exec("from devshim import *", imported)
    assert set(devshim.__all__) <= set(dir(devshim)) & imported.keys()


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
    """Programs rely on each line of the record, so a change to one needs its upgrade step in the changelog."""
    assert public_names() == Path(__file__).with_name("public_api.txt").read_text().splitlines()
