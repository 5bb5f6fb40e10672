"""Chooses a backend, and says why."""

import enum
import os
from typing import NamedTuple

import torch

from .._utils.arguments import check_choice, is_variable_on
from .._utils.errors import BackendError
from .._utils.text import counted
from . import eager, hardware, sharding_spmd, torch_tpu, xla, xla_compat
from .protocol import Backend, BackendUnavailable, RankInfo

_NAMES = ("cpu", "cuda", "xla", "mps", "xpu", "tpu", "hpu", "mtia")
_OWN_CLASSES: dict[str, type[Backend]] = {"xla": xla.XlaBackend, "tpu": torch_tpu.TorchTpuBackend}
_instances: dict[str, Backend] = {}


class Reason(enum.Enum):
    """Why a backend was chosen. Each value completes the phrase "because ..."."""

    ARGUMENT = "it was passed as backend="
    VARIABLE = "DEVSHIM_BACKEND names it"
    XLA_STARTED = "the program has started XLA"
    PROCESS_GROUP = "the program's process group uses it"
    TPU = "this machine has a TPU"
    ACCELERATOR = "torch.accelerator reports it"
    NO_ACCELERATOR = "torch can use no accelerator here"


class Selection(NamedTuple):
    backend: Backend
    reason: Reason

    def fallback_warning(self) -> str | None:
        """Return a warning if nobody asked for the CPU, and the machine has an accelerator that torch can't use."""
        if self.reason is Reason.NO_ACCELERATOR and (hint := hardware.unused_accelerator_hint()):
            return f"devshim is running on the CPU. {hint}"
        return None


def select_backend(name: str | None = None) -> Selection:
    """Choose the backend: the one asked for, else the calling program's, else the best hardware."""
    if name is not None:
        return Selection(get_backend(name), Reason.ARGUMENT)
    if os.environ.get("DEVSHIM_BACKEND", "").strip():
        return Selection(get_backend(os.environ["DEVSHIM_BACKEND"], "DEVSHIM_BACKEND"), Reason.VARIABLE)
    if external_xla_rank() is not None:
        return Selection(get_backend("xla"), Reason.XLA_STARTED)
    if name := eager.default_group_backend():
        return Selection(get_backend(name), Reason.PROCESS_GROUP)
    accelerator = hardware.accelerator_type()
    # No torch suits both TorchTPU and torch_xla, so where the first has loaded, the second is a leftover.
    if accelerator != "tpu" and xla.has_tpu():
        return Selection(get_backend("xla"), Reason.TPU)
    if accelerator:
        return Selection(get_backend(accelerator), Reason.ACCELERATOR)
    return Selection(get_backend("cpu"), Reason.NO_ACCELERATOR)


def get_backend(name: str, argument: str = "backend") -> Backend:
    """Return the backend of this name, or raise `BackendError`. It never falls back to another."""
    known_names = list(_NAMES)
    built_for = torch.accelerator.current_accelerator()
    if built_for is not None and built_for.type not in known_names:
        known_names.append(built_for.type)
    name = check_choice(name, known_names, argument)
    try:
        return _get_instance(name)
    except BackendUnavailable as unavailable:
        raise unavailable.as_backend_error(name) from None


def _get_instance(name: str) -> Backend:
    if name == "xla" and is_variable_on("DEVSHIM_SHARDED"):
        if "spmd" not in _instances:
            _instances["spmd"] = sharding_spmd.SpmdBackend()
        return _instances["spmd"]
    if name not in _instances:
        backend = _OWN_CLASSES[name]() if name in _OWN_CLASSES else eager.EagerBackend(name)
        # Replica threads may get here at once, and must all end up with the same instance.
        _instances.setdefault(name, backend)
    return _instances[name]


def external_xla_rank() -> RankInfo | None:
    """Return this thread's rank in an XLA runtime that the calling program started, or None if it started none."""
    if not xla_compat.is_runtime_started() or xla.XlaBackend.started_by_devshim:
        return None
    return xla.replica_rank_info() or RankInfo()


def available_backends() -> list[str]:
    """Return the names of the backends that can run here, the CPU first."""
    names = ["cpu"]
    if accelerator := hardware.accelerator_type():
        names.append(accelerator)
    try:
        _get_instance("xla")
    except BackendUnavailable:
        return names
    return [*names, "xla"]


def describe_backends() -> dict[str, str]:
    """For each common backend, say what `spawn` would start, or why it can't."""
    descriptions = {}
    for name in ("cpu", "cuda", "xla", hardware.accelerator_type() or "cpu"):
        try:
            backend = _get_instance(name)
            processes = counted(backend.plan_launch(None).num_processes, "process", "processes")
            descriptions[name] = f"{processes} on {backend.label()}"
        except (BackendUnavailable, BackendError, ValueError) as error:
            descriptions[name] = str(error)
    return descriptions
