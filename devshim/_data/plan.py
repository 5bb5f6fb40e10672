"""What the loader asks of a reader for one sweep, and what the reader gives back."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from .._runtime.control import ControlChannel
from .._utils.errors import CheckpointError
from .._utils.rng import derive_seed
from .position import SweepProgress


@dataclasses.dataclass(frozen=True)
class SweepPlan:
    """Which sweep to read, for whom, and from where."""

    progress: SweepProgress
    is_new: bool  # Otherwise its order is repeated, up to where it had got.
    rank: int
    channel: ControlChannel  # Among the ranks that split each batch. A rank with data of its own is alone in it.
    prefetch_steps: int = 0  # The most batches that any rank's workers read ahead of the loop.
    shared_generators: frozenset[str] = frozenset()  # Those that were in the same state as rank 0's.
    skip_samples: int = 0  # A resume skips samples where the world size may have changed, and otherwise steps.
    skip_steps: int = 0
    last_step: int | None = None  # If a tool ends the sweep early, this step stands for its last.
    leftover: SweepProgress | None = None  # An earlier sweep, whose last few samples join the first step.

    @property
    def num_shards(self) -> int:
        return self.channel.world_size

    def for_leftover(self) -> "SweepPlan":
        assert self.leftover is not None
        return SweepPlan(self.leftover, False, self.rank, self.channel, skip_samples=self.leftover.samples)

    def sample_seed(self) -> int:
        """Return the seed from which each sample's own follows. Ranks that split the data have the same."""
        return derive_seed(self.progress.seed, self.rank if self.num_shards == 1 else 0)

    def share_seed(self, step: int) -> int:
        """Return the seed for what this rank draws for one batch as a whole. No batch has step -1."""
        return derive_seed(self.progress.seed, self.rank, step)


class LocalBatch(NamedTuple):
    """This rank's batch for one step."""

    batch: Any
    # How far the step advances the position: the global batch size, without leftovers from an earlier sweep.
    advance: int
    local_size: int | None = None  # The numbers of samples. A stream that isn't split doesn't show them.
    global_size: int | None = None
    check: list[Any] | None = None  # As in `SweepProgress`.
    # Why the batch could not be read. A reader that raised this itself could give no later batch.
    error: Exception | None = None


class SweepReader(Protocol):
    """Reads one sweep on the CPU. All ranks that split the data make the same calls."""

    def prepare(self, num_steps: int) -> None:
        """Do what the plain DataLoader has done once it has been asked for this many batches. 0 stands for `iter`."""

    def batches(self) -> Iterator[LocalBatch]:
        """Yield the batches. They may be read one ahead of the loop."""

    def is_at_end(self, progress: SweepProgress) -> bool | None:
        """Whether no batch is left, or None if only reading on would tell. This never communicates."""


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


def cannot_carry_on(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The loader can't carry on with its saved pass, since {reason}. To start that pass again, leave the loader "
        "out of what you pass to load()."
    )
