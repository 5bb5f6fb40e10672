"""Brings a rank's exception to the caller as itself, with one short traceback."""

import ast
import contextlib
import re
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

from .._errors import RankError
from .._frames import is_devshim_file, is_user_file

# Two lines a frame. With the caller's own frames and the message, a traceback stays under 30 lines.
_LINES_FOR_FRAMES_AND_MESSAGE = 18
_BROKEN_CONNECTION = re.compile(r"gloo|NCCL|by peer|Broken pipe", re.IGNORECASE)


class Frame(NamedTuple):
    file: str
    line: int
    name: str
    first_line: int


class Failure(NamedTuple):
    rank: int
    kind: str
    message: str
    frames: list[Frame]
    cause: str | None
    pickles: list[bytes]  # the best way to rebuild the exception first

    @staticmethod
    def of(rank: int, error: BaseException, dumps: Callable[[object], bytes]) -> "Failure":
        frames, cause = _frames(error), error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if isinstance(error, SystemExit):
            error = RankError(
                f"Rank {rank} exited early, with sys.exit({error.code!r}) (exit code "
                f"{error.code if isinstance(error.code, int) else int(error.code is not None)}). "
                "Return from the function, or raise an exception."
            )
        message, pickles, attributes = _text(error), [], {}
        for name, value in vars(error).items():
            with contextlib.suppress(Exception):
                dumps(value)
                attributes[name] = value
        for form in (error, *(_Bare(type(error), args, attributes) for args in (error.args, (message,)))):
            with contextlib.suppress(Exception):
                pickles.append(dumps(form))
        where = "".join(f", at {file}:{line}" for file, line, *_ in _frames(cause)[-1:]) if cause else ""
        summary = f"{type(cause).__name__}: {_text(cause).partition(chr(10))[0]}{where}" if cause else None
        return Failure(rank, type(error).__name__, message, frames, summary, pickles)

    @property
    def may_be_a_consequence(self) -> bool:
        """Whether this is how a rank fails when another one is gone."""
        return bool(_BROKEN_CONNECTION.search(self.message))

    def rebuilt(self, loads: Callable[[bytes], Any], remark: str = "") -> BaseException:
        errors: list[BaseException] = []
        for data in self.pickles:
            with contextlib.suppress(Exception):
                errors.append(loads(data))
        errors = [error for error in errors if _text(error) == self.message] or errors
        error = errors[0] if errors else RankError(f"Rank {self.rank} raised {self.kind}: {self.message}")
        frames = _shortened(self.frames, len(self.message.splitlines()))
        left_out = f" ({len(self.frames) - len(frames)} frames are left out)" * (frames != self.frames)
        note = f"Raised on rank {self.rank}{left_out}" + (f", after {self.cause}." if self.cause else ".") + remark
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
        frames = [first._replace(name=f"{first.name}, on rank {self.rank}") for first in frames[:1]] + frames[1:]
        return BaseException.with_traceback(error, _traceback(frames))


def _shortened(frames: list[Frame], message_lines: int) -> list[Frame]:
    """Keeps the user's outermost and innermost frames, and the one that raised."""
    room = max((_LINES_FOR_FRAMES_AND_MESSAGE - message_lines) // 2, 3)
    if len(frames) <= room:
        return frames
    users = [frame for frame in frames[:-1] if is_user_file(frame.file)]
    del users[room // 3 : max(len(users) - (room - 1 - room // 3), 0)]
    return [*users, frames[-1]]


class _Bare:
    """An exception without a call to its `__init__`, whose arguments need not be its `args`."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> Any:
        return _bare, self._parts


def _bare(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return repr(error.args)


def _frames(error: BaseException) -> list[Frame]:
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames = [Frame(code.co_filename, line or 1, code.co_name, code.co_firstlineno) for code, line in places]
    return [frame for frame in frames if not is_devshim_file(frame.file)]


def _traceback(frames: list[Frame]) -> TracebackType | None:
    """Real traceback objects, so that Python, IPython and pytest each show them in their own way."""
    chain = None
    for file, line, name, first_line in reversed(frames):
        tree, offset = ast.parse("frame()", mode="eval"), max(line - first_line, 0) + 1
        for node in ast.walk(tree.body):  # with no columns, so that nothing is underlined
            vars(node).update(lineno=offset, end_lineno=offset, col_offset=-1, end_col_offset=-1)
        code = compile(tree, file, "eval").replace(co_name=name, co_firstlineno=first_line)
        frame = eval(code, {"frame": sys._getframe})
        chain = TracebackType(chain, frame, frame.f_lasti, line)
    return chain
