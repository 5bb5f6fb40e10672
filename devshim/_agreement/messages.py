"""What ranks and the hub say to each other, and the words for a disagreement."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._errors import MismatchError

EVERYONE = -1
TOKEN_BYTES = 16
# The call that a rank is in once its work is over. It waits there without a time limit.
FINISHED = "finished"
_MOST_LINES = 4


class Call(NamedTuple):
    """What every rank must be doing: the call's name, and one line for each fact that must match."""

    name: str
    details: tuple[str, ...] = ()


class Arrival(NamedTuple):
    """One rank reaching one call."""

    name: str
    details: tuple[str, ...]
    line: str
    timeout: float
    mail: dict[int, bytes]  # by recipient


class Address(NamedTuple):
    """Where a hub listens: a TCP host and port, or an abstract Unix socket's name and port 0."""

    host: str
    port: int
    token: str


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0, 2-7'."""
    ordered = sorted(ranks)
    runs = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        runs += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(runs)}"


def mismatch(arrivals: Mapping[int, Arrival], ended: Iterable[int] = (), cleanly: bool = True) -> MismatchError:
    """Shows each side of a disagreement. `ended` are ranks that are gone, `cleanly` if known to be done."""
    sides: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for rank, arrival in sorted(arrivals.items()):
        sides.setdefault((arrival.name, arrival.details), []).append(rank)
    names = {name for name, _ in sides}
    shared = set.intersection(*(set(details) for _, details in sides))
    ended = list(ended)
    same_call = len(names) == 1 and not ended

    lines = [f"The ranks disagree about {min(names)}:" if same_call else "The ranks are not in the same call:"]
    for (name, details), ranks in list(sides.items())[:_MOST_LINES]:
        doing = "finished" if name == FINISHED else f"in {name} at {arrivals[ranks[0]].line}"
        lines.append(f"  {name_ranks(ranks)}: {doing}")
        if same_call:
            own = [detail for detail in details if detail not in shared]
            lines += [f"      {detail}" for detail in own[:_MOST_LINES]]
            if len(own) > _MOST_LINES:
                lines.append(f"      and {len(own) - _MOST_LINES} more")
    if ended:
        how = "finished" if cleanly else "finished, or failed (then its own output says why)"
        lines.append(f"  {name_ranks(ended)}: {how}")
    lines.append(_cure_for_values(min(names)) if same_call else _cure_for_calls(names))
    return MismatchError("\n".join(lines))


def _cure_for_values(name: str) -> str:
    if "loader" in name:
        return (
            "Every rank must hold the same dataset and DataLoader settings. Split the data before spawn(), "
            "or give random_split a seeded generator. If each rank has its own data, pass shard=False."
        )
    return "Pass the same keys, shapes, dtypes and options on every rank."


def _cure_for_calls(names: set[str]) -> str:
    if "save()" in names:
        return (
            "Call save() on every rank, not under `if devshim.is_main():`. Only rank 0 writes. "
            "To save from one rank alone, put the call in `with devshim.solo():`."
        )
    return (
        "Every rank must make the same collective calls in the same order. Put work for one rank in "
        "`with devshim.solo():`. If a loop ended early on some ranks, their data is uneven: let "
        "devshim.loader() shard it, or reduce once after the loop."
    )
