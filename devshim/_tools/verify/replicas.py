"""Compares the ranks of one run with each other. These checks need no reference, and no tolerance to speak of."""

import collections
import math
from collections.abc import Sequence

from .events import Batch, Decision, Draws, Trace, Update
from .report import percent
from .rounding import is_same_optimizer
from .runs import Run
from .summaries import are_same_samples, distances
from .watch.draws import PERMUTATIONS

_TOLERANCE = 1e-6
_METRIC_TOLERANCE = 1e-2  # Between world sizes. One prediction that rounding flips must not count.
_REDUCE_THE_METRIC = (
    "Compute the metric from all ranks' samples first, with devshim.reduce(value, weight=count) or devshim.gather."
)


def introduce(run: Run, update: Update) -> str:
    return f"Step {update.step} on {run.where} ({update.line}):"


def name_parameters(update: Update, gaps: Sequence[float], tolerance: float) -> str:
    """Name the parameter that is furthest off, and count the others that are off."""
    worst = max(range(len(gaps)), key=gaps.__getitem__)
    num_others = sum(gap > tolerance for gap in gaps) - 1
    return update.parameter_names[worst] + (f" (and of {num_others} more)" if num_others else "")


def how_far(gaps: Sequence[float]) -> str:
    return f"by {percent(max(gaps))}" if math.isfinite(max(gaps)) else "in whether it is finite"


def compare_update_across_ranks(run: Run, updates: Sequence[Update], is_first: bool) -> str | None:
    """`updates` has one for each rank. `is_first` says that their optimizer has not stepped before."""
    first, *others = updates
    start = introduce(run, first)
    for rank, other in enumerate(others, 1):
        if not is_same_optimizer(other, first):
            return (
                f"{start} rank {rank} steps another optimizer than rank 0, at {other.line}. Some decision follows each "
                f"rank's own samples. {_REDUCE_THE_METRIC}"
            )
        if max(gaps := distances(other.weights, first.weights)) > _TOLERANCE:
            cause = (
                "The model was not replicated, or was initialised after that. Call devshim.replicate(model) once it "
                "has its first weights."
                if is_first
                else "Something outside the optimizer changes them from each rank's own samples or random numbers. "
                "Reduce or broadcast what it uses."
            )
            return f"{start} the weights of {name_parameters(first, gaps, _TOLERANCE)} differ between ranks. {cause}"
        for name, value in first.settings.items():
            if not math.isclose(other.settings.get(name, value), value, rel_tol=_TOLERANCE):
                return (
                    f"{start} the {name} is {value:g} on rank 0 and {other.settings[name]:g} on rank {rank}. A "
                    f"scheduler follows each rank's own metric. {_REDUCE_THE_METRIC}"
                )
        if max(gaps := distances(other.gradients, first.gradients)) > _TOLERANCE:
            names = name_parameters(first, gaps, _TOLERANCE)
            return f"{start} the gradient of {names} differs between ranks. {_explain_unreduced(first)}"
        if first.clipping and other.clipping and not _are_close(first.clipping[1], other.clipping[1]):
            return (
                f"{start} the gradients are clipped at {first.clipping.line} before they are reduced, so each rank "
                "clips the gradient of its own samples. Clip after devshim.backward or devshim.reduce_gradients."
            )
    return None


def _explain_unreduced(update: Update) -> str:
    if not update.reductions:
        return "The gradients are never reduced. Call devshim.backward(loss) in place of loss.backward()."
    reduction = update.reductions[-1]
    return (
        f"It is not reduced by devshim.{reduction.name} at {reduction.line}, or is changed afterwards. Check that this "
        "parameter went through devshim.replicate, and that every backward pass is a devshim.backward."
    )


def _are_close(first: Sequence[float], second: Sequence[float], tolerance: float = 1e-4) -> bool:
    return all(
        math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))
        for one, other in zip(first, second)
    )


def compare_decisions(run: Run, reference: Run, control: Run | None, *, with_reference: bool) -> list[str]:
    """Find schedulers and early stops that follow one rank's metric, even if they have not acted on it yet."""
    by_rank = [_decisions_by_place(trace) for trace in run.traces]
    expected = _decisions_by_place(reference.main)
    # What the control's fast clock changes is a time, and no metric.
    lines_to_skip = {
        decision.line
        for place, decision in (_decisions_by_place(control.main) if control else {}).items()
        if not _are_close(decision.values, expected.get(place, decision).values, _METRIC_TOLERANCE / 10)
    }
    others = [(f"rank {rank}", decisions, _TOLERANCE) for rank, decisions in enumerate(by_rank)]
    if with_reference:
        others.append(("one rank alone", expected, _METRIC_TOLERANCE))
    findings = []
    for place, decision in by_rank[0].items():
        for who, decisions, tolerance in others:
            for value, other_value in zip(decision.values, decisions.get(place, decision).values):
                if decision.line not in lines_to_skip and not _are_close([value], [other_value], tolerance):
                    lines_to_skip.add(decision.line)
                    findings.append(
                        f"After step {decision.step} on {run.where} ({decision.line}): {decision.subject} follows a "
                        f"metric that covers one rank's samples. It is {value:g} on rank 0 and {other_value:g} on "
                        f"{who}. {_REDUCE_THE_METRIC}"
                    )
    return findings


def _decisions_by_place(trace: Trace) -> dict[tuple[str, int], Decision]:
    """A line that decides several times in one step does so for each sample, and not for the training."""
    decisions = trace.all(Decision)
    counts = collections.Counter((decision.line, decision.step) for decision in decisions)
    repeated_lines = {line for (line, _), count in counts.items() if count > 1}
    return {(decision.line, decision.step): decision for decision in decisions if decision.line not in repeated_lines}


def sites_that_differ_between_ranks(run: Run) -> list[str]:
    """Return the sites where the ranks' own generators gave different values, in the order of their first draws."""
    digests = [{(draws.site, draws.step): draws.digest for draws in trace.all(Draws)} for trace in run.traces]
    sites = [key[0] for key, digest in digests[0].items() if any(other.get(key, digest) != digest for other in digests)]
    return list(dict.fromkeys(sites))


def is_drawn_every_step(run: Run, site: str) -> bool:
    return 2 * sum(draws.site == site for draws in run.main.all(Draws)) > max(run.main.num_steps, 2)


def find_unshared_order(run: Run) -> str | None:
    """Find an epoch's order that each rank draws for itself, before `split` takes shares of it."""
    sites = [site for site in sites_that_differ_between_ranks(run) if site.startswith(PERMUTATIONS)]
    sites = [site for site in sites if not is_drawn_every_step(run, site)]
    for first, *others in zip(*(trace.all(Batch) for trace in run.traces)) if sites else ():
        for other in others:
            pairs = list(zip(first.whole, other.whole))
            if pairs and not any(are_same_samples([one], [another]) for one, another in pairs):
                return (
                    f"Step {first.step + 1} on {run.where} ({first.line}): the ranks split different batches, since "
                    f"{sites[-1]} gives each another order. So an epoch repeats some samples and misses others. Wrap "
                    "that call in devshim.broadcast(...), or give it a generator with the same seed on every rank."
                )
    return None
