"""Tells a difference that rounding explains from one that it doesn't."""

import statistics
from collections.abc import Sequence

from .events import Batch, Trace, Update
from .summaries import are_same_samples, distances

# Correct float32 loops differ by about 1e-6 in this measure, and a mean of means over 22, 21 and 21 samples by 1e-2.
_SMALLEST_TOLERANCE = 1e-4
_SAFETY_FACTOR = 3
# An input of a ReLU or a max that is within rounding of a tie changes one step's gradient by up to this.
_LARGEST_TIE = 0.05
_MIN_STEPS_TO_SPOT_A_TIE = 4


def gradient_distance(actual: Update, expected: Update) -> float:
    return max(distances(actual.gradients, expected.gradients))


def weight_distance(actual: Update, expected: Update) -> float:
    return max(distances(actual.weights, expected.weights))


def is_same_optimizer(first: Update, second: Update) -> bool:
    return first.optimizer == second.optimizer and len(first.weights) == len(second.weights)


class Tolerances:
    """How far each update may be from the reference's.

    Some programs magnify rounding errors a thousandfold. A control run, if there is one, measures this program's.
    """

    def __init__(self, reference: Trace, control: Trace | None) -> None:
        self._expected = reference.updates
        pairs = list(zip(control.updates, self._expected)) if control else []
        pairs = [pair for pair in pairs if is_same_optimizer(*pair)]
        self._gradient_noise = [gradient_distance(*pair) for pair in pairs]
        self._weight_noise = [weight_distance(*pair) for pair in pairs]
        # Nothing is disturbed before the first update, so any difference there is the program's own.
        self.program_repeats = max(self._gradient_noise[:1] + self._weight_noise[:1], default=0) < _SMALLEST_TOLERANCE
        if control is not None:
            batch_pairs = zip(control.all(Batch)[:10], reference.all(Batch))
            self.program_repeats &= all(are_same_samples(one.tensors, other.tensors) for one, other in batch_pairs)

    @property
    def typical(self) -> float:
        return _SAFETY_FACTOR * statistics.median(self._gradient_noise or [0])

    def for_gradients(self, index: int) -> float:
        return self._tolerance(index, self._gradient_noise)

    def for_weights(self, index: int) -> float:
        return self._tolerance(index, self._weight_noise)

    def _tolerance(self, index: int, noise: Sequence[float]) -> float:
        measured = max([*noise[index : index + 1], statistics.median(noise or [0])])
        return max(_SMALLEST_TOLERANCE, 8 * self._expected[index].resolution, _SAFETY_FACTOR * measured)

    def is_a_tie(self, index: int, updates: Sequence[Update]) -> bool:
        """Whether this update's small difference stands alone. A mistake would show in most steps of its shape."""
        update = updates[index]
        if gradient_distance(update, self._expected[index]) > _LARGEST_TIE:
            return False
        shapes = [summary.shape[:1] for summary in update.inputs]
        differs = [
            gradient_distance(other, expected) > self.for_gradients(other_index)
            for other_index, (other, expected) in enumerate(zip(updates, self._expected))
            if is_same_optimizer(other, update) and is_same_optimizer(other, expected)
            if [summary.shape[:1] for summary in other.inputs] == shapes
        ]
        return len(differs) >= _MIN_STEPS_TO_SPOT_A_TIE and 3 * sum(differs) < len(differs)
