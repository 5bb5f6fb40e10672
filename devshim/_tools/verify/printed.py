"""Compares the numbers in the lines that two runs print."""

import collections
import decimal
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from .events import Printed, Trace
from .runs import Run

_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|\b(?:nan|inf)\b", re.IGNORECASE
)
# These are dropped before the numbers are read: colours, a tensor's attributes, shapes, dates, times and paths.
_DECORATION = re.compile(
    r"\x1b\[[\d;]*m|, (?:device|grad_fn|dtype)=[^,)]*|Size\(\[[^]]*]\)|\d{4}-\d\d-\d\d|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
    r"|\d\d[-_]\d\d[-_]\d\d+|\d{8}[-_T]\d{4,6}|[a-zA-Z_]/[\w./-]*\d[\w./-]*"
)
_LABEL_OF_OTHER_THINGS = re.compile(
    r"(?<![a-z])(?:time|elapsed|eta|took|duration|remaining|dt|m?s|secs?|seconds|speed|throughput|fps|sps|mfu|mem|memory"
    r"|pid|port|world|ranks?|nprocs|devices?|gpus?|workers?|shape)(?![a-z])[^a-z]*(?:[a-z]+[^a-z]*)?$",
    re.IGNORECASE,
)
_UNIT_OF_OTHER_THINGS = re.compile(
    r"\s?(?:[mµun]?s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|[kmg]i?b|ranks?|devices?"
    r"|\w*(?:/| per )s(?:ec(?:ond)?)?)(?![a-z_:=])",
    re.IGNORECASE,
)
_NAMES_A_RANK = re.compile(r"\b(?:rank|process|worker|gpu|replica)\W{0,3}0\b", re.IGNORECASE)
_RELATIVE_TOLERANCE = 2e-5
_MAX_FINDINGS = 5


class _Number(NamedTuple):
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


class _Pair(NamedTuple):
    """The same number in two runs."""

    field: tuple[str, str, int]  # The user's line, the text without its numbers, and which number it is.
    printed: Printed
    expected_text: str
    actual: _Number
    expected: _Number

    @property
    def gap(self) -> float:
        if self.actual.text == self.expected.text:
            return 0.0
        gap = abs(self.actual.value - self.expected.value)
        return gap if math.isfinite(gap) else math.inf


def _parse(text: str) -> tuple[str, list[_Number]]:
    """Return the text without its numbers, and those."""
    text = _DECORATION.sub("", text)
    numbers: list[_Number] = []
    previous_end = 0
    for match in _NUMBER.finditer(text):
        label = text[previous_end : match.start()]
        if unit := numbers and _UNIT_OF_OTHER_THINGS.match(label):
            label = label[unit.end() :]
        is_other = _LABEL_OF_OTHER_THINGS.search(label) or _UNIT_OF_OTHER_THINGS.match(text, match.end())
        numbers.append(_Number(match.group(), not is_other))
        previous_end = match.end()
    return "".join(_NUMBER.sub("#", text).split()), numbers


def _pair_numbers(actual: Trace, expected: Trace) -> Iterator[_Pair]:
    waiting: dict[tuple[str, int, str], list[tuple[str, list[_Number]]]] = collections.defaultdict(list)
    for printed in expected.all(Printed):
        words, numbers = _parse(printed.text)
        waiting[printed.line, printed.step, words].append((printed.text, numbers))
    for printed in actual.all(Printed):
        words, numbers = _parse(printed.text)
        if (candidates := waiting[printed.line, printed.step, words]) and not _NAMES_A_RANK.search(printed.text):
            expected_text, expected_numbers = candidates.pop(0)
            for position, pair in enumerate(zip(numbers, expected_numbers)):
                if pair[0].is_comparable:
                    yield _Pair((printed.line, words, position), printed, expected_text, *pair)


def count_compared_numbers(run: Run, reference: Run) -> int:
    return sum(1 for _ in _pair_numbers(run.main, reference.main))


def compare_printed(run: Run, reference: Run, control: Run | None) -> dict[str, str]:
    """Return a finding for each of the user's lines that prints another number. `control` shows which may differ."""
    noise: dict[tuple[str, str, int], float] = collections.defaultdict(float)
    for pair in _pair_numbers(control.main, reference.main) if control else ():
        relative_gap = pair.gap and pair.gap / max(abs(pair.expected.value), 1e-30)
        noise[pair.field] = max(noise[pair.field], relative_gap)
    resolution = max(update.resolution for update in reference.main.updates)

    findings: dict[str, str] = {}
    for pair in _pair_numbers(run.main, reference.main):
        is_whole_number = pair.expected.last_digit == 0
        tolerance = 5 * noise[pair.field] + (0 if is_whole_number else max(_RELATIVE_TOLERANCE, 8 * resolution))
        size = abs(pair.expected.value) if math.isfinite(pair.expected.value) else 0
        is_number_of_ranks = (pair.expected.text, pair.actual.text) == ("1", str(run.plan.nprocs))
        if pair.gap <= max(pair.actual.last_digit, pair.expected.last_digit) + tolerance * size:
            continue
        if noise[pair.field] < 0.5 and not is_number_of_ranks:
            findings.setdefault(pair.printed.line, _explain(run, pair))
    return dict(list(findings.items())[:_MAX_FINDINGS])


def _explain(run: Run, pair: _Pair) -> str:
    if run.plan.backend != "cpu":
        cause = f"An operator may give another answer on {run.plan.backend}: devshim.check() names the known ones."
    elif math.isclose(pair.actual.value, pair.expected.value * len(run.traces), rel_tol=1e-3):
        cause = "Every rank counts the same samples, and the counts are summed. Shard that data, or don't reduce."
    else:
        cause = (
            "The metric covers one rank's samples, or is an unweighted mean of the ranks' means. Print "
            'devshim.reduce(value, weight=count) for a mean, and devshim.reduce(value, "sum") for a count or a total.'
        )
    if pair.printed.step == 0 and run.plan.backend == "cpu":
        cause += " If it is reduced already, call devshim.replicate(model) before this line."
    moment = f"After step {pair.printed.step}" if pair.printed.step else "Before its first step"
    return (
        f"{moment} on {run.where} ({pair.printed.line}): the program prints {pair.actual.text} "
        f'in "{pair.printed.text.strip()[:200]}", where one cpu rank prints {pair.expected.text}. {cause}'
    )
