"""One hand-written PyTorch loop, with the same answer on CPU, CUDA and XLA, on one rank or many."""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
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
    from ._tools.check import Report, check
    from ._tools.verify import Verification, verify

# The core is imported as a whole on the first use of any name. So no later call stops for an import, which matters in a
# signal handler or a compiled function.
_CORE = {
    "._checkpoint": ("load", "per_rank", "save", "state_dict"),
    "._data": ("Batches", "loader", "split"),
    "._ops.autocast": ("autocast",),
    "._ops.averages": ("Averages",),
    "._ops.barrier": ("barrier", "main_first"),
    "._ops.broadcast": ("broadcast",),
    "._ops.console": ("print", "progress"),
    "._ops.gather": ("gather",),
    "._ops.mark_step": ("mark_step",),
    "._ops.reduce": ("reduce",),
    "._ops.seed": ("Generators", "seed"),
    "._ops.to_device": ("to_device",),
    "._parallel": ("backward", "reduce_gradients", "replicate", "shard"),
    "._runtime.world": ("World", "device", "is_main", "rank", "solo", "world", "world_size"),
}
# Each of these is imported on the first use of its own names.
_LAUNCHER_AND_TOOLS = {
    "._launch": ("spawn",),
    "._tools.check": ("Report", "check"),
    "._tools.verify": ("Verification", "verify"),
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this provides.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'devshim' has no attribute {name!r}")
        wanted = {path: names for path, names in _LAUNCHER_AND_TOOLS.items() if name in names}
        for path, names in (_CORE | wanted).items():
            module = importlib.import_module(path, __name__)
            for each in names:
                globals().setdefault(each, getattr(module, each))
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "0.3.0"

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
