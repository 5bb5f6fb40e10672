"""One hand-written PyTorch loop, with the same answer on CPU, CUDA and XLA, on one rank or many."""

import importlib
from typing import TYPE_CHECKING

from ._checkpoint import load, per_rank, save, state_dict
from ._data import Batches, loader, split
from ._launch import spawn
from ._ops.autocast import autocast
from ._ops.averages import Averages
from ._ops.barrier import barrier, main_first
from ._ops.broadcast import broadcast
from ._ops.console import print, progress
from ._ops.gather import gather
from ._ops.mark_step import mark_step
from ._ops.reduce import reduce
from ._ops.seed import Generators, seed
from ._ops.to_device import to_device
from ._parallel import backward, reduce_gradients, replicate, shard
from ._runtime.world import World, device, is_main, rank, solo, world, world_size
from ._utils.errors import (
    BackendError,
    BadIndexError,
    CheckpointError,
    DevshimError,
    DevshimWarning,
    MismatchError,
    RankError,
    RankTimeout,
)

# The tools are imported on first use. This maps each of their public names to its module.
_TOOLS = {
    "Report": "._tools.check",
    "check": "._tools.check",
    "Verification": "._tools.verify",
    "verify": "._tools.verify",
}

if TYPE_CHECKING:
    from ._tools.check import Report, check
    from ._tools.verify import Verification, verify
else:

    def __getattr__(name):
        if name not in _TOOLS:
            raise AttributeError(f"module 'devshim' has no attribute {name!r}")
        return getattr(importlib.import_module(_TOOLS[name], __name__), name)

    def __dir__():
        return sorted([*globals(), *_TOOLS])


__version__ = "0.2.0"

__all__ = [
    "Averages",
    "BackendError",
    "BadIndexError",
    "Batches",
    "CheckpointError",
    "DevshimError",
    "DevshimWarning",
    "Generators",
    "MismatchError",
    "RankError",
    "RankTimeout",
    "Report",
    "Verification",
    "World",
    "autocast",
    "backward",
    "barrier",
    "broadcast",
    "check",
    "device",
    "gather",
    "is_main",
    "load",
    "loader",
    "main_first",
    "mark_step",
    "per_rank",
    "print",
    "progress",
    "rank",
    "reduce",
    "reduce_gradients",
    "replicate",
    "save",
    "seed",
    "shard",
    "solo",
    "spawn",
    "split",
    "state_dict",
    "to_device",
    "verify",
    "world",
    "world_size",
]
