"""Compares the numbers in two runs' lines of text, which they print or write to a file."""

import collections
import decimal
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?![\d.,])|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|\b(?:nan|inf)\b",
    re.IGNORECASE,
)
# These are dropped before the numbers are read: colours, a tensor's attributes, shapes, dates, times and paths.
_DECORATION = re.compile(
    r"\x1b\[[\d;]*m|, (?:device|grad_fn|dtype)=[^,)]*|Size\(\[[^]]*]\)|\d{4}-\d\d-\d\d|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
    r"|\d\d[-_]\d\d[-_]\d\d+|\d{8}[-_T]\d{4,6}|[a-zA-Z_]/[\w./-]*\d[\w./-]*"
)
_LABEL_OF_OTHER_THINGS = re.compile(
    r"(?<![a-z'])(?:time|elapsed|eta|took|duration|remaining|dt|m?s|secs?|seconds|speed|throughput|fps|sps|mfu|mem"
    r"|memory|pid|port|world|ranks?|nprocs|devices?|gpus?|workers?|shape)(?![a-z])[^a-z]*(?:[a-z]+[^a-z]*)?$",
    re.IGNORECASE,
)
_UNIT_OF_OTHER_THINGS = re.compile(
    r"\s?(?:[mµun]?s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|[kmg]i?b|ranks?|devices?"
    r"|\w*(?:/| per )s(?:ec(?:ond)?)?)(?![a-z_:=])",
    re.IGNORECASE,
)
NAMES_A_RANK = re.compile(r"\b(?:rank|process|worker|gpu|replica)\W{0,3}\d+\b", re.IGNORECASE)
# A number that changes by more than this between two equal runs comes from a clock, or is drowned in rounding.
_MAX_NOISE = 0.01


class Line(NamedTuple):
    origin: str  # The user's line that printed it, or the file's name.
    moment: Hashable  # Lines are paired in order, among those with the same origin, moment and words.
    text: str


class Number(NamedTuple):
    text: str
    is_comparable: bool  # It doesn't look like a time, a rate, or a fact about the machine.

    @property
    def value(self) -> float:
        return float(self.text.replace(",", ""))

    @property
    def last_digit(self) -> float:
        """How much rounding for print can change it."""
        exponent = decimal.Decimal(self.text.replace(",", "")).as_tuple().exponent
        is_rounded = "." in self.text or "e" in self.text
        return 1.001 * 10.0**exponent if is_rounded and isinstance(exponent, int) else 0.0


class Pair(NamedTuple):
    """The same number in two runs."""

    line: Line
    field: tuple[str, str, int]  # The line's origin, its words, and which of its numbers this is.
    actual: Number
    expected: Number

    @property
    def relative_gap(self) -> float:
        """How far they are apart, beyond their last digit."""
        if self.actual.text == self.expected.text:
            return 0.0
        gap = abs(self.actual.value - self.expected.value) - max(self.actual.last_digit, self.expected.last_digit)
        return max(gap, 0) / max(abs(self.expected.value), 1e-30) if math.isfinite(gap) else math.inf


def parse(text: str) -> tuple[str, list[Number]]:
    """Return the text without its numbers, and those."""
    text = _DECORATION.sub("", text)
    numbers: list[Number] = []
    previous_end = 0
    for match in _NUMBER.finditer(text):
        label = text[previous_end : match.start()]
        if unit := numbers and _UNIT_OF_OTHER_THINGS.match(label):
            label = label[unit.end() :]
        is_other = _LABEL_OF_OTHER_THINGS.search(label) or _UNIT_OF_OTHER_THINGS.match(text, match.end())
        numbers.append(Number(match.group(), not is_other))
        previous_end = match.end()
    return "".join(_NUMBER.sub("#", text).split()), numbers


def _pair_numbers(actual: Sequence[Line], expected: Sequence[Line]) -> Iterator[Pair]:
    waiting: dict[Hashable, collections.deque[list[Number]]] = collections.defaultdict(collections.deque)
    for line in expected:
        words, numbers = parse(line.text)
        waiting[line.origin, line.moment, words].append(numbers)
    for line in actual:
        words, numbers = parse(line.text)
        if (candidates := waiting[line.origin, line.moment, words]) and not NAMES_A_RANK.search(line.text):
            for position, (one, other) in enumerate(zip(numbers, candidates.popleft())):
                yield Pair(line, (line.origin, words, position), one, other)


class NumberComparison:
    """`control` holds the lines of a repetition of the expected run, if one was made.

    Attributes:
        mismatches: For each origin, the first number that differs.
        skipped: For each origin with numbers that could not be compared, which those are.
    """

    def __init__(
        self, actual: Sequence[Line], expected: Sequence[Line], control: Sequence[Line], tolerance: float, nprocs: int
    ) -> None:
        noise: dict[Hashable, float] = collections.defaultdict(float)
        for pair in _pair_numbers(control, expected):
            noise[pair.field] = max(noise[pair.field], pair.relative_gap)
        pairs = list(_pair_numbers(actual, expected))
        self.count = sum(pair.actual.is_comparable for pair in pairs)
        self.mismatches: dict[str, Pair] = {}
        with_numbers = {line.origin for line in expected if parse(line.text)[1]}
        unpaired = with_numbers - {pair.line.origin for pair in pairs}
        self.skipped = dict.fromkeys(sorted(unpaired), "its lines name a rank, or have no counterpart in the other run")
        for pair in pairs:
            is_number_of_ranks = (pair.expected.text, pair.actual.text) == ("1", str(nprocs))
            allowed = tolerance if pair.expected.last_digit else 0
            if is_number_of_ranks or pair.relative_gap <= allowed:
                continue
            example = f'{pair.actual.text} in "{pair.line.text.strip()[:100]}"'
            if not pair.actual.is_comparable:
                self.skipped.setdefault(
                    pair.line.origin, f"{example} differs, but looks like a time or a machine's size"
                )
            elif pair.line.moment == 0 and not pair.expected.last_digit:
                self.skipped.setdefault(
                    pair.line.origin, f"{example} differs, but may describe a batch before training"
                )
            elif noise[pair.field] > _MAX_NOISE:
                self.skipped.setdefault(pair.line.origin, f"{example} differs in each run")
            elif pair.relative_gap > allowed + 5 * noise[pair.field]:
                self.mismatches.setdefault(pair.line.origin, pair)
