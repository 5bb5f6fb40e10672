"""The one comparison: of a run's updates, printed numbers and files with those of the run that it should equal."""

import enum
import functools
import math
import operator
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._utils.text import counted
from .events import Printed, Trace, Update
from .files import FileComparison
from .plan import Role
from .printed import Line, NumberComparison
from .report import percent
from .runs import Run
from .summaries import are_same_samples, distances

# Correct float32 loops differ by about 1e-6 in this measure, and a mean of means over 22, 21 and 21 samples by 1e-2.
_TOLERANCE = 1e-4
_NUMBER_TOLERANCE = 2e-5
_SAFETY_FACTOR = 3
# An input of a ReLU or a max that is within rounding of a tie changes one step's gradient by up to this.
_LARGEST_TIE = 0.05
_MIN_STEPS_TO_SPOT_A_TIE = 4


class Subject(enum.Enum):
    """What can differ in an update. The tensors' values are the names of `Update`'s fields."""

    OPTIMIZER = "optimizer"
    WEIGHTS = "weights"
    STATE = "optimizer_state"
    SETTING = "settings"
    GRADIENTS = "gradients"
    LENGTH = "the number of updates"


class Difference(NamedTuple):
    subject: Subject
    update: int  # Its index, in the run that is compared.
    rank: int
    text: str  # Such as "the gradient of Net.fc.bias differs by 3%".
    setting: str = ""


