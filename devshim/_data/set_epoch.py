"""Calls `set_epoch` on the samplers and streams that have it, unless the user does."""

from collections.abc import Sequence
from typing import Any


class SetEpochCaller:
    """Tells from an object's `epoch` or `_epoch` whether the user has called `set_epoch`.

    An object with neither attribute is left to the user.
    """

    def __init__(self) -> None:
        self.last_epochs_set: dict[int, int] = {}  # By the target's id.

    def is_left_to_devshim(self, targets: Sequence[Any]) -> bool:
        return bool(targets) and all(map(self._is_untouched, targets))

    def call(self, targets: Sequence[Any], number: int, *, even_if_user_did: bool) -> None:
        for target in targets:
            if even_if_user_did or self._is_untouched(target):
                target.set_epoch(number)
                self.last_epochs_set[id(target)] = number

    def _is_untouched(self, target: Any) -> bool:
        return bool(get_epoch(target) == self.last_epochs_set.get(id(target), 0))


def get_epoch(target: Any) -> Any:
    """Return what `set_epoch` last got, or None where that can't be read."""
    return getattr(target, "epoch", getattr(target, "_epoch", None))
