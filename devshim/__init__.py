"""One hand-written PyTorch loop, with the same answer on CPU, CUDA and XLA, on one rank or many."""

from ._check import Report, check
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
from ._move import to_device
from ._random import Generators, seed
from ._step import autocast, mark_step
from ._world import World, device, is_main, rank, solo, world, world_size

__version__ = "0.1.0"
