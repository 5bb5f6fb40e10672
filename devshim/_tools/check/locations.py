"""Names the module and the line where something happens."""

import inspect
import traceback
from collections.abc import Sequence

from torch import nn

from ..._utils import compat
from ..._utils.frames import user_line


def running_modules() -> list[nn.Module]:
    """Return the modules with a method on the stack, outermost first.

    The stack also knows of `model.forward(x)` and `model.generate(x)`, which run no hook.
    """
    modules = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            modules.append(owner)
    return modules[::-1]


def describe_module(module_stack: Sequence[nn.Module]) -> str:
    """Name the innermost module of a stack, by its path in the outermost one that holds it."""
    module = module_stack[-1]
    description = type(module).__name__
    if module.extra_repr():
        description += f"({module.extra_repr()})"
    for outer in module_stack:
        root = getattr(outer, compat.COMPILED_MODULE_ATTRIBUTE, outer)
        for path, submodule in root.named_modules():
            if submodule is module:
                return f"{path} ({description} in {type(root).__name__})" if path else description
    return description


def describe_call(function_name: str) -> str:
    """Name a torch call that is being made now, with its module and the user's line."""
    if module_stack := running_modules():
        return f"{function_name}() in {describe_module(module_stack)} at {user_line()}"
    return f"{function_name}() at {user_line()}"
