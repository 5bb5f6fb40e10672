"""The public view of this rank's context."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from .._backends import RankInfo
from .context import RankContext
from .discovery import current_context, use_context


@dataclasses.dataclass(frozen=True)
class World:
    """This rank's place among all ranks, and its device. `world()` returns it.

    Attributes:
        rank: This rank's number, from 0.
        size: The number of ranks.
        local_rank: This rank's number on its node.
        device: This rank's device.
        backend: The backend's name, such as "cpu", "cuda" or "xla".
    """

    __module__ = "devshim"

    rank: int
    size: int
    local_rank: int
    device: torch.device
    backend: str


def world() -> World:
    """Describe this rank and its device. This may start the device's runtime.

    Returns:
        A frozen `World`.

    Example:
        >>> devshim.world()
        World(rank=0, size=1, local_rank=0, device=device(type='cpu'), backend='cpu')
    """
    context = current_context()
    return World(context.rank, context.world_size, context.rank_info.local_rank, context.device, context.backend.name)


def device() -> torch.device:
    """Get this rank's device. This may start the device's runtime.

    Returns:
        The device, such as `cuda:1` on the second rank of a node with GPUs.

    Example:
        >>> mask = torch.ones(4, device=devshim.device())
    """
    return current_context().device


def rank() -> int:
    """Get this rank's number. This starts no device and waits for no other rank.

    Returns:
        A number from 0 to `world_size() - 1`.

    Example:
        >>> devshim.rank()
        0
    """
    return current_context().rank


def world_size() -> int:
    """Get the number of ranks. This starts no device and waits for no other rank.

    Returns:
        The number of ranks on all nodes. It is 1 if no launcher started this program.

    Example:
        >>> devshim.world_size()
        1
    """
    return current_context().world_size


def is_main() -> bool:
    """Tell whether this is rank 0. This starts no device and waits for no other rank.

    Returns:
        True on exactly one rank.

    Example:
        >>> if devshim.is_main():
        ...     print("Only one rank logs this.")
        Only one rank logs this.
    """
    return current_context().rank == 0


@contextlib.contextmanager
def solo() -> Iterator[None]:
    """Make this rank a world of one, on its own device, for the length of a block.

    Use it for work under `if devshim.is_main():`. Inside, no call waits for another rank, and a loader yields whole
    batches.

    Returns:
        A context manager.

    Example:
        >>> if devshim.is_main():
        ...     with devshim.solo():
        ...         devshim.reduce(3, "sum")
        3
    """
    with use_context(RankContext(RankInfo(), parent=current_context().outside_solo)):
        yield
