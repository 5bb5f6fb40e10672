"""Compares the files that two runs have written."""

import os
from collections.abc import Iterator

from ..._utils.text import counted
from .events import FinalFile, Trace, Wrote
from .hiding import without_numbers
from .printed import NAMES_A_RANK, Line, NumberComparison, parse
from .summaries import distances


class FileComparison:
    """Files that both runs wrote only before their first update describe the setup, and are left out.

    Args:
        control: A repetition of the expected run, if one was made. What differs there too is no fault.
        is_exact: The runs should be equal bit for bit, and not only up to rounding.

    Attributes:
        differences: By path. Each completes a sentence that begins with the path.
        skipped: By path, why a difference in it was not judged.
    """

    def __init__(
        self, actual: Trace, expected: Trace, control: Trace | None, tolerance: float, nprocs: int, is_exact: bool
    ) -> None:
        self._tolerance, self._nprocs, self._is_exact = tolerance, nprocs, is_exact
        paths = _paths_written_in_training(actual) | _paths_written_in_training(expected)
        files, expected_files, control_files = (_by_path(trace) for trace in (actual, expected, control or expected))
        self.compared: list[str] = []
        self.differences: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        missing, extra = (expected_files.keys() - files.keys()) & paths, (files.keys() - expected_files.keys()) & paths
        # A name may hold a rounded metric, or the number of a run that counts its starts.
        renamed = set(map(without_numbers, missing)) & set(map(without_numbers, extra))
        folders = {os.path.dirname(path) for path in expected_files}
        for path in sorted(missing | extra if is_exact else missing):
            is_in_new_folder = os.path.dirname(path) not in folders
            names_repeat = path in control_files if path in missing else control_files.keys() == expected_files.keys()
            if not names_repeat or is_in_new_folder or without_numbers(path) in renamed:
                self.skipped[path] = "only one of the runs has a file of that name"
            else:
                self.differences[path] = "is not written" if path in missing else "is written, and should not be"
        for path in sorted(paths & files.keys() & expected_files.keys() & control_files.keys()):
            self.compared.append(path)
            if difference := next(self._compare(files[path], expected_files[path], control_files[path]), None):
                self.differences[path] = difference

    def _compare(self, actual: FinalFile, expected: FinalFile, control: FinalFile) -> Iterator[str]:
        if actual.checksum != expected.checksum:
            if self._is_exact and control.checksum == expected.checksum:
                yield "has other contents"
            self.skipped[actual.path] = "its bytes differ, and its format is unknown"
            return
        noise = _tensor_gaps(control, expected)
        for name, gap in _tensor_gaps(actual, expected).items():
            if gap > max(self._tolerance, 3 * noise[name]):
                shape, expected_shape = actual.tensors.get(name, [None])[0], expected.tensors[name][0]
                shapes = f", of shape {shape} for {expected_shape}" * (shape != expected_shape)
                yield f"has other values in {name}{shapes}"
        if not actual.is_appended and (difference := _compare_words(actual.lines, expected.lines)):
            if _compare_words(control.lines, expected.lines):
                self.skipped[actual.path] = "its lines differ in each run"
            else:
                yield difference + " (the resumed run has written over the earlier ones)" * (
                    actual.is_appended is False
                )
        # A resumed run's log lacks the lines that a kill left unwritten, so lines are paired from the end.
        lines = ([Line(file.path, None, text) for text in reversed(file.lines)] for file in (actual, expected, control))
        numbers = NumberComparison(next(lines), next(lines), next(lines), self._tolerance, self._nprocs)
        for pair in numbers.mismatches.values():
            yield f'has {pair.actual.text} in place of {pair.expected.text}, in "{pair.line.text.strip()[:200]}"'
        self.skipped |= numbers.skipped


def _paths_written_in_training(trace: Trace) -> set[str]:
    return {path for wrote in trace.all(Wrote) if wrote.num_updates for path in wrote.paths}


def _by_path(trace: Trace) -> dict[str, FinalFile]:
    return {file.path: file for file in trace.all(FinalFile)}


def _tensor_gaps(actual: FinalFile, expected: FinalFile) -> dict[str, float]:
    names = [name for name, (shape, _) in expected.tensors.items() if actual.tensors.get(name, [None])[0] == shape]
    gaps = distances([actual.tensors[name][1] for name in names], [expected.tensors[name][1] for name in names])
    return dict.fromkeys(expected.tensors, float("inf")) | dict(zip(names, gaps))


def _compare_words(actual: list[str], expected: list[str]) -> str | None:
    """The expected lines must be there, once and in order, apart from their numbers. Other lines may be there too."""
    lines, expected_lines = (
        [parse(text) for text in each if not NAMES_A_RANK.search(text)] for each in (actual, expected)
    )
    known = {words for words, _ in expected_lines}
    is_repeated = sum(words in known for words, _ in lines) > len(expected_lines)
    if is_repeated or len(lines) < len(expected_lines):
        return f"has {counted(len(lines), 'line')} in place of {len(expected_lines)}"
    remaining = (words for words, _ in lines)
    for words, numbers in expected_lines:
        # A duration's words change with its size.
        if all(number.is_comparable for number in numbers) and words not in remaining:
            return f'lacks the line "{words[:100]}", in which # stands for a number, or has it in another place'
    return None
