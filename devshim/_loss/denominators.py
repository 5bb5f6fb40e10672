"""Matches the ranks' terms, and adds up their denominators. It needs only what the ranks have sent.

Terms that are added up and then divided form a *group*, and the first group holds those that nothing divides together.
A group such as `(first + second) / 2` holds several means over the batch, each with its own denominator. One such as
`sum(losses) / len(x)` is itself one mean.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

SUM = (
    'This loss is a sum over samples, and backward() must be told so: call devshim.backward(loss, "sum"). If it is a '
    'mean after all, whose terms were divided earlier, pass "mean".'
)
WHOLE_BATCH = (
    "This loss is a sum that every rank divides by the size of the whole batch. If that is meant, call "
    'devshim.backward(loss, "sum"). If the divisor counts this rank\'s own values, pass "mean".'
)
_NONLINEAR = (
    "This loss applies {} to a sum or a mean over the batch, so the ranks' losses don't add up to one device's. Pass "
    "the predictions and the targets through devshim.gather(), and compute that term from its results. If the "
    'reduction is within one sample, call devshim.backward(loss, "mean").'
)
_OTHER_TERMS = (
    "The ranks' losses have different terms, so their denominators can't be matched. Compute every term on every rank, "
    "also where it has no samples: its NaN does no harm. If the loss is a mean over this rank's samples, call "
    'devshim.backward(loss, "mean").'
)
_ONE_SAMPLE = (
    "Each rank has one sample, and this loss is a sum of one mean, divided by 1. If it is a mean over the samples, "
    'call devshim.backward(loss, "mean"). Otherwise pass that one term itself.'
)
_SHARED_FACTOR = (
    "In this loss, means with different denominators share a learned factor or an intermediate result. Multiply each "
    "by the factor, as in `factor * first + factor * second`, or call devshim.backward() once for each."
)

Place = tuple[int, int | None]  # A group's index, and a term's in it. None stands for the group as a whole.


class TermSummary(NamedTuple):
    """In this and the next, a number is None while it is on a device, or if it has dimensions."""

    denominator: float | None
    size: int  # The number of its elements.
    own_count: float | None  # The part of the denominator that its own mean applies.
    factor: float


class GroupSummary(NamedTuple):
    denominator: float | None
    terms: list[TermSummary]  # Those with denominators of their own.
    loops_over_samples: bool
    may_loop_over_samples: bool  # It is one term divided by 1, on a rank with one sample.
    nonlinear_operator: str | None


class LossSummary(NamedTuple):
    """What a rank tells the others of its loss."""

    groups: list[GroupSummary]
    ties: list[set[Place | None]]  # Terms whose shares must be equal. None is one that counts by its samples.
    divides_by_num_samples: bool
    suspicion: str | None  # `SUM` or `WHOLE_BATCH`, for a loss that this rank has not had before.
    sum_denominator: float | None  # With `SUM`, what the first sum was scaled down by in some other way.


class Total(NamedTuple):
    """One denominator, over all ranks."""

    place: Place
    size: int
    includes_factor: bool
    value: float | None


class Match(NamedTuple):
    totals: list[Total]
    whole_groups: set[int]  # Those that are one mean.


class Refused(Exception):
    """The ranks' losses can't give one device's gradient. The argument is the message."""


class NeedsValues(Exception):
    """The answer depends on a number that is still on a device."""


def match_terms(losses: Sequence[LossSummary | None], weights: Sequence[float], has_values: bool) -> Match:
    """`losses` has None for a rank whose loss has no graph. With `has_values`, the ranks have read all they can."""
    return _Matcher(losses, weights, has_values).match


