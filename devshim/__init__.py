"""One hand-written PyTorch loop, with the same answer on CPU, CUDA and XLA, on one rank or many."""

from ._check import Report, check
from ._checkpoint import load, save
from ._collectives import barrier, broadcast, gather, main_first, reduce
from ._console import print, progress
from ._errors import (
    BackendError,
    BadIndexError,
    CheckpointError,
    DevshimError,
    DevshimWarning,
    MismatchError,
    RankError,
    RankTimeout,
)
from ._launch import spawn
from ._loader import Batches, loader
from ._model import reduce_gradients, replicate
from ._move import to_device
from ._random import Generators, seed
from ._step import autocast, mark_step
from ._world import World, device, is_main, rank, solo, world, world_size

__version__ = "0.1.0"

__all__ = [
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
    "World",
    "autocast",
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
    "print",
    "progress",
    "rank",
    "reduce",
    "reduce_gradients",
    "replicate",
    "save",
    "seed",
    "solo",
    "spawn",
    "to_device",
    "world",
    "world_size",
]
