"""Ports a `.py` file. LibCST keeps its encoding and line endings."""

import libcst as cst

from .documents import FileProblem, Ported, find_syntax_error, unified_diff
from .port import port


def port_script(content: bytes, name: str, *, new_line_numbers: bool) -> Ported:
    if error := find_syntax_error(content):
        raise FileProblem(f"it can't be parsed: {error.msg}.", error.lineno or 1)
    module = cst.parse_module(content)
    ported, notes = port(module, new_line_numbers=new_line_numbers)
    lines = [f"{name}:{note.line}: {note.message}" for note in notes]
    if ported is module:
        return Ported(None, "", lines)
    code = ported.code
    if error := find_syntax_error(code):
        raise FileProblem(f"its port would not be valid Python: {error.msg}. Port it by hand.")
    return Ported(code.encode(module.encoding), unified_diff(content.decode(module.encoding), code, name), lines)
