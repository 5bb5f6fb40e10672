"""Ports a `.py` file, in the encoding that Python would read it in."""

import io
import tokenize

from .documents import FileProblem, Ported, find_syntax_error, unified_diff
from .port import port


def port_script(content: bytes, name: str, *, new_line_numbers: bool) -> Ported:
    if error := find_syntax_error(content):
        raise FileProblem(f"it can't be parsed: {error.msg}.", error.lineno or 1)
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    old = content.decode(encoding)
    new, notes = port(old, new_line_numbers=new_line_numbers)
    lines = [f"{name}:{note.line}: {note.message}" for note in notes]
    return Ported(None if new == old else new.encode(encoding), unified_diff(old, new, name), lines)
