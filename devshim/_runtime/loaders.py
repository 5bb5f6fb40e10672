"""What `save` and the launcher need from a loader. These packages don't import each other."""

import abc
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class ResumeNotes:
    """What one rank's loaders have noticed, for explaining an error later."""

    had_empty_pass: bool = False


class SavedLoader(abc.ABC):
    """The base of `Batches`. These methods are private to users, and not to `save` and `load`."""

    @abc.abstractmethod
    def _may_count_a_save(self) -> bool:
        """Whether `_note_save` would change anything."""

    @abc.abstractmethod
    def _note_save(self) -> None:
        """Note a call of `save`, also one that doesn't write. Which passes count must not depend on a clock."""

    @abc.abstractmethod
    def _is_awaited(self) -> bool:
        """Whether it was loaded inside a training pass, which the program has yet to carry on with."""

    @abc.abstractmethod
    def _is_in_last_batch(self) -> bool:
        """Whether a state saved now would resume as an empty pass."""

    @abc.abstractmethod
    def _state_dict_of_all_ranks(self) -> dict[str, Any]:
        """Like `state_dict()`, with each rank's own position where they differ. All ranks must call this.

        It doesn't raise for a loop that can't be resumed, but gives the reason as the state's "refusal".
        """

    @abc.abstractmethod
    def _streams_to_skip(self, state: dict[str, Any]) -> list[Any]:
        """Return the iterables whose first items a pass that resumed from `state` would read and drop."""

    @abc.abstractmethod
    def _back_up(self) -> Callable[[], None]:
        """Return a function that undoes a `load_state_dict`."""


@dataclasses.dataclass
class LiveLoaders:
    """One rank's loaders."""

    loaders: weakref.WeakSet[SavedLoader] = dataclasses.field(default_factory=weakref.WeakSet)
    num_loads: int = 0  # The calls of `load`, also those that found no file.
