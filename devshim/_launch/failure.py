"""Brings a rank's exception to the caller as itself, with a short traceback that names the rank."""

import ast
import re
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

from .._utils.errors import RankError
from .._utils.frames import is_devshim_file, is_user_file
from .._utils.log import log_and_ignore

# With the caller's own frames, this keeps a traceback under 30 lines. Each frame takes two.
_MAX_LINES_OF_FRAMES_AND_MESSAGE = 18
_MIN_FRAMES = 3
_MAX_CAUSES = 3
_BROKEN_CONNECTION = re.compile(r"gloo|NCCL|by peer|Broken pipe", re.IGNORECASE)

Dumps = Callable[[object], bytes]
Loads = Callable[[bytes], Any]


class Frame(NamedTuple):
    filename: str
    line_number: int
    function_name: str
    first_line_number: int  # The function's. IPython finds its source by this.


class Failure(NamedTuple):
    """An exception on its way from a rank to the supervisor."""

    rank: int
    type_name: str
    message: str
    frames: list[Frame]  # Without devshim's own.
    pickles: list[bytes]  # Several ways to rebuild the exception, the most faithful first.
    cause: "Failure | None"  # Its `__cause__`, or else the exception during whose handling it was raised.
    is_cause_explicit: bool

    @staticmethod
    def capture(rank: int, error: BaseException, dumps: Dumps, max_causes: int = _MAX_CAUSES) -> "Failure":
        frames = _frames_of(error)
        is_cause_explicit = error.__cause__ is not None
        cause = error.__cause__ if is_cause_explicit or error.__suppress_context__ else error.__context__
        captured_cause = None
        if cause is not None and max_causes > 0:
            captured_cause = Failure.capture(rank, cause, dumps, max_causes - 1)
        if isinstance(error, SystemExit):  # Raised in the caller, it would end the program without a word.
            error = _early_exit_error(rank, error)
        pickles = _pickle_exception(error, dumps)
        return Failure(
            rank, type(error).__name__, _message_of(error), frames, pickles, captured_cause, is_cause_explicit
        )

    @property
    def may_be_a_consequence(self) -> bool:
        """Whether this is how a rank fails when another one is gone."""
        return bool(_BROKEN_CONNECTION.search(self.message))

    def to_exception(self, loads: Loads, remark: str = "") -> BaseException:
        """Rebuild the exception, with a note that names the rank and ends with `remark`."""
        error = self._rebuild(loads)
        note = f"Raised on rank {self.rank}"
        if num_left_out := len(self.frames) - len(self._frames_to_show()):
            note += f" ({num_left_out} frames are left out)"
        if self.cause is not None:
            note += f", after {self.cause.summary()}"
        # Python 3.10 has no `add_note`, and a frozen dataclass allows no assignment.
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), f"{note}.{remark}"]
        return error

    def summary(self) -> str:
        first_line = self.message.partition("\n")[0]
        location = f", at {self.frames[-1].filename}:{self.frames[-1].line_number}" if self.frames else ""
        return f"{self.type_name}: {first_line}{location}"

    def _rebuild(self, loads: Loads) -> BaseException:
        error = self._unpickle(loads)
        if self.cause is not None:
            attribute = "__cause__" if self.is_cause_explicit else "__context__"
            object.__setattr__(error, attribute, Failure._rebuild(self.cause, loads))
        frames = self._frames_to_show()
        if frames:
            frames[0] = frames[0]._replace(function_name=f"{frames[0].function_name}, on rank {self.rank}")
        return BaseException.with_traceback(error, _build_traceback(frames))

    def _unpickle(self, loads: Loads) -> BaseException:
        candidates: list[BaseException] = []
        for data in self.pickles:
            with log_and_ignore("unpickle a rank's exception", Exception):
                candidates.append(loads(data))
        # An exception whose `__init__` builds the message can unpickle without an error, but with another message.
        for candidate in candidates:
            if _message_of(candidate) == self.message:
                return candidate
        return candidates[0] if candidates else RankError(f"Rank {self.rank} raised {self.type_name}: {self.message}")

    def _frames_to_show(self) -> list[Frame]:
        """If there are too many, keep the user's outermost and innermost frames, and the one that raised."""
        max_frames = max((_MAX_LINES_OF_FRAMES_AND_MESSAGE - len(self.message.splitlines())) // 2, _MIN_FRAMES)
        if len(self.frames) <= max_frames:
            return list(self.frames)
        *outer_frames, raising_frame = self.frames
        user_frames = [frame for frame in outer_frames if is_user_file(frame.filename)]
        num_outermost = max_frames // 3
        num_innermost = max_frames - num_outermost - 1
        return [*user_frames[:num_outermost], *user_frames[num_outermost:][-num_innermost:], raising_frame]


def _early_exit_error(rank: int, system_exit: SystemExit) -> RankError:
    code = system_exit.code
    exit_code = code if isinstance(code, int) else int(code is not None)
    return RankError(
        f"Rank {rank} exited early, with sys.exit({code!r}) (exit code {exit_code}). "
        "Return from the function, or raise an exception."
    )


def _pickle_exception(error: BaseException, dumps: Dumps) -> list[bytes]:
    """Pickle it as it is, then without calling its `__init__`, and then also with only its message as `args`."""
    attributes = {}
    for name, value in vars(error).items():
        with log_and_ignore(f"pickle the attribute {name!r} of an exception", Exception):
            dumps(value)
            attributes[name] = value
    forms = [
        error,
        _ExceptionWithoutInit(type(error), error.args, attributes),
        _ExceptionWithoutInit(type(error), (_message_of(error),), attributes),
    ]
    pickles = []
    for form in forms:
        with log_and_ignore("pickle an exception", Exception):
            pickles.append(dumps(form))
    return pickles


class _ExceptionWithoutInit:
    """Unpickles as an exception whose `__init__` is never called, since that may take other arguments than `args`."""

    def __init__(self, cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._arguments = (cls, args, attributes)

    def __reduce__(self) -> Any:
        return _new_exception, self._arguments


def _new_exception(cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(attributes)
    return error


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return repr(error.args)


def _frames_of(error: BaseException) -> list[Frame]:
    return [
        Frame(frame.f_code.co_filename, line_number or 1, frame.f_code.co_name, frame.f_code.co_firstlineno)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not is_devshim_file(frame.f_code.co_filename)
    ]


def _build_traceback(frames: list[Frame]) -> TracebackType | None:
    """Return real traceback objects, so that Python, IPython and pytest each show them in their own way."""
    chain = None
    for frame in reversed(frames):
        chain = _build_entry(frame, chain)
    return chain


def _build_entry(frame: Frame, inner: TracebackType | None) -> TracebackType:
    """Python makes a frame only by running code, so this runs a `raise` that claims to be at the rank's line.

    It has no columns, or Python would underline them in the user's line. tblib's code has some, and hiding them
    with an instruction offset of -1 sends IPython into an endless loop.
    """
    module = ast.parse("raise LookupError")
    line = max(frame.line_number - frame.first_line_number, 0) + 1  # Lines are counted from the code's first.
    for node in ast.walk(module):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    code = compile(module, frame.filename, "exec")
    code = code.replace(co_name=frame.function_name, co_firstlineno=frame.first_line_number)
    try:
        exec(code, {})
    except LookupError as error:
        assert error.__traceback__ is not None
        entry = error.__traceback__.tb_next
    assert entry is not None
    return TracebackType(inner, entry.tb_frame, entry.tb_lasti, frame.line_number)
