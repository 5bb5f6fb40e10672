"""What porting one file gives, and the parsing that scripts and notebooks share."""

import dataclasses
import difflib
import io

from .tree import parse

MAX_CODE_BYTES = 1_000_000


class FileProblem(Exception):
    """A file can't be ported, and is left as it is."""

    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line


@dataclasses.dataclass
class Ported:
    content: bytes | None  # None if nothing changed.
    diff: str
    notes: list[str]


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise FileProblem(f"{what} has {size:,} bytes, and the limit is {limit:,}. Split it, or port it by hand.")


def find_syntax_error(code: str | bytes) -> SyntaxError | None:
    try:
        parse(code)
    except SyntaxError as error:
        return error
    except (ValueError, MemoryError) as error:  # A null byte before Python 3.12, or the parser's stack is full.
        return SyntaxError(str(error) or "it is nested too deeply")
    return None


def unified_diff(old: str, new: str, name: str) -> str:
    lines = difflib.unified_diff(_lines(old), _lines(new), name, name)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _lines(text: str) -> list[str]:
    return list(io.StringIO(text, newline="\n"))  # Unlike splitlines(), this doesn't split at a form feed.
