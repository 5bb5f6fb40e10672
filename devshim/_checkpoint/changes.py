"""The changes that a `load` is going to make, in an order that lets it make all of them or none.

1. Tensors on the `meta` device get memory.
2. Each `load_state_dict()` that might refuse is called, with a way to undo it.
3. Loaders and generators are restored. Going back would cost them their place, so they wait for the others.
4. The changes that can't fail are made. Most of the data is copied here, with no backup.

The ranks agree before the first stage, and after the second and the third.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from .._backends.sharding import is_spread, spread_like
from .._runtime import Call
from .._utils.errors import CheckpointError
from .fit import DoesNotFit, check_tensor, check_writable
from .ranks import WHOLE, Piece, pieces_of, raise_on_all_ranks, view_of
from .reading import OpenedFile
from .shared_targets import SharedTargets

Undo = Callable[[], object]


class RiskyLoad(NamedTuple):
    """A call of `load_state_dict()` that may raise."""

    path: str
    get_state: Callable[[], Any]  # It may fetch tensors from another rank, so every rank calls it.
    back_up: Callable[[], Undo]
    load: Callable[[Any], object]


class Changes:
    """What is to be done with one file's contents. The planners add to it."""

    def __init__(self, file: OpenedFile) -> None:
        self.context = file.context
        self.file = file
        self.targets = SharedTargets(is_lazy_device=file.context.backend.is_lazy)
        self.meta_tensors: dict[int, tuple[torch.Tensor, torch.device]] = {}  # By id, with the device to put it on.
        self.risky_loads: list[RiskyLoad] = []
        self.last_loads: list[RiskyLoad] = []
        self.safe_changes: list[Callable[[], object]] = []
        self._undo_stack = contextlib.ExitStack()

    def plan_and_make(self, plan: Callable[[], None], file_path: str) -> None:
        """Call `plan`, and make the changes that it adds. All ranks must call this."""
        try:
            with self._undo_stack:
                for stage in (plan, self._load_what_may_refuse, lambda: self._run(self.last_loads)):
                    raise_on_all_ranks(self.context, Call("load(), restoring"), self._try(stage, file_path))
                self._undo_stack.pop_all()  # This frees the backups.
            with torch.no_grad():
                for change in self.safe_changes:
                    change()
        finally:  # The changes refer back to this object. That cycle would keep the file in memory.
            for changes in (self.risky_loads, self.last_loads, self.safe_changes):
                changes.clear()

    def _try(self, stage: Callable[[], None], file_path: str) -> CheckpointError | None:
        try:
            stage()
        except DoesNotFit as misfit:
            where = f" on rank {self.context.rank}" if self.context.rank else ""
            error = CheckpointError(f"{file_path} does not fit{where}: {misfit}. Nothing was changed. {misfit.hint}.")
            error.__cause__ = misfit.__cause__
            return error
        return None

    def _load_what_may_refuse(self) -> None:
        for tensor, device in self.meta_tensors.values():
            allocated = torch.empty_like(tensor, device=device).requires_grad_(tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                allocated = nn.Parameter(allocated, tensor.requires_grad)
            vars(allocated).update(vars(tensor))
            torch.utils.swap_tensors(tensor, allocated)  # It stays the same object, so an optimizer still has it.
            self._undo_stack.callback(torch.utils.swap_tensors, tensor, allocated)
        self._run(self.risky_loads)

    def _run(self, loads: list[RiskyLoad]) -> None:
        states = [load.get_state() for load in loads]  # No rank may stop while the others still fetch.
        for load, state in zip(loads, states):
            try:
                self._undo_stack.callback(load.back_up())
                load.load(state)
            except DoesNotFit:
                raise
            except Exception as error:
                reason = str(error) if isinstance(error, CheckpointError) else repr(error)
                raise DoesNotFit(f"{load.path} refused its state: {reason}") from error

    def check_tensor(self, live: torch.Tensor, saved: Any, path: str) -> None:
        """Check that `saved` can be copied into `live`, and remember that it will be."""
        check_tensor(live, saved, path, is_remote=self.file.is_remote(saved))
        check_writable(live, path)
        self.targets.add_tensor(live, saved, path)

    def fill_later(self, live: torch.Tensor, saved: torch.Tensor) -> None:
        """Copy `saved` into `live` in the last stage."""
        self.safe_changes.append(lambda: self._fill(live, saved))

    def spread_now(self, like: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        """Return a new tensor with the values of `saved`, spread over the devices as `like` is."""
        if pieces_of(like) == [WHOLE]:
            return self._values_for(like, saved, WHOLE)
        spread = torch.empty_like(like, requires_grad=False)
        self._fill(spread, saved)
        return spread

    def _fill(self, live: torch.Tensor, saved: torch.Tensor) -> None:
        for piece in pieces_of(live):
            target = view_of(live, piece)
            target.copy_(self._values_for(target, saved, piece))

    def _values_for(self, live: torch.Tensor, saved: torch.Tensor, piece: Piece) -> torch.Tensor:
        values = self.file.fetch(saved, piece)
        return spread_like(values.to(live.dtype), live) if is_spread(live) else values
