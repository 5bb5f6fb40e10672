"""Chooses a backend. Nothing outside this package asks which one it is on."""

import os

import torch

from .._errors import BackendError, one_of
from . import eager, xla
from .eager import idle_accelerator
from .groups import has_default_group
from .protocol import Backend, Peers, Plan, Seat, Transport

__all__ = [
    "Backend",
    "Peers",
    "Plan",
    "Seat",
    "Transport",
    "available",
    "choose",
    "has_default_group",
    "host_runtime",
    "idle_accelerator",
    "named",
    "requested",
    "survey",
    "unasked_fallback",
]

_NAMES = ("cpu", "cuda", "xla", "mps", "xpu", "tpu", "hpu", "mtia")
_created: dict[str, Backend] = {}


def _create(name: str) -> Backend:
    if name not in _created:
        # Replica threads must share one. With functools.cache, those that ask at once would each keep their own.
        _created.setdefault(name, xla.XlaBackend() if name == "xla" else eager.EagerBackend(name))
    return _created[name]


def named(name: str) -> Backend:
    """The backend of this name, or `BackendError`. It never falls back."""
    return _create(_checked(name, "backend"))


def _checked(name: str, argument: str) -> str:
    plugged_in = torch.accelerator.current_accelerator()
    return one_of(name, list(dict.fromkeys([*_NAMES, plugged_in.type if plugged_in else "cpu"])), argument)


def requested() -> str | None:
    """The name in DEVSHIM_BACKEND."""
    name = os.environ.get("DEVSHIM_BACKEND", "")
    return _checked(name, "DEVSHIM_BACKEND") if name.strip() else None


def host_runtime() -> Seat | None:
    """This thread's place in a device runtime that the host program started."""
    if not xla.is_started() or xla.XlaBackend.started_here:
        return None
    return xla.replica_seat() or Seat()


def choose(name: str | None = None) -> tuple[Backend, str]:
    """The backend to use, and why."""
    if name is not None:
        return named(name), "it was passed as backend="
    if name := requested():
        return _create(name), "DEVSHIM_BACKEND names it"
    if host_runtime():
        return _create("xla"), "the program has started XLA"
    if name := eager.host_group_backend():
        return _create(name), "the program's process group uses it"
    if xla.has_tpu():
        return _create("xla"), "this machine has a TPU"
    if name := eager.accelerator():
        return _create(name), "torch.accelerator reports it"
    return _create("cpu"), _NOTHING_BETTER


_NOTHING_BETTER = "torch can use no accelerator here"


def unasked_fallback(reason: str) -> str | None:
    """A warning, if `choose` ended up on the CPU for `reason` although the machine has an accelerator."""
    hint = idle_accelerator() if reason == _NOTHING_BETTER else None
    return hint and f"devshim is running on the CPU. {hint}"


def available() -> list[str]:
    """The names that can run here, the CPU first."""
    names = ["cpu", *filter(None, [eager.accelerator()])]
    try:
        return [*names, _create("xla").name]
    except BackendError:
        return names


def survey() -> dict[str, str]:
    """For each backend that people ask about, what `spawn` would do with it, or why it can't."""
    found = {}
    for name in dict.fromkeys(["cpu", "cuda", "xla", eager.accelerator() or "cpu"]):
        try:
            processes = _create(name).plan(None).processes
            found[name] = f"{processes} process{'es' * (processes > 1)} on {_create(name).label()}"
        except (BackendError, ValueError) as error:
            found[name] = str(error).replace(f"The backend {name!r} was asked for, but ", "")
    return found