class _Matcher:
    def __init__(self, losses: Sequence[LossSummary | None], weights: Sequence[float], has_values: bool) -> None:
        self.match = Match([], set())
        self._has_values = has_values
        with_graph = [(loss, weight) for loss, weight in zip(losses, weights) if loss is not None]
        self._refuse_sums(with_graph)
        if operator := next(filter(None, (loss.groups[0].nonlinear_operator for loss, _ in with_graph)), None):
            raise Refused(_NONLINEAR.format(operator))
        # A rank with none of the others' terms has a denominator of 0 in each.
        present = [(loss, weight) for loss, weight in with_graph if len(loss.groups) > 1 or loss.groups[0].terms]
        if not present:
            return
        self._losses, self._weights = zip(*present)
        has_lost_samples = sum(self._weights) < sum(weights)
        if has_lost_samples and all(loss.divides_by_num_samples for loss in self._losses):
            raise Refused(_OTHER_TERMS)
        if len({len(loss.groups) for loss in self._losses}) > 1:
            raise Refused(_OTHER_TERMS)
        self._by_place: dict[Place | None, Sequence[float | None]] = {None: self._weights}
        for index, groups in enumerate(zip(*(loss.groups for loss in self._losses))):
            self._match_group(index, groups)
        for tie in {frozenset(tie) for loss in self._losses for tie in loss.ties}:
            self._check_tie(tie)

    def _refuse_sums(self, with_graph: list[tuple[LossSummary, float]]) -> None:
        suspicions = {loss.suspicion for loss, weight in with_graph if weight}
        if suspicions == {WHOLE_BATCH}:
            raise Refused(WHOLE_BATCH)
        if suspicions == {SUM}:
            denominators = [loss.sum_denominator for loss, _ in with_graph]
            has_own = all(loss.groups[0].terms for loss, _ in with_graph)
            is_used = has_own or self._are_proportional(denominators, [weight for _, weight in with_graph])
            if not is_used or self._are_proportional(denominators, [1.0] * len(denominators)):
                raise Refused(SUM)

    def _match_group(self, index: int, groups: Sequence[GroupSummary]) -> None:
        have_same_terms = len({tuple(term.size for term in group.terms) for group in groups}) == 1
        if index > 0:
            denominators = [group.denominator for group in groups]
            self._add((index, None), denominators)
            if self._is_one_mean(groups, have_same_terms):
                self.match.whole_groups.add(index)
                return
        if operator := next(filter(None, (group.nonlinear_operator for group in groups)), None):
            raise Refused(_NONLINEAR.format(operator))
        if not have_same_terms:
            raise Refused(_OTHER_TERMS)
        for position, terms in enumerate(zip(*(group.terms for group in groups))):
            self._match_term((index, position), terms)
            is_in_doubt = all(group.may_loop_over_samples for group in groups)
            if is_in_doubt and not self._are_proportional(self._by_place[index, position], self._weights):
                raise Refused(_ONE_SAMPLE)

    def _is_one_mean(self, groups: Sequence[GroupSummary], have_same_terms: bool) -> bool:
        if len({group.denominator for group in groups}) > 1 or all(group.loops_over_samples for group in groups):
            return True
        terms = [term for group in groups for term in group.terms]
        # A mean times its own count is a sum.
        return not have_same_terms and self._are_proportional([t.own_count for t in terms], [t.factor for t in terms])

    def _match_term(self, place: Place, terms: Sequence[TermSummary]) -> None:
        denominators = [term.denominator for term in terms]
        factors = [term.factor for term in terms]
        # A factor that differs between ranks may be a reward, or may undo a division, as in `mean * n / total`.
        if len(set(factors)) > 1:
            net = [None if term.denominator is None else term.denominator / term.factor for term in terms]
            if self._are_proportional(net, self._weights) or self._are_proportional(
                [t.own_count for t in terms], factors
            ):
                self._add(place, net, includes_factor=True)
                return
        self._add(place, denominators, terms[0].size)

    def _add(self, place: Place, values: list[float | None], size: int = 1, includes_factor: bool = False) -> None:
        self._by_place[place] = values
        known = [value for value in values if value is not None]
        self.match.totals.append(Total(place, size, includes_factor, sum(known) if known == values else None))

    def _check_tie(self, tie: frozenset[Place | None]) -> None:
        places = {(each[0], None) if each and each[0] in self.match.whole_groups else each for each in tie}
        first, *others = (self._by_place[place] for place in places)
        if not all(self._are_proportional(first, other) for other in others):
            raise Refused(_SHARED_FACTOR)

    def _are_proportional(self, first: Sequence[float | None], second: Sequence[float | None]) -> bool:
        pairs = [(a, b) for a, b in zip(first, second) if a is not None and b is not None]
        if len(pairs) < len(first):
            if self._has_values:
                return False
            raise NeedsValues
        first_total, second_total = map(sum, zip(*pairs)) if pairs else (0.0, 0.0)
        return all(math.isclose(a * second_total, b * first_total, rel_tol=1e-6) for a, b in pairs)
