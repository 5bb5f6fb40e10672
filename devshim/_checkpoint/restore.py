"""Puts a checkpoint's contents into live objects: all of it, or nothing.

First the live nest and the saved one are walked together, which checks what can be checked and changes nothing. Then
come the `load_state_dict()` calls that might still refuse, each with a backup to go back to. The changes that can't
fail come last.
"""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._ops.seed import Generators
from .._utils import pytree
from .._utils.errors import CheckpointError
from .fit import DoesNotFit, check_keys, check_tensor, describe, fit_module, fit_optimizer
from .state_dicts import is_stateful


def restore(into: Any, saved: Any, file_path: str) -> None:
    if not isinstance(into, Mapping | MutableSequence) and not _holds_live_object(into):
        raise TypeError(f"into is {into!r:.60}, which can't be changed in place. Pass a dict like the one saved.")
    plan = _RestorePlan()
    try:
        plan.add(into, saved, "into")
        plan.apply()
    except DoesNotFit as error:
        raise CheckpointError(
            f"{file_path} does not fit: {error}. Nothing was changed. "
            "Build the objects as they were when saved, or leave that entry out of into."
        ) from error.__cause__


def _holds_live_object(obj: Any) -> bool:
    """Whether it is, or holds, something that must be restored in place: a tensor or a stateful object."""
    return any(is_stateful(leaf) or torch.is_tensor(leaf) for leaf in pytree.leaves(obj, is_stateful))


class _RiskyLoad(NamedTuple):
    """A call of `load_state_dict()` that may raise."""

    path: str
    target: Any
    state: Any


class _RestorePlan:
    def __init__(self) -> None:
        self._risky_loads: list[_RiskyLoad] = []
        self._safe_changes: list[Callable[[], object]] = []

    def add(self, live: Any, saved: Any, path: str) -> None:
        """Plan to restore `live` in place."""
        is_saved_sequence = isinstance(saved, list | tuple)
        if isinstance(live, torch.Tensor):
            check_tensor(live, saved, path)
            self._safe_changes.append(functools.partial(live.copy_, saved))
        elif is_stateful(live):
            self._add_stateful(live, saved, path)
        elif isinstance(live, Mapping):
            check_keys(live.keys(), saved, path)
            for key, value in live.items():
                self._add_entry(live, key, value, saved[key], path)
        elif isinstance(live, MutableSequence) and is_saved_sequence and not _holds_live_object(live):
            # A list of plain values, such as a history of losses, may have any length.
            self._safe_changes += [live.clear, functools.partial(live.extend, saved)]
        elif isinstance(live, list | tuple) and is_saved_sequence and len(live) == len(saved):
            for index, value in enumerate(live):
                self._add_entry(live, index, value, saved[index], path)
        else:
            raise DoesNotFit(f"{path} is {describe(live)}, and the file has {describe(saved)}")

    def _add_entry(self, parent: Any, key: Any, live: Any, saved: Any, parent_path: str) -> None:
        """Plan to restore `parent[key]`: in place if something else may refer to it, and otherwise by replacing it."""
        is_same_container = type(live) in (dict, list) and isinstance(saved, type(live))
        if is_same_container and live == {}:  # The run fills this dict as it goes, so it gets all that was saved.
            self._safe_changes.append(functools.partial(live.update, saved))
        elif is_same_container or _holds_live_object(live):
            self.add(live, saved, pytree.child_path(parent_path, key))
        elif isinstance(parent, MutableMapping | MutableSequence):
            self._safe_changes.append(lambda: operator.setitem(parent, key, saved))

    def _add_stateful(self, live: Any, saved: Any, path: str) -> None:
        if not hasattr(live, "load_state_dict"):
            raise TypeError(f"{path} is a {type(live).__name__}, with no load_state_dict(). Add one, or leave it out.")
        if isinstance(live, nn.Module):
            saved, cannot_fail = fit_module(live, saved, path)
            if cannot_fail:  # That spares a backup, which would be a second copy of the model.
                self._safe_changes.append(functools.partial(live.load_state_dict, saved))
                return
        elif isinstance(live, torch.optim.Optimizer):
            saved = fit_optimizer(live, saved, path)
        elif isinstance(live, torch.optim.lr_scheduler.LRScheduler):  # It would accept any dict.
            check_keys([key for key in live.state_dict() if not key.startswith("_")], saved, path)
        elif isinstance(live, torch.amp.GradScaler) and saved == {}:  # It was disabled on the backend that saved it.
            return
        self._risky_loads.append(_RiskyLoad(path, live, saved))

    def apply(self) -> None:
        backups = []
        # A backup of the generators would need every rank and the device. They come last, and so need none.
        for load in sorted(self._risky_loads, key=lambda load: isinstance(load.target, Generators)):
            if not isinstance(load.target, Generators):
                backups.append((load.target, _back_up(load.target)))
            try:
                _load_state(load.target, load.state)
            except Exception as error:
                for target, backup in reversed(backups):
                    target.load_state_dict(backup)
                reason = str(error) if isinstance(error, DoesNotFit | CheckpointError) else repr(error)
                raise DoesNotFit(f"{load.path} refused its state: {reason.rstrip('.')}") from error
        with torch.no_grad():
            for change in self._safe_changes:
                change()


def _back_up(target: Any) -> Any:
    if isinstance(target, torch.optim.Optimizer):  # Loading replaces its tensors, and never writes to them.
        return target.state_dict()
    return copy.deepcopy(target.state_dict())


def _load_state(target: Any, state: Any) -> None:
    if not isinstance(target, torch.optim.Optimizer):
        target.load_state_dict(state)
        return
    # Another kind of optimizer's state loads without an error, but lacks some options, such as Adam's `betas`.
    options_by_group = [target.defaults.keys() & group for group in target.param_groups]
    target.load_state_dict(state)
    # This is checked afterwards, because loading fills in the options that files from an older torch lack.
    for options, group in zip(options_by_group, target.param_groups):
        check_keys(options, group, f"the {type(target).__name__}'s parameter group")
