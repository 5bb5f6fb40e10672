"""What `save` and the launcher need from a loader. These packages don't import each other."""

import abc
import dataclasses
from typing import Any


@dataclasses.dataclass
class ResumeNotes:
    """What one rank's loaders have noticed, for explaining an error later."""

    had_empty_pass: bool = False


class SavedLoader(abc.ABC):
    """The base of `Batches`."""

    @abc.abstractmethod
    def _is_in_last_batch(self) -> bool:
        """Whether a state saved now would resume as an empty pass."""

    @abc.abstractmethod
    def _state_dict_of_all_ranks(self) -> dict[str, Any]:
        """Like `state_dict()`, with each rank's own position where they differ. All ranks must call this."""

    @abc.abstractmethod
    def _streams_to_skip(self, state: dict[str, Any]) -> list[Any]:
        """Return the iterables whose first items a pass that resumed from `state` would read and drop."""


def is_in_last_batch(loader: SavedLoader) -> bool:
    return loader._is_in_last_batch()  # noqa: SLF001


def state_dict_of_all_ranks(loader: SavedLoader) -> dict[str, Any]:
    return loader._state_dict_of_all_ranks()  # noqa: SLF001


def streams_to_skip(loader: SavedLoader, state: dict[str, Any]) -> list[Any]:
    return loader._streams_to_skip(state)  # noqa: SLF001
