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


def needs_special_input(row):
    return any(not x.numel() or not x.isfinite().all() for x in inputs(row))


def markdown():
    def code(text):
        return f"`{text}`".replace("|", "\\|")

    lines = ["| difference | example | workaround |", "|---|---|---|"]
    for row in known_differences.table():
        if not needs_special_input(row):
            cure = code(row.workaround) if row.workaround else "none"
            lines.append(f"| **{row.name}.** {row.summary} | {code(row.call)} | {cure} |")
    names = ", ".join(row.name for row in known_differences.table() if needs_special_input(row))
    return "\n".join([*lines, "", f"Others need NaN, infinity or an empty tensor: {names}."])


if __name__ == "__main__":
    print(markdown())
