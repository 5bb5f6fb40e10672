"""Calls `set_epoch` on the samplers and streams that have it, unless the user does."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any


class SetEpochCaller:
    """One loader's calls. An object is left to the user once they have set its epoch, or if that can't be read."""

    def __init__(self, targets: Sequence[Any]) -> None:
        self._targets = list(targets)
        self._last_epochs = [0] * len(self._targets)  # What each holds if nobody else has set it.
        self._watchers = [_watch(target, self) for target in self._targets]

    def expect(self, epoch: int) -> None:
        """Take this epoch for one that an earlier loader has set."""
        self._last_epochs = [epoch] * len(self._targets)

    def has_targets(self, targets: Sequence[Any]) -> bool:
        return list(map(id, targets)) == list(map(id, self._targets))

    def start_sweep(self, number: int | None) -> list[int | None]:
        """Give a new sweep's number, if it has one, to the objects that are left to us. Return all their epochs."""
        for index in range(len(self._targets)):
            if number is not None and self._is_left_to_us(index):
                self._set(index, number)
        return [_get_epoch(target) for target in self._targets]

    @contextlib.contextmanager
    def repeating(self, epochs: list[int | None]) -> Iterator[None]:
        """Set the epochs that an earlier sweep began with. Those that the user has set are put back afterwards."""
        users_epochs = {}
        for index, target in enumerate(self._targets if epochs else ()):
            epoch = epochs[min(index, len(epochs) - 1)]
            if epoch is not None and (present := _get_epoch(target)) != epoch:
                if present is not None and not self._is_left_to_us(index):
                    users_epochs[index] = present
                self._set(index, epoch)
        yield
        for index, epoch in users_epochs.items():
            self._targets[index].set_epoch(epoch)

    def _is_left_to_us(self, index: int) -> bool:
        is_unchanged = _get_epoch(self._targets[index]) == self._last_epochs[index]
        return is_unchanged and not self._watchers[index].was_called

    def _set(self, index: int, epoch: int) -> None:
        # One object's `set_epoch` may call another's, as a batch sampler's does.
        before = [(watcher.was_called, _get_epoch(each)) for watcher, each in zip(self._watchers, self._targets)]
        self._targets[index].set_epoch(epoch)
        for other, (was_called, old_epoch) in enumerate(before):
            self._watchers[other].was_called = was_called
            if other == index or _get_epoch(self._targets[other]) != old_epoch:
                self._last_epochs[other] = epoch


class _Watcher:
    """Stands in for an object's `set_epoch` while a loader lives. Nothing else shows a call that repeats a number."""

    def __init__(self, target: Any) -> None:
        self.was_called = False
        self.num_loaders = 0
        self._target = target
        self._method = target.set_epoch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self._method(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self._target, "set_epoch")  # A copy of the object gets its own method.

    def release(self) -> None:
        self.num_loaders -= 1
        if self.num_loaders == 0:
            vars(self._target).pop("set_epoch", None)


def _watch(target: Any, owner: object) -> _Watcher:
    watcher = target.set_epoch if isinstance(target.set_epoch, _Watcher) else _Watcher(target)
    # An object with no `__dict__`, or with a function of its own in it, is judged by its epoch alone.
    if hasattr(target, "__dict__") and vars(target).setdefault("set_epoch", watcher) is watcher:
        watcher.num_loaders += 1
        weakref.finalize(owner, watcher.release)
    return watcher


def _get_epoch(target: Any) -> int | None:
    """Return what `set_epoch` last got, or None where that can't be read."""
    epoch = getattr(target, "epoch", getattr(target, "_epoch", None))
    return int(epoch) if epoch is not None and hasattr(epoch, "__index__") else None
