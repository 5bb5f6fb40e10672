"""What the loader asks of a reader for one sweep, and what the reader gives back."""

import dataclasses
from typing import Any, NamedTuple

import torch

from .._utils.rng import derive_seed


@dataclasses.dataclass(frozen=True)
class SweepPlan:
    """Which sweep to read, for whom, and from where."""

    seed: int
    number: int
    rank: int
    num_shards: int  # How many ranks split each batch: the world size, or 1 if each rank has its own data.
    prefetch_steps: int = 0  # The most batches that any rank's workers read ahead of the loop.
    # Whether to call `set_epoch` even if the user has since. A resumed sweep needs the order that it began with.
    calls_set_epoch: bool = False
    first_step: int = 0  # The steps taken before a resume.
    # A resume skips samples where the world size may have changed, and otherwise steps.
    skip_samples: int = 0
    skip_steps: int = 0
    leftover: "SweepPlan | None" = None  # The last few samples of an earlier sweep, which join the first step.

    def order_seed(self) -> int:
        """Return the sampler's seed. Ranks that split one dataset all use rank 0's."""
        return derive_seed(self.seed, self.number, self.rank if self.num_shards == 1 else 0)

    def batch_seed(self, step: int) -> int:
        """Return the seed for random draws while this rank reads and collates one batch."""
        return derive_seed(self.seed, self.number, self.rank, step)

    def worker_generator(self) -> torch.Generator:
        """Return the generator from which a DataLoader draws its workers' seeds. No batch has step -1."""
        return torch.Generator().manual_seed(self.batch_seed(-1))


class LocalBatch(NamedTuple):
    """This rank's batch for one step."""

    batch: Any
    # How far the step advances the position: the global batch size, without leftovers from an earlier sweep.
    advance: int
    local_size: int | None = None  # The numbers of samples. A stream that isn't split doesn't show them.
    global_size: int | None = None
    is_last: bool | None = None  # None if only reading on would tell.
    # Why the batch could not be read. A reader that raised this itself could give no later batch.
    error: Exception | None = None


class TooFewSamples(Exception):
    """A sweep, or what is left of it, has fewer samples than there are ranks."""

    def __init__(self, num_samples: int, num_shards: int) -> None:
        super().__init__(num_samples, num_shards)
        self.num_samples = num_samples
        self.num_shards = num_shards

    def as_value_error(self) -> ValueError:
        return ValueError(
            f"The dataset has {self.num_samples} samples, which is fewer than the {self.num_shards} ranks, so a rank "
            "would have nothing to do. Use more data or fewer ranks, or go through it in `with devshim.solo():`."
        )
