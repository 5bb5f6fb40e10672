"""The errors for ranks that disagree, or that wait in vain."""

from collections.abc import Collection, Mapping, Sequence

from ..._utils.errors import MismatchError, RankTimeout
from ..._utils.frames import user_line
from ..._utils.text import format_ranks
from .messages import FINISHED, Call, Request

_MAX_LINES = 4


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
    lines.append(_hint_for_different_values(min(names)) if is_same_call else _hint_for_different_calls(names))
    return MismatchError("\n".join(lines))


def _detail_lines(details: list[str]) -> list[str]:
    lines = [f"      {detail}" for detail in details[:_MAX_LINES]]
    if len(details) > _MAX_LINES:
        lines.append(f"      and {len(details) - _MAX_LINES} more")
    return lines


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
    return "Pass the same keys, shapes, dtypes and options on every rank."


def _hint_for_different_calls(call_names: set[str]) -> str:
    if "save()" in call_names:
        return (
            "Call save() on every rank, not under `if devshim.is_main():`. Only rank 0 writes. "
            "If a metric decides whether to save, pass it through devshim.reduce() first, so that all ranks agree. "
            "To save from one rank alone, put the call in `with devshim.solo():`."
        )
    return (
        "Every rank must make the same collective calls in the same order. Put work for one rank in "
        "`with devshim.solo():`. If a loop ended early on some ranks, their data is uneven: let "
        "devshim.loader() shard it, or reduce once after the loop."
    )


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
