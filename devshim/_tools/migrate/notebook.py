"""Ports a notebook. Its code cells are joined into one module, since a name often comes from an earlier cell.

Magics and shell lines are not Python. Each is swapped for a placeholder that is, and swapped back afterwards.
"""

import bisect
import itertools
import re
from typing import Any

import nbformat

from .documents import MAX_CODE_BYTES, FileProblem, Ported, check_size, find_syntax_error, unified_diff
from .port import port

_END_OF_CELL = "__devshim_end_of_cell__\n"
_PLACEHOLDER = re.compile(r"__devshim_magic_(\d+)__(; )?")
_MAGIC = re.compile(
    r"""(?P<indent>[ \t]*)(?:
        (?P<timed>%time\ +)                  # What follows is Python, and is ported.
        | (?:[\w., ]+=\s*)?[!%?]             # `!ls`, `%cd x` and `files = !ls`
        | [\w.*]+\?\??\s*$                   # `model?`
        | (?:pip|conda|cd|ls|mkdir|cat)\s    # IPython takes these without their `%`.
    )""",
    re.VERBOSE,
)
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_CELL_MAGICS_AROUND_PYTHON = ("time", "timeit", "capture", "prun")


def port_notebook(content: bytes, name: str, *, new_line_numbers: bool) -> Ported:
    notebook = _read(content)
    cells = {}
    notes = []
    for number, cell in enumerate(notebook.cells, 1):
        magic = _CELL_MAGIC.match(cell.source)
        if cell.cell_type == "code" and (magic is None or magic[1] in _CELL_MAGICS_AROUND_PYTHON):
            cells[number] = cell
        elif cell.cell_type == "code" and magic and magic[1] in ("writefile", "file", "python", "python3"):
            advice = "Save its code as a script, and run `devshim migrate` on that."
            notes.append(f"{name}:1: cell {number}: this %%{magic[1]} cell was left. {advice}")
    check_size(sum(len(cell.source.encode()) for cell in cells.values()), MAX_CODE_BYTES, "its code")

    magics: list[str] = []
    old = [f"{_hide_magics(cell.source, number, magics)}\n" for number, cell in cells.items()]
    ported, found = port("".join(code + _END_OF_CELL for code in old), new_line_numbers=new_line_numbers)
    new = ported.split(_END_OF_CELL)[:-1]

    lengths = [code.count("\n") + 1 for code in (new if new_line_numbers else old)]
    first_lines = list(itertools.accumulate(lengths, initial=1))
    for note in found:
        index = bisect.bisect_right(first_lines, note.line) - 1
        notes.append(f"{name}:{note.line - first_lines[index] + 1}: cell {list(cells)[index]}: {note.message}")
    diff = ""
    for (number, cell), before, after in zip(cells.items(), old, new):
        if after != before:
            source = _PLACEHOLDER.sub(lambda match: magics[int(match[1])], after).removesuffix("\n")
            diff += unified_diff(f"{cell.source}\n", f"{source}\n", f"{name} (cell {number})")
            cell.source = source
    return Ported(f"{nbformat.writes(notebook)}\n".encode() if diff else None, diff, notes)


def _read(content: bytes) -> Any:
    try:
        notebook = nbformat.reads(content.decode(), as_version=4)
        for cell in notebook.cells:
            if not isinstance(cell.source, str) or not cell.cell_type:
                raise ValueError("a cell has no text")
    except Exception as error:  # nbformat raises whatever the damage causes.
        raise FileProblem(f"it can't be read as a notebook: {str(error).splitlines()[0][:200]}") from error
    return notebook


def _hide_magics(source: str, cell_number: int, magics: list[str]) -> str:
    """Swap only the lines that Python's parser stumbles on, so that a `%` in a string or in a formula stays."""
    lines = source.split("\n")
    while error := find_syntax_error("\n".join(lines)):
        index = min(error.lineno or 1, len(lines)) - 1
        match = _MAGIC.match(lines[index])
        if match is None:
            raise FileProblem(f"cell {cell_number} can't be parsed: {error.msg}.", index + 1)
        indent = match["indent"]
        if match["timed"]:
            lines[index] = f"{indent}__devshim_magic_{len(magics)}__; {lines[index][match.end() :]}"
            magics.append(match["timed"])
            continue
        while True:  # A shell line may go on after a backslash.
            line = lines[index]
            lines[index] = f"{indent}__devshim_magic_{len(magics)}__"
            magics.append(line.removeprefix(indent))
            index += 1
            if not line.endswith("\\") or index == len(lines):
                break
    return "\n".join(lines)
