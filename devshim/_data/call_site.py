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

    @property
    def line(self) -> str:
        code, number = self.location
        return f"{code.co_filename}:{number}"

    @staticmethod
    def of(frame: FrameType) -> "CallSite":
        names = _names_before_call(frame.f_code, frame.f_lasti)
        frame = _outside_wrappers(frame)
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
    # It may want one batch only: it is a bare `next()`, or a `for` loop whose body always breaks.
    may_take_one_batch: bool
    is_evaluation: bool  # It is a `for` loop, or a call such as `sum` or `list`, under `torch.no_grad()`.

    @staticmethod
    def of(frame: FrameType) -> "Consumer":
        instruction = _instruction_at(frame)
        has_default = instruction.opname in _CALLING_OPERATIONS and instruction.arg == 2  # As in `next(it, None)`.
        handles_stop = has_default or "StopIteration" in frame.f_code.co_names
        expects_stop = handles_stop or instruction.opname in _ITERATING_OPERATIONS
        frame = _outside_wrappers(frame)
        is_for_loop = _instruction_at(frame).opname == "FOR_ITER"
        names = set(_names_before_call(frame.f_code, frame.f_lasti))
        calls_next = not names.isdisjoint(("next", "__next__"))
        drains = is_for_loop or (not calls_next and (expects_stop or not names.isdisjoint(("list", "tuple"))))
        return Consumer(
            is_for_loop=is_for_loop,
            expects_stop=expects_stop,
            may_take_one_batch=not _loops_back(frame) if is_for_loop else calls_next and not expects_stop,
            is_evaluation=drains and not torch.is_grad_enabled(),
        )


def _outside_wrappers(frame: FrameType) -> FrameType:
    """Return the frame that gets the batches in the end, past generators such as tqdm's."""
    while frame.f_back is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=256)
def _instructions_up_to(code: CodeType, offset: int) -> list[dis.Instruction]:
    instructions: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        # Python 3.10 gives the offset of an instruction's prefix, if it has one. A loop with a long body does.
        if instruction.offset > offset and instructions[-1].opname != "EXTENDED_ARG":
            break
        instructions.append(instruction)
    return instructions


def _instruction_at(frame: FrameType) -> dis.Instruction:
    return _instructions_up_to(frame.f_code, frame.f_lasti)[-1]


def _loops_back(frame: FrameType) -> bool:
    """Whether anything jumps to the frame's current instruction, which is the head of a `for` loop."""
    *earlier, current = _instructions_up_to(frame.f_code, frame.f_lasti)
    prefixes = itertools.takewhile(lambda instruction: instruction.opname == "EXTENDED_ARG", reversed(earlier))
    return any(instruction.is_jump_target for instruction in (current, *prefixes))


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
