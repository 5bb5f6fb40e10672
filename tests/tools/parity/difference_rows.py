"""Runs the Python in a row of the table of known differences, and renders the table for the docs."""

import math

import torch
import torch.nn.functional as F

from devshim import testing
from devshim._tools import differences as known_differences

NAMES = {"torch": torch, "F": F, "tensor": torch.tensor, "nan": math.nan, "inf": math.inf}


def function(row, source):
    return eval(f"lambda {', '.join(row.inputs)}: {source}", dict(NAMES))


def inputs(row):
    return [eval(source, dict(NAMES)) for source in row.inputs.values()]


def measured(row, backend):
    """The result as the table writes it. It does not go through `assert_parity`."""
    args = {name: x.to(testing.device(backend)) for name, x in zip(row.inputs, inputs(row))}
    try:
        if row.in_gradient:
            args[row.aspect].requires_grad_()
        result = function(row, row.call)(**args)
        if row.in_gradient:
            result.sum().backward()
            result = args[row.aspect].grad
        return "None" if result is None else written(result.tolist())
    except (RuntimeError, ValueError) as error:
        return f"raises {type(error).__name__}"


def written(value):
    if isinstance(value, list):
        return f"[{', '.join(map(written, value))}]"
    return repr(float(f"{value:.3g}") + 0.0 if isinstance(value, float) else value)


def markdown():
    def code(text):
        return f"`{text}`".replace("|", "\\|")

    lines = ["| Difference | Smallest case | On `cpu` | On the backend | Workaround |", "|---|---|---|---|---|"]
    for row in known_differences.table():
        given = ", ".join(code(f"{name} = {source}") for name, source in row.inputs.items())
        case = f"{f'Gradient of `{row.aspect}` in ' * row.in_gradient}{code(row.call)} with {given}"
        what = f"**{row.name}** (`{row.backend}`{', `check()` warns' * bool(row.warn_for)}). {row.summary}"
        cure = code(row.workaround) if row.workaround else "None"
        lines.append(f"| {what} | {case} | {code(row.on_cpu)} | {code(row.on_backend)} | {cure} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
