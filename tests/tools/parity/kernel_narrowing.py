"""Keeps the kernel suite away from known differences. Only a row of the table can narrow a kernel's inputs."""

import itertools

import torch

from devshim._tools import differences as known_differences
from devshim.testing import assert_parity


def replacing(found, replacement):
    return lambda xs: [torch.where(found(x), replacement(x).to(x.dtype), x) for x in xs]


def on_floats(found):
    return lambda x: found(x) & x.is_floating_point()


def alternating(x):
    """Neighbours get opposite signs and stay away from zero, so that no row is nearly constant."""
    parity = sum(torch.unravel_index(torch.arange(x.numel()), x.shape)).reshape(x.shape) if x.numel() else 0
    return (1 + x.abs() % 10) * (1 - parity % 2 * 2)


def untied(xs):
    """Replaces each repeat of a value, within and across operands, by a value that is not there yet."""
    present, seen = {value for x in xs for value in x.flatten().tolist()}, set()
    # Every bfloat16 from 1 up is exact in float32 too.
    ladder = torch.arange(0x3F80, 0x7F00, dtype=torch.int16).view(torch.bfloat16).tolist()
    fresh = (value for value in (ladder if xs[0].is_floating_point() else itertools.count()) if value not in present)

    def first_time(value):
        value = next(fresh) if value in seen else value
        seen.add(value)
        return value

    return [x.clone().apply_(first_time) for x in xs]


# Each takes the operands of the dtype under test, and gives them back without that kind of value.
VALUES = {
    "NaN": replacing(torch.isnan, torch.ones_like),
    "infinity": replacing(torch.isinf, torch.sign),
    "integers beyond 2**24": replacing(lambda x: (x.double().abs() > 2**24) & (not x.is_floating_point()), torch.sign),
    "floats beyond 10": replacing(on_floats(lambda x: x.isfinite() & (x.abs() > 10)), lambda x: x.fmod(10)),
    "negative numbers": replacing(lambda x: x < 0, torch.neg),
    "negative zero": replacing(lambda x: x == 0, torch.zeros_like),
    "whole numbers up to 10": replacing(
        on_floats(lambda x: (x.abs() <= 10) & (x.double() % 1 == 0)), lambda x: x + 0.375
    ),
    "means above the spread": replacing(torch.isfinite, alternating),
    "ties": untied,
}
# Each says whether a whole comparison is left out.
CASES = {
    "empty tensors": lambda dtype, args: any(x.numel() == 0 for x in args),
    "rows beyond 16": lambda dtype, args: args[0].shape[-1] > 16,
    "bfloat16 beyond 16 elements": lambda dtype, args: dtype is torch.bfloat16 and args[0].numel() > 16,
    "floats": lambda dtype, args: dtype.is_floating_point,
    "booleans": lambda dtype, args: dtype is torch.bool,
    "complex numbers": lambda dtype, args: dtype.is_complex,
    "complex128": lambda dtype, args: dtype is torch.complex128,
    "every input": lambda dtype, args: True,
}


def exclusions(backend, name):
    """What the table leaves out for this kernel: from the output, and from the gradients."""
    rows = [row for row in known_differences.table() if row.backend == backend]
    found = [(row, kind) for row in rows for kind, names in row.excludes.items() if name in names]
    return {kind for row, kind in found if not row.in_gradient}, {kind for _, kind in found}


def narrowed(kernel, dtype, args, kinds):
    """`args` without the values of these kinds, or None if nothing is left to compare."""
    if any(applies(dtype, args) for kind, applies in CASES.items() if kind in kinds):
        return None
    if dtype is torch.bool:  # None of the kinds of value applies.
        return list(args)
    tested = [place for place, operand in enumerate(kernel.operands) if operand.dtype is None]
    args = dict(enumerate(args))
    for kind, remove in VALUES.items():
        if kind in kinds:
            args.update(zip(tested, remove([args[place] for place in tested])))
    return list(args.values())


def compare(backend, kernel, dtype, args, from_output=(), from_gradients=()):
    """A difference in a gradient does not narrow the comparison of the output."""
    forward, backward = (narrowed(kernel, dtype, args, kinds) for kinds in (from_output, from_gradients))
    if backward is not None:
        assert_parity(kernel.fn, *backward, backends=backend)
    if forward is not None and (backward is None or not all(map(torch.equal, forward, backward))):
        assert_parity(kernel.fn, *forward, backends=backend, grad=False)
