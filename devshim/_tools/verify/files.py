"""Compares the files that two runs have written."""

import collections
from collections.abc import Iterator

from ..._utils.text import counted
from .events import FinalFile, Trace, Wrote
from .printed import NAMES_A_RANK, Line, NumberComparison, parse
from .summaries import distances


class FileComparison:
    """Files that both runs wrote only before their first update describe the setup, and are left out.

    Args:
        control: A repetition of the expected run, if one was made. What differs there too is no fault.
        is_exact: The runs should be equal bit for bit, and not only up to rounding.

    Attributes:
        differences: By path. Each completes a sentence that begins with the path.
        skipped: The paths that differ, but may.
    """

    def __init__(
        self, actual: Trace, expected: Trace, control: Trace | None, tolerance: float, nprocs: int, is_exact: bool
    ) -> None:
        self._tolerance, self._nprocs, self._is_exact = tolerance, nprocs, is_exact
        paths = _paths_written_in_training(actual) | _paths_written_in_training(expected)
        files, expected_files, control_files = (_by_path(trace) for trace in (actual, expected, control or expected))
        names_repeat = control_files.keys() == expected_files.keys()
        self.compared: list[str] = []
        self.differences: dict[str, str] = {}
        self.skipped: set[str] = set()
        for path in sorted(paths & (files.keys() | expected_files.keys())):
            if path not in expected_files:
                if is_exact and names_repeat:
                    self.differences[path] = "is written, and the other run doesn't write it"
            elif path not in control_files:
                self.skipped.add(path)
            elif path not in files:
                self.differences[path] = "is not written"
            else:
                self.compared.append(path)
                if difference := next(self._compare(files[path], expected_files[path], control_files[path]), None):
                    self.differences[path] = difference

    def _compare(self, actual: FinalFile, expected: FinalFile, control: FinalFile) -> Iterator[str]:
        if actual.checksum != expected.checksum:
            if self._is_exact and control.checksum == expected.checksum:
                yield "has other contents"
            self.skipped.add(actual.path)
            return
        noise = _tensor_gaps(control, expected)
        for name, gap in _tensor_gaps(actual, expected).items():
            if gap > max(self._tolerance, 3 * noise[name]):
                shape, expected_shape = actual.tensors.get(name, [None])[0], expected.tensors[name][0]
                yield f"has other values in {name}" + f", of shape {shape} for {expected_shape}" * (
                    shape != expected_shape
                )
        if not actual.is_appended and _sizes(control) == _sizes(expected):
            yield from _compare_sizes(actual, expected)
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


def _sizes(file: FinalFile) -> collections.Counter[str]:
    """Count the lines by their words."""
    return collections.Counter(parse(text)[0] for text in file.lines if not NAMES_A_RANK.search(text))


def _compare_sizes(actual: FinalFile, expected: FinalFile) -> Iterator[str]:
    sizes, expected_sizes = _sizes(actual), _sizes(expected)
    has_repeated_lines = any(sizes[words] > count for words, count in expected_sizes.items() if "#" in words)
    if sizes.total() < expected_sizes.total() or (has_repeated_lines and sizes.total() > expected_sizes.total()):
        yield f"has {counted(sizes.total(), 'line')} in place of {expected_sizes.total()}"
    count, expected_count = ("".join(each.elements()).count("#") for each in (sizes, expected_sizes))
    if count < expected_count:
        yield f"has {counted(count, 'number')} in place of {expected_count}"
