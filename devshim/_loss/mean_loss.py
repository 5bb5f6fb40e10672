"""Makes each mean in a rank's loss the whole batch's, by scaling it with the rank's share of its denominator."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ops.weights import Factor, drop_nans_if, scaled
from .._runtime import RankContext
from .._runtime.current_batch import BatchInfo
from .._utils.frames import user_line
from .denominators import SUM, WHOLE_BATCH, GroupSummary, LossSummary, Match, Place, TermSummary, Total
from .nodes import operator_of
from .terms import Divisor, Edge, LossHistory, LossReader, Term


class MeanLoss:
    """One rank's loss, from the `root` of its graph of `num_nodes` nodes."""

    def __init__(
        self, context: RankContext, root: Any, num_nodes: int, has_gathers: bool, batch: BatchInfo | None
    ) -> None:
        self._context = context
        self._history = context.state(LossHistory)
        self._batch = batch or BatchInfo(None, None, None)
        self._reader = LossReader(context, root, self._batch.local_size, has_gathers)
        self._terms = self._reader.terms
        # A sum is checked the first time that it comes. The line decides only that, and never a gradient.
        self._origin = (user_line(), num_nodes) if any(term.is_sum for term in self._terms) else None
        self._values: dict[int, float] = {}  # Of the divisors that were read from the device, by id.

        groups: dict[int, list[Term]] = {id(()): []}
        for term in self._terms:
            groups.setdefault(id(term.path.outer_divisors), []).append(term)
        self._groups = list(groups.values())
        self._counted = [[term for term in group if term.own_divisors] for group in self._groups]
        self._places: dict[Term, Place] = {}  # Any other term counts by this rank's samples.
        for index, (group, counted) in enumerate(zip(self._groups, self._counted)):
            self._places |= {term: (index, None) for term in group if term.is_sum and index > 0}
            self._places |= {term: (index, position) for position, term in enumerate(counted)}
        self._terms_by_edge = self._sort_terms_by_edge()

    def counts_a_gathered_term(self) -> bool:
        return any(self._reader.is_gathered(term.node, term.reduction) for term in self._terms)

    def needs_num_samples(self) -> bool:
        return any(self._is_local(term) for term in self._terms if term not in self._places)

    def _is_local(self, term: Term) -> bool:
        return not self._reader.is_same_on_all_ranks(term.node, term.reduction)

    def read_divisors(self) -> None:
        """This waits for the device."""
        divisors = [each for term in self._terms for each in (*term.path.outer_divisors, *term.own_divisors)]
        scalars = [each for each in divisors if isinstance(each, torch.Tensor) and each.numel() == 1]
        values = self._context.backend.download(scalars)
        self._values = {id(scalar): abs(float(value)) for scalar, value in zip(scalars, values)}

    def _on_host(self, divisors: Sequence[Divisor]) -> float | None:
        values = [each if isinstance(each, float) else self._values.get(id(each)) for each in divisors]
        known = [value for value in values if value is not None]
        return math.prod(known) if len(known) == len(values) else None

    def _divisors_at(self, place: Place) -> tuple[Divisor, ...]:
        index, position = place
        if position is None:
            return self._groups[index][0].path.outer_divisors
        term = self._counted[index][position]
        return (*term.path.outer_divisors, *term.own_divisors)

    def summary(self) -> LossSummary:
        ties = [self._tie(terms) for terms in self._terms_by_edge.values() if len(terms) > 1]
        suspicion, sum_denominator = self._suspicion()
        return LossSummary(
            groups=[self._summarize_group(index) for index in range(len(self._groups))],
            ties=[tie for tie in ties if len(tie) > 1],
            divides_by_num_samples=any(self._batch.local_size in term.path.sizes for term in self._terms),
            suspicion=suspicion,
            sum_denominator=sum_denominator,
        )

    def _summarize_group(self, index: int) -> GroupSummary:
        terms = []
        for position, term in enumerate(self._counted[index]):
            divisors = self._divisors_at((index, position))
            size = max(1 if isinstance(each, float) else each.numel() for each in divisors)
            count = self._on_host(() if term.count is None else (term.count,))
            terms.append(TermSummary(self._on_host(divisors), size, count, term.path.factor))
        nonlinear = [term for term in self._groups[index] if term.is_nonlinear]
        candidates = (*nonlinear, *self._counted[index]) if index else ()
        return GroupSummary(
            denominator=self._on_host(self._divisors_at((index, None))) if index else 1.0,
            terms=terms,
            loops_over_samples=any(self._reader.is_of_one_sample(each) and self._is_local(each) for each in candidates),
            may_loop_over_samples=self._is_one_term_over_1(self._groups[index]),
            nonlinear_operator=operator_of(nonlinear[0].node).lower() if nonlinear else None,
        )

    def _is_one_term_over_1(self, group: list[Term]) -> bool:
        return (
            len(group) == 1 == self._batch.local_size
            and bool(group[0].path.outer_divisors)
            and 1 in group[0].path.sizes
        )

    def _sort_terms_by_edge(self) -> dict[Edge, list[Term]]:
        """A learned factor's gradient holds the values of its terms, so it needs their share too."""
        by_edge: dict[Edge, list[Term]] = {}
        for term in self._terms:
            for edge in (term.edge, *term.path.learned_factors):
                by_edge.setdefault(edge, []).append(term)
        return {edge: self._that_matter(terms) for edge, terms in by_edge.items()}

    def _that_matter(self, terms: list[Term]) -> list[Term]:
        if len(self._tie(terms)) == 1:
            return terms[:1]
        return [term for term in terms if self._is_local(term)] or terms[:1]

    def _tie(self, terms: list[Term]) -> set[Place | None]:
        return {self._places.get(term) for term in terms}

    def _suspicion(self) -> tuple[str | None, float | None]:
        if self._origin is None or self._origin in self._history.accepted:
            return None, None
        local = [term for term in self._terms if self._is_local(term)]
        if any(term.is_sum and self._batch.global_size in term.nearest_sizes for term in local):
            return WHOLE_BATCH, None
        if not local or any(not term.is_sum or term.path.outer_divisors or term.path.divisors for term in local):
            return None, None
        divisor = self._on_host(local[0].own_divisors)
        return SUM, divisor and divisor / local[0].path.factor

    def denominator(self, total: Total) -> Factor:
        """Return this rank's part of a total."""
        index, position = total.place
        if len(self._groups) == 1 and not self._counted[0]:
            return 0.0
        divisors = self._divisors_at(total.place)
        value = self._on_host(divisors)
        if value is None:
            dtype = self._context.backend.widest_float
            factors = [each if isinstance(each, float) else each.to(dtype).abs() for each in divisors]
            return functools.reduce(lambda first, second: first * second, factors)
        return value / self._counted[index][position or 0].path.factor if total.includes_factor else value

    def apply(self, hooks: contextlib.ExitStack, match: Match, shares: list[Factor], sample_share: float) -> Factor:
        """Set hooks that scale each term by its share. Return what to multiply the whole loss by."""
        if self._origin is not None:
            self._history.accepted.add(self._origin)
        by_place: dict[Place | None, Factor] = {total.place: share for total, share in zip(match.totals, shares)}
        by_term = {}
        for index, group in enumerate(self._groups):
            for term in group:
                place = (index, None) if index in match.whole_groups else self._places.get(term)
                by_term[term] = share = by_place.get(place, sample_share)
                if term.dividing_nodes:
                    drop_nans_if(
                        hooks, (share == 0).all() if torch.is_tensor(share) else not share, term.dividing_nodes
                    )
        by_edge = {edge: by_term[terms[0]] for edge, terms in self._terms_by_edge.items()}
        first = next(iter(by_edge.values()))
        if None in by_edge or all(isinstance(share, float) and share == first > 0 for share in by_edge.values()):
            return first
        for edge, share in by_edge.items():
            assert edge is not None
            hooks.enter_context(edge[0].register_hook(functools.partial(_scale_operand, edge[1], share)))
        return 1.0


def _scale_operand(position: int, share: Factor, grads: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    if grads[position] is None:
        return grads
    return (*grads[:position], scaled(grads[position], share), *grads[position + 1 :])
