"""Reads from the caller's bytecode how it uses a loader.

A peek and an epoch make the same calls for their first batch, yet one must leave the position alone. So must the end
of a `for` loop be told from a `next()` that will never be called again. Only the calling code shows which it is.
"""

import dis
import functools
import inspect
import itertools
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_ITERATING_OPERATIONS = ("FOR_ITER", "SEND", "YIELD_FROM")
_CALLING_OPERATIONS = ("CALL", "PRECALL", "CALL_FUNCTION", "CALL_METHOD")
# These make up a simple expression, such as `self.loaders["train"]`.
_EXPRESSION_PREFIXES = ("LOAD_", "BINARY_", "PUSH_NULL", "EXTENDED_ARG", "STORE_FAST_LOAD_FAST")
_NAME_OPERATIONS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")


class CallSite(NamedTuple):
    """The code that called `iter()` on a loader."""

    location: tuple[CodeType, int]
    is_peek: bool  # It reads `next(iter(batches))`.
    is_cycled: bool  # It reads `cycle(batches)`.

    @staticmethod
    def of(frame: FrameType) -> "CallSite":
        names = _names_before_call(frame.f_code, frame.f_lasti)
        return CallSite(
            location=(frame.f_code, frame.f_lineno),
            is_peek=("next", "iter") in itertools.pairwise(names),
            is_cycled="cycle" in names,
        )


class Consumer(NamedTuple):
    """The code that asked for a pass's first batch."""

    # It is a `for` loop, perhaps around `zip` or a generator. Whatever happens while the pass is open is in its body.
    is_for_loop: bool
    # It will ask again after the last batch, since it is a loop or it handles `StopIteration`.
    expects_stop: bool
    is_evaluation: bool  # It is a `for` loop under `torch.no_grad()`.

    @staticmethod
    def of(frame: FrameType) -> "Consumer":
        instruction = _instruction_at(frame.f_code, frame.f_lasti)
        has_default = instruction.opname in _CALLING_OPERATIONS and instruction.arg == 2  # As in `next(it, None)`.
        handles_stop = has_default or "StopIteration" in frame.f_code.co_names
        while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back is not None:
            frame = frame.f_back
        is_for_loop = _instruction_at(frame.f_code, frame.f_lasti).opname == "FOR_ITER"
        return Consumer(
            is_for_loop=is_for_loop,
            expects_stop=handles_stop or instruction.opname in _ITERATING_OPERATIONS,
            is_evaluation=is_for_loop and not torch.is_grad_enabled(),
        )


@functools.lru_cache(maxsize=256)
def _instructions_up_to(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.offset <= offset]


def _instruction_at(code: CodeType, offset: int) -> dis.Instruction:
    return _instructions_up_to(code, offset)[-1]


def _names_before_call(code: CodeType, offset: int) -> list[str]:
    """Return the names that lead up to the call at `offset`: `["next", "iter", "data"]` for `next(iter(data))`."""
    *earlier, current = _instructions_up_to(code, offset)
    if current.opname not in _CALLING_OPERATIONS:
        return []
    if earlier[-1].opname == "PRECALL":  # Python 3.11 makes a call with two instructions.
        earlier.pop()
    names = []
    for instruction in reversed(earlier):
        if not instruction.opname.startswith(_EXPRESSION_PREFIXES):
            break
        if instruction.opname in _NAME_OPERATIONS:
            names.append(instruction.argval)
    return names[::-1]
