"""Collects changes to a file's text, and applies them."""

import ast
import bisect
import functools
import re
import tokenize
from typing import NamedTuple

from .program import Program
from .tree import last_name, split_lines

_LINE_END = re.compile(r"\r\n?|\n")
# A comparison needs no parentheses as a part of these.
_LOOSE = (ast.stmt, ast.keyword, ast.IfExp, ast.BoolOp)


class _Change(NamedTuple):
    start: int
    end: int
    code: str
    comments: tuple["_Change", ...] = ()  # Puts the comments that would be lost above their statement.


class Editor:
    """Of two changes that overlap, only the outer one is made. The other is found again in the new text."""

    def __init__(self, program: Program) -> None:
        self._program = program
        first_line_end = _LINE_END.search(program.text)
        self._newline = first_line_end[0] if first_line_end else "\n"
        self._changes: list[_Change] = []
        self._removed: set[ast.stmt] = set()

    def replace(self, node: ast.expr, code: str) -> None:
        start, end = self._program.span(node)
        if self._program.is_in_f_string(node):
            # Before Python 3.12, positions in an f-string can be off, and its quotes can't be used inside it.
            is_located = self._program.text[start:end] == self._program.code(node)
            if not is_located or "'" in code or '"' in code:
                return
        self._add(node, start, end, code)

    def replace_with_comparison(self, node: ast.expr, code: str) -> None:
        self.replace(node, code if isinstance(self._program.parent[node], _LOOSE) else f"({code})")

    def insert_before(self, statement: ast.stmt, code: str) -> None:
        decorators = getattr(statement, "decorator_list", [])
        line = self._program.line_starts[min(node.lineno for node in (statement, *decorators)) - 1]
        start, _ = self._program.span(statement)
        if decorators or self._starts_its_line(statement):
            self._changes.append(_Change(line, line, f"{self._indent(statement)}{code}{self._newline}"))
        else:
            self._changes.append(_Change(start, start, f"{code}; "))

    def insert_after(self, statement: ast.stmt, *lines: str) -> None:
        """Add lines after a statement that is alone on its line."""
        end = self._end_of_line(statement)
        code = "".join(f"{self._newline}{self._indent(statement)}{line}" for line in lines)
        self._changes.append(_Change(end, end, code))

    def put_under(self, statement: ast.stmt, header: str) -> None:
        """Indent a statement that is alone on its line, and put a header such as `if x:` above it."""
        indent = self._indent(statement)
        step = "\t" if "\t" in indent else "    "
        self.insert_before(statement, header)
        code = self._program.code(statement)
        if not re.search("'''|\"\"\"|\\\\", code):  # A string that goes over several lines must stay as it is.
            code = step.join(split_lines(code))
        self._add(statement, *self._program.span(statement), step + code)

    def remove(self, statement: ast.stmt) -> None:
        """Remove a statement, and an `if` that has no other purpose."""
        program = self._program
        self._removed.add(statement)
        is_last = self._removed.issuperset(program.block(statement))
        outer = program.parent[statement]
        if is_last and isinstance(outer, ast.If) and self._is_plain_guard(outer):
            self.remove(outer)
        elif is_last or not self.is_alone(statement):
            self._add(statement, *program.span(statement), "pass")
        else:
            assert statement.end_lineno is not None
            start, end = program.line_starts[statement.lineno - 1], program.line_starts[statement.end_lineno]
            self._add(statement, start, end, "")

    def is_alone(self, statement: ast.stmt) -> bool:
        """Tell whether a statement shares its lines with no other."""
        rest = self._program.text[self._program.span(statement)[1] : self._end_of_line(statement)]
        return self._starts_its_line(statement) and rest.strip()[:1] in ("", "#")

    def apply(self) -> tuple[str, list[int]] | None:
        """Return the new text, and for each of its lines the index of the old line that it comes from."""
        changes: list[_Change] = []
        end = 0
        for change in sorted(self._changes, key=_outer_first):
            if change.start >= end:
                changes += [*change.comments, change]
                end = change.end
        if not changes:
            return None

        text = self._program.text
        pieces = []
        origins = [0]
        end = 0
        for change in sorted(changes, key=_outer_first):
            pieces += [text[end : change.start], change.code]
            first, last = self._line_at(change.start), self._line_at(change.end)
            origins += range(self._line_at(end) + 1, first + 1)
            num_line_ends = len(_LINE_END.findall(change.code))
            origins += [min(first + 1 + index, last) for index in range(num_line_ends)]
            if num_line_ends or not change.code:  # The rest of the last line follows.
                origins[-1] = last
            end = change.end
        origins += range(self._line_at(end) + 1, len(self._program.lines))
        return "".join([*pieces, text[end:]]), origins

    def _add(self, node: ast.expr | ast.stmt, start: int, end: int, code: str) -> None:
        text = self._program.text
        if code and start and text[start - 1].isalnum():  # As in `return"cuda"`.
            code = f" {code}"
        if code and text[end : end + 1].isalnum():
            code = f"{code} "
        comments = []
        if "#" in text[start:end]:
            statement = self._program.statement(node)
            line = self._program.line_starts[statement.lineno - 1]
            for offset, comment in self._comments:
                if start <= offset < end and comment not in code:
                    comments.append(_Change(line, line, f"{self._indent(statement)}{comment}{self._newline}"))
        self._changes.append(_Change(start, end, code, tuple(comments)))

    @functools.cached_property
    def _comments(self) -> list[tuple[int, str]]:
        lines = (line.rstrip("\r\n") + "\n" for line in self._program.lines)
        return [
            (self._program.line_starts[token.start[0] - 1] + token.start[1], token.string)
            for token in tokenize.generate_tokens(lines.__next__)
            if token.type == tokenize.COMMENT
        ]

    def _is_plain_guard(self, branch: ast.If) -> bool:
        """Tell whether an `if` has no other branch, and its test does nothing but ask."""
        is_elif = self._program.code(branch).startswith("elif")
        actions = [node for node in ast.walk(branch.test) if isinstance(node, ast.Call | ast.NamedExpr)]
        questions = ("is_available", "is_initialized", "device_count")
        only_asks = all(isinstance(node, ast.Call) and last_name(node.func) in questions for node in actions)
        return only_asks and not branch.orelse and not is_elif

    def _line_at(self, offset: int) -> int:
        return bisect.bisect_right(self._program.line_starts, offset, hi=len(self._program.lines)) - 1

    def _indent(self, statement: ast.stmt) -> str:
        line = self._program.lines[statement.lineno - 1]
        return line.removesuffix(line.lstrip(" \t"))

    def _starts_its_line(self, statement: ast.stmt) -> bool:
        return statement.col_offset == len(self._indent(statement))

    def _end_of_line(self, statement: ast.stmt) -> int:
        assert statement.end_lineno is not None
        index = statement.end_lineno - 1
        return self._program.line_starts[index] + len(self._program.lines[index].rstrip("\r\n"))


def _outer_first(change: _Change) -> tuple[int, bool, int]:
    """An insertion comes before a replacement that starts at the same place."""
    return change.start, change.end > change.start, -change.end
