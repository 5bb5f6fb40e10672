"""Describes a kernel's operands, and generates them."""

import dataclasses
import math
from collections.abc import Callable

import torch
from hypothesis import strategies as st

from devshim.testing import tensors

FLOATS = (torch.float32, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32)
NUMBERS = (*FLOATS, torch.int64)
# Each dtype is another compile, so the rarer ones go to a few kernels of each family.
WITH_BOOL = (*NUMBERS, torch.bool)
EVERY_KIND = (*WITH_BOOL, torch.complex64, torch.complex128)

# Each new shape is a compile, so the letters of a shape take their sizes together. Only `n` is ever empty.
TYPICAL = {"n": 2, "a": 3, "b": 4, "c": 2}
FEW_SIZES = (TYPICAL, TYPICAL, TYPICAL, TYPICAL | {"n": 0})
MANY_SIZES = (dict.fromkeys(TYPICAL, 1), dict.fromkeys(TYPICAL, 2), *FEW_SIZES, {"n": 5, "a": 17, "b": 9, "c": 3})


@dataclasses.dataclass(frozen=True)
class Operand:
    """`dims` has a letter or a digit for each dimension. Bounds are for what torch itself refuses or leaves open."""

    dims: str
    dtype: torch.dtype | None = None  # None is the dtype under test
    low: float = -math.inf
    high: float | str = math.inf  # a letter stands for the last index of that dimension
    divides: bool = False

    def strategy(self, sizes, dtype):
        shape = [sizes[dim] if dim.isalpha() else int(dim) for dim in self.dims]
        high = sizes[self.high] - 1 if isinstance(self.high, str) else self.high
        if (self.dtype or dtype).is_complex:
            part = tensors(shape, dtype.to_real(), min_value=-100, max_value=100)
            return st.builds(torch.complex, part, part)
        values = tensors(shape, self.dtype or dtype, min_value=self.low, max_value=high)
        # The CPU raises for an integer over 0, and the smallest integer over -1 kills the process.
        return values.map(lambda x: x.masked_fill((x == 0) | (x == -1), 1)) if self.divides else values


def index(dims, into):
    return Operand(dims, torch.int64, 0, into)


def mask(dims):
    return Operand(dims, torch.bool)


def probability(dims):
    return Operand(dims, low=0, high=1)


def not_negative(dims):
    return Operand(dims, low=0)


def divisor(dims):
    return Operand(dims, divides=True)


class Kernel:
    """A function and its operands. A string holds the shapes of operands that take any value, such as "na ab"."""

    def __init__(self, fn: Callable, *operands: str | Operand, dtypes=FLOATS):
        self.fn, self.dtypes, self.operands = fn, dtypes, []
        for given in operands or ["na"]:
            self.operands += map(Operand, given.split()) if isinstance(given, str) else [given]

    def inputs(self, dtype, sizes):
        choices = [st.tuples(*(operand.strategy(size, dtype) for operand in self.operands)) for size in sizes]
        return st.one_of(choices)
