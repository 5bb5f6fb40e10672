"""Ports the code of one file: makes edits until none is left, and then collects the notes on what remains."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from . import notes
from .editor import Editor
from .edits import imports, models, placement, runtimes, storage, training
from .program import Program

# A stage runs only when the earlier ones have nothing left to do. So the last round is what a second run would be.
_STAGES: tuple[tuple[Callable[[Program, Editor], None], ...], ...] = (
    (
        placement.edit_device_objects,
        placement.edit_names,
        placement.edit_moves,
        training.edit_backward,
        training.edit_seeds,
        training.edit_autocast,
        runtimes.edit_simple_calls,
        runtimes.edit_xla_steps,
        runtimes.edit_collectives,
        runtimes.edit_launches,
        storage.edit_folders,
    ),
    (
        imports.add_imports,
        placement.edit_availability,
        training.edit_loaders,
        models.edit_models,
        storage.edit_saves,
        storage.edit_loads,
    ),
    (imports.remove_xla_imports,),
)
_NOTES = (notes.calls_left, notes.device_tests_left, notes.devices_chosen_too_soon_or_late, notes.unseen_by_verify)


class Note(NamedTuple):
    line: int
    message: str


def port(text: str, *, new_line_numbers: bool) -> tuple[str, list[Note]]:
    """Return the ported text and the notes on it, with the line numbers of the new text or of the old."""
    original = program = Program(text)
    if obstacle := next(notes.obstacles(program), None):
        return text, [Note(obstacle[0].lineno, obstacle[1])]

    old_lines = list(range(1, len(program.lines) + 1))  # For each line, the number that it had at first.
    while edited := _edit_once(program):
        text, origins = edited
        old_lines = [old_lines[index] for index in origins]
        program = Program(text)

    found = set()
    for node, message in notes.lost_choice(original):
        found.add(Note(bisect.bisect_left(old_lines, node.lineno) + 1 if new_line_numbers else node.lineno, message))
    for find_notes in _NOTES:
        for node, message in find_notes(program):
            found.add(Note(node.lineno if new_line_numbers else old_lines[node.lineno - 1], message))
    return text, sorted(found)


def _edit_once(program: Program) -> tuple[str, list[int]] | None:
    for stage in _STAGES:
        editor = Editor(program)
        for edit in stage:
            edit(program, editor)
        if edited := editor.apply():
            return edited
    return None
