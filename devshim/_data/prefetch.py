"""Moves batches to the device. With workers and an accelerator, the next batch is on its way during the step."""

from collections.abc import Iterator
from typing import Any

import torch

from .._ops.to_device import Mover, Target, has_own_to
from .._utils import pytree
from .._utils.arrays import is_array
from .plan import LocalBatch


def move_to_device(
    batches: Iterator[LocalBatch], target: Target, *, reads_ahead: bool, are_freshly_pinned: bool
) -> Iterator[LocalBatch]:
    """Yield the batches on the device.

    A pinned tensor may be a buffer that is filled again during its transfer, so it is copied first, unless the
    batches `are_freshly_pinned`.
    """
    device = target.device
    if device.type == "cpu":
        return (local._replace(batch=Mover(device).move(local.batch)) for local in batches)
    if not reads_ahead:
        return (_Upload(local, target, are_freshly_pinned).result() for local in batches)
    return _upload_one_ahead(batches, target, are_freshly_pinned)


def _upload_one_ahead(batches: Iterator[LocalBatch], target: Target, never_overwritten: bool) -> Iterator[LocalBatch]:
    previous: _Upload | None = None
    try:
        for local_batch in batches:
            upload = _Upload(local_batch, target, never_overwritten)
            if previous is not None:
                yield previous.result()
            previous = upload
    except Exception:
        # The error belongs to a later step, so the loop first gets the batch that was already read.
        if previous is not None:
            yield previous.result()
        raise
    if previous is not None:
        yield previous.result()


class _Upload:
    """One batch on its way to the device. Its plain tensors go in one transfer."""

    def __init__(self, local_batch: LocalBatch, target: Target, never_overwritten: bool) -> None:
        self._local_batch = local_batch._replace(batch=None)
        self._mover = Mover(target.device)
        self._cpu_tensors: dict[int, torch.Tensor] = {}  # By id.
        # The batch is copied now, since a stream may fill the same containers and arrays with its next batch.
        self._batch = pytree.map_leaves(self._take_leaf, local_batch.batch, has_own_to)
        self._wait_for_copies = target.backend.upload(
            list(self._cpu_tensors.values()), target.device, never_overwritten=never_overwritten
        )

    def _take_leaf(self, leaf: Any) -> Any:
        if _is_plain_cpu_tensor(leaf):
            self._cpu_tensors[id(leaf)] = leaf
            return leaf
        return leaf.copy() if is_array(leaf) else self._mover.move(leaf)

    def result(self) -> LocalBatch:
        copy_by_id = dict(zip(self._cpu_tensors, self._wait_for_copies()))
        batch = pytree.map_leaves(lambda leaf: copy_by_id.get(id(leaf), leaf), self._batch, has_own_to)
        return self._local_batch._replace(batch=batch)


def _is_plain_cpu_tensor(leaf: Any) -> bool:
    if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.layout is not torch.strided:
        return False
    return not (leaf.requires_grad or leaf.is_conj() or leaf.is_neg())
