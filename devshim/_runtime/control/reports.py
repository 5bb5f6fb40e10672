"""The errors for ranks that disagree, or that wait in vain."""

from collections.abc import Collection, Mapping, Sequence

from ..._utils.errors import MismatchError, RankTimeout
from ..._utils.frames import user_line
from ..._utils.text import format_ranks
from .messages import (
    AFTER_FAILED_BACKWARD,
    FINISHED,
    FOR_BATCH,
    FROM_SIGNAL_HANDLER,
    FROM_THREAD,
    LEFT_OUT,
    START_OF_PASS,
    Call,
    Request,
)

_MAX_LINES = 4
_SAME_LAYERS = (
    "Batch normalisation takes its statistics from all ranks, so in training they must all run the same such layers. "
    "To run the model on one rank, call model.eval() first, or use `with devshim.solo():`. If the ranks run different "
    "layers, pass sync_batchnorm=False to replicate()."
)
# By the start of a detail that not all ranks have. The first that applies is shown.
_HINTS_BY_DETAIL = {
    FROM_SIGNAL_HANDLER: (
        "A signal handler runs at another moment on each rank. Only set a flag in it, and act on that in the loop. "
        "To save on a signal, use save(..., on_signal=True)."
    ),
    FROM_THREAD: (
        "The ranks' threads made their collective calls in different orders. Make all of them from the loop, and "
        "pass the results to the other threads."
    ),
    AFTER_FAILED_BACKWARD: (
        "Some ranks caught an exception from backward(), so their gradients are missing from that step, and the "
        "replicas may differ. Let the exception end the run, and resume from the last checkpoint."
    ),
    LEFT_OUT: _SAME_LAYERS,
    FOR_BATCH: (
        "A rank skipped a step that the others took. Don't `continue` on one rank: call backward(loss, weight=0) "
        "there, which adds nothing even if the loss is NaN, and step the optimizer as usual."
    ),
}


def mismatch_error(
    requests: Mapping[int, Request], ended_ranks: Collection[int] = (), *, may_have_failed: bool = False
) -> MismatchError:
    """Show each side of a disagreement.

    Args:
        requests: The requests so far, by rank.
        ended_ranks: The ranks that will make no more calls.
        may_have_failed: Whether it is unknown how those ended.
    """
    ranks_by_call: dict[Call, list[int]] = {}
    for rank, request in sorted(requests.items()):
        ranks_by_call.setdefault(request.call, []).append(rank)
    names = {call.name for call in ranks_by_call}
    is_same_call = len(names) == 1 and not ended_ranks
    common_details = set.intersection(*(set(call.details) for call in ranks_by_call))

    lines = [f"The ranks disagree about {min(names)}:" if is_same_call else "The ranks are not in the same call:"]
    for call, ranks in list(ranks_by_call.items())[:_MAX_LINES]:
        activity = "finished" if call.name == FINISHED else f"in {call.name} at {requests[ranks[0]].user_line}"
        lines.append(f"  {format_ranks(ranks)}: {activity}")
        if is_same_call:
            lines += _detail_lines([detail for detail in call.details if detail not in common_details])
    if ended_ranks:
        outcome = "finished, or failed (then its own output says why)" if may_have_failed else "finished"
        lines.append(f"  {format_ranks(ended_ranks)}: {outcome}")
    differing = {detail for call in ranks_by_call for detail in call.details} - common_details
    if hint := _hint_for_details(differing, is_same_call):
        lines.append(hint)
    else:
        lines.append(_hint_for_different_values(min(names)) if is_same_call else _hint_for_different_calls(names))
    return MismatchError("\n".join(lines))


def _detail_lines(details: list[str]) -> list[str]:
    lines = [f"      {detail}" for detail in details[:_MAX_LINES]]
    if len(details) > _MAX_LINES:
        lines.append(f"      and {len(details) - _MAX_LINES} more")
    return lines


def _hint_for_details(differing_details: set[str], is_same_call: bool) -> str | None:
    for start, hint in _HINTS_BY_DETAIL.items():
        if (is_same_call or start != FOR_BATCH) and any(detail.startswith(start) for detail in differing_details):
            return hint
    return None


def _hint_for_different_values(call_name: str) -> str:
    if "loader" in call_name:
        return (
            "Every rank must hold the same dataset and DataLoader settings. Split the data before spawn(), "
            "or give random_split a seeded generator. If each rank has its own data, pass shard=False."
        )
    if call_name in ("save()", "load()"):
        return (
            "All ranks share one file. If its name holds the time or a metric, pass it through devshim.broadcast(). "
            "To store each rank's own values in it, use devshim.per_rank()."
        )
    hint = "Pass the same keys, shapes, dtypes and options on every rank."
    if call_name == "gather()":
        hint += (
            " If shapes differ beyond dimension 0, pass pad=0 to fill them. For a list with one entry a sample, pass "
            "per_sample=True."
        )
    return hint


def _hint_for_different_calls(call_names: set[str]) -> str:
    if any("batch normalisation" in name for name in call_names):
        return _SAME_LAYERS
    if "save()" in call_names:
        return (
            "Call save() on every rank, not under `if devshim.is_main():`. Only rank 0 writes. "
            "If a metric decides whether to save, pass it through devshim.reduce() first, so that all ranks agree. "
            "To save from one rank alone, put the call in `with devshim.solo():`."
        )
    if call_names & {START_OF_PASS, "split()"}:
        return (
            "The ranks share out batches together, even for a look at one. Do it on every rank, or put it in "
            "`with devshim.solo():`. If a loop ended early on some ranks, their data is uneven."
        )
    skipped_step = " If a rank skipped a step, pass weight=0 there instead."
    return (
        "Every rank must make the same collective calls in the same order. Put work for one rank in "
        "`with devshim.solo():`. If a loop ended early on some ranks, their data is uneven: let "
        "devshim.loader() shard it, or reduce once after the loop."
    ) + (skipped_step if call_names & {"backward()", "reduce_gradients()"} else "")


def late_ranks_error(missing_ranks: list[int], timeout: float, waiting: str, locations: Sequence[str]) -> RankTimeout:
    """`waiting` says who waits where, and `locations` has a sentence on where each missing rank is."""
    lines = [
        f"{format_ranks(missing_ranks).capitalize()} did not arrive within {timeout:g} s. Waiting: {waiting}.",
        *locations,
        "If that work is meant to take this long, pass a larger timeout= to spawn().",
    ]
    return RankTimeout("\n".join(lines))


def no_coordinator_error(rank: int, timeout: float, last_failure: object = None) -> RankTimeout:
    """`last_failure` is why the last attempt to connect failed, if there was one."""
    cause = f" The last attempt to connect failed: {last_failure}." if last_failure else ""
    return RankTimeout(
        f"Rank 0 did not answer within {timeout:g} s. Waiting: rank {rank} at {user_line()}.{cause} "
        "Check that rank 0 is running, makes the same call, and can be reached from this node."
    )