class Comparison:
    """Compares `run` with the traces that its ranks should equal.

    Args:
        control: A repetition of the expected run, which shows what rounding and clocks can change.
        skipped_updates: How many of the expected updates came before `run` began.
    """

    def __init__(
        self, run: Run, expected: Sequence[Trace], control: Trace | None = None, skipped_updates: int = 0
    ) -> None:
        self.run = run
        self.expected = expected
        self.control = control
        self.skipped_updates = skipped_updates
        self.steps_with_ties: set[int] = set()  # Those before `difference` whose small one was put down to rounding.
        self._resolution = max((update.resolution for update in expected[0].updates), default=0)
        self._is_exact = run.plan.role is Role.NATURAL
        pairs = zip(control.updates, expected[0].updates) if control else ()
        self._control_pairs = [(one, other) for one, other in pairs if _is_same_optimizer(one, other)]

    @property
    def differs(self) -> bool:
        return bool(self.difference or self.printed.mismatches or self.files.differences)

    @property
    def program_repeats(self) -> bool:
        """Nothing disturbs the control before its first update, or its samples ever. What differs is the program's."""
        is_same_start = all(self._noise(subject)[:1] < [_TOLERANCE] for subject in (Subject.WEIGHTS, Subject.GRADIENTS))
        batches = [pair for one, other in self._control_pairs for pair in zip(one.batches, other.batches)]
        return is_same_start and all(are_same_samples(one.tensors, other.tensors) for one, other in batches)

    @property
    def typical_noise(self) -> float:
        return _SAFETY_FACTOR * statistics.median(self._noise(Subject.GRADIENTS) or [0])

    def updates_at(self, difference: Difference) -> tuple[Update, Update]:
        """Return the update that differs, and the expected one."""
        expected = self.expected[difference.rank].updates[self.skipped_updates + difference.update]
        return self.run.traces[difference.rank].updates[difference.update], expected

    @functools.cached_property
    def difference(self) -> Difference | None:
        """The first one in the updates."""
        pairs_by_rank = [
            zip(trace.updates, expected.updates[self.skipped_updates :])
            for trace, expected in zip(self.run.traces, self.expected)
        ]
        for index, pairs in enumerate(zip(*pairs_by_rank)):
            found = [self._compare_update(index, rank, *pair) for rank, pair in enumerate(pairs)]
            if differences := list(filter(None, found)):  # Other weights on any rank explain other gradients on all.
                return min(differences, key=lambda difference: list(Subject).index(difference.subject))
        return self._compare_lengths()

    @functools.cached_property
    def printed(self) -> NumberComparison:
        def lines(trace: Trace, offset: int = 0) -> list[Line]:
            # What a resumed run prints before its first update is its own.
            events = [each for each in trace.all(Printed) if each.num_updates + offset >= first]
            return [Line(each.line, each.num_updates + offset, each.text) for each in events]

        first = self.skipped_updates + 1 if self.run.plan.restart_from else 0
        actual, expected = lines(self.run.main, self.skipped_updates), lines(self.expected[0])
        tolerance = max(_NUMBER_TOLERANCE, 8 * self._resolution)
        return NumberComparison(actual, expected, lines(self.control or Trace([])), tolerance, self._new_world_size)

    @functools.cached_property
    def files(self) -> FileComparison:
        actual = self.run.main if self.run.main.end else self.expected[0]  # A run that failed has not read its files.
        tolerance = max(_TOLERANCE, 8 * self._resolution)
        return FileComparison(actual, self.expected[0], self.control, tolerance, self._new_world_size, self._is_exact)

    @property
    def _new_world_size(self) -> int:
        return 1 if self._is_exact else self.run.plan.nprocs

    def _compare_update(self, index: int, rank: int, update: Update, expected: Update) -> Difference | None:
        if len(update.weights) != len(expected.weights):
            return Difference(
                Subject.OPTIMIZER, index, rank, f"another optimizer steps than the one at {expected.line}"
            )
        if names := self._name_differing(Subject.WEIGHTS, index, update, expected):
            return Difference(Subject.WEIGHTS, index, rank, f"the weights of {names}")
        if self._name_differing(Subject.STATE, index, update, expected):
            return Difference(Subject.STATE, index, rank, "the optimizer's state differs")
        for name, value in update.settings.items():
            expected_value = expected.settings.get(name, value)
            if not math.isclose(value, expected_value, rel_tol=_TOLERANCE) and not self._scales_its_rate(name):
                text = f"the {name} " + (
                    "differ" if "future" in name else f"is {value:g} in place of {expected_value:g}"
                )
                return Difference(Subject.SETTING, index, rank, text, name)
        if names := self._name_differing(Subject.GRADIENTS, index, update, expected):
            if not self._is_a_tie(index):
                return Difference(Subject.GRADIENTS, index, rank, f"the gradients of {names}")
            self.steps_with_ties.add(update.step)
        return None

    def _scales_its_rate(self, setting: str) -> bool:
        """A program whose batch grows with the number of ranks may well scale its learning rate to match."""
        return "learning rate" in setting and not self._is_exact and self.run.has_own_batches

    def _name_differing(self, subject: Subject, index: int, update: Update, expected: Update) -> str | None:
        """Name the parameter that is furthest off, and count the others that are off."""
        gaps, tolerance = _gaps(subject, update, expected), self._tolerance(subject, index)
        if max(gaps, default=0) <= tolerance:
            return None
        names = update.parameter_names
        num_others = sum(gap > tolerance for gap in gaps) - 1
        amount = f"by {percent(max(gaps))}" if math.isfinite(max(gaps)) else "in whether they are finite"
        return (
            f"{names[gaps.index(max(gaps)) % len(names)]}{f' and {num_others} more' * bool(num_others)} differ {amount}"
        )

    @functools.cache  # noqa: B019 (a few comparisons are made in all)
    def _noise(self, subject: Subject) -> list[float]:
        return [max(_gaps(subject, *pair), default=0) for pair in self._control_pairs]

    def _tolerance(self, subject: Subject, index: int) -> float:
        """Some programs magnify rounding errors a thousandfold. The control has measured this one's."""
        noise = self._noise(subject)
        measured = max([*noise[self.skipped_updates + index :][:1], statistics.median(noise or [0])])
        return max(_TOLERANCE, 8 * self._resolution, _SAFETY_FACTOR * measured)

    def _is_a_tie(self, index: int) -> bool:
        """Whether this update's small difference stands alone. A mistake would show in most steps of its shape."""
        if self._is_exact:
            return False
        pairs = list(zip(self.run.main.updates, self.expected[0].updates))

        def gap(number: int) -> float:
            return max(_gaps(Subject.GRADIENTS, *pairs[number]))

        def kind(update: Update, expected: Update) -> object:
            """Steps are alike if the shares have the same size, and the same dimensions are cut."""
            shapes = [(own.shape, whole.shape) for own, whole in zip(update.inputs, expected.inputs)]
            return update.optimizer, [(own[0], list(map(operator.eq, own, whole))) for own, whole in shapes]

        alike = [number for number, pair in enumerate(pairs) if kind(*pair) == kind(*pairs[index])]
        differs = [gap(number) > self._tolerance(Subject.GRADIENTS, number) for number in alike]
        is_small = self._tolerance(Subject.GRADIENTS, index) < gap(index) <= _LARGEST_TIE
        # The control's larger disturbance meets more ties. If it has met none, a second one is no chance.
        is_likely = sum(differs) == 1 or max(self._noise(Subject.GRADIENTS), default=0) > _TOLERANCE
        return is_small and is_likely and len(differs) >= _MIN_STEPS_TO_SPOT_A_TIE and 3 * sum(differs) < len(differs)

    def _compare_lengths(self) -> Difference | None:
        actual, expected = self.run.main, self.expected[0]
        num_extra = len(actual.updates) + self.skipped_updates - len(expected.updates)
        if num_extra < 0 and actual.has_finished:
            text = f"the program ends {counted(-num_extra, 'step')} early"
        elif num_extra > 0 and expected.has_finished:
            text = "the program goes on past the end"
        else:
            return None
        return Difference(Subject.LENGTH, len(actual.updates) - max(num_extra, 0), 0, text)


def _is_same_optimizer(first: Update, second: Update) -> bool:
    return first.optimizer == second.optimizer and len(first.weights) == len(second.weights)


def _gaps(subject: Subject, actual: Update, expected: Update) -> list[float]:
    sketches: list[list[torch.Tensor]] = [getattr(update, subject.value) for update in (actual, expected)]
    return distances(*sketches) if len(sketches[0]) == len(sketches[1]) else [math.inf]


def are_equal(subject: Subject, first: Update, second: Update) -> bool:
    return max(_gaps(subject, first, second), default=0) <= _TOLERANCE
