"""A pass over data with no indices. To split it, every rank reads all of it and keeps its share."""

import contextlib
import itertools
import pickle
from collections.abc import Generator, Iterator
from typing import Any

import torch

from .. import _tree
from .._agreement import Call
from .._pickling import dumps
from .._random import Borrowed
from . import steps
from .source import Pass, Source, TooFewLeft, drawing


def _packed(samples: list[Any]) -> bytes:
    """A worker would send each tensor as an open file, and a large batch has more than a process may hold."""
    # A view is copied, or its whole storage would go along.
    return dumps(_tree.map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, samples), "A sample")


class StreamReader:
    def __init__(self, source: Source, is_split: bool) -> None:
        self._source, self._is_split = source, is_split
        if is_split and source.has_samples:  # made once, for its persistent workers
            self._uncollated = source.variant(collate_fn=_packed if source.workers else list, pin_memory=False)

    def _whole_batches(self, pass_: Pass, stack: contextlib.ExitStack) -> Iterator[Any]:
        source, ranks = self._source, pass_.link.size
        data = self._uncollated if self._is_split and source.has_samples else source.data
        batches: Iterator[Any] = stack.enter_context(contextlib.closing(drawing(data, source.borrowed(pass_))))
        if not self._is_split:
            return itertools.islice(batches, pass_.skip_steps, None)
        if not source.has_samples:
            return steps.skipping(map(steps.Rows.copied, batches), pass_.skip_samples)
        batches = steps.skipping(map(pickle.loads, batches) if source.workers else batches, pass_.skip_samples)
        if ranks == 1 or not source.per_rank:
            return batches
        # Workers take turns by batch, so larger batches from them would change the order with the world size.
        return steps.chunks(itertools.chain.from_iterable(batches), source.step_size(ranks), data.drop_last)

    def read(self, pass_: Pass, first_step: int) -> Generator[tuple[int, Any], None, None]:
        """Each step's number of new samples, and this rank's batch."""
        source, link, generators = self._source, pass_.link, Borrowed()
        per_rank = source.per_rank and not source.has_samples
        with contextlib.ExitStack() as stack:
            if not self._is_split:
                yield from ((0, batch) for batch in self._whole_batches(pass_, stack))
                return
            owed = list(self._whole_batches(pass_.owed, stack)) if pass_.owed else []
            all_steps = steps.steps(self._whole_batches(pass_, stack), link.size, per_rank)
            for number, step in enumerate(all_steps, first_step):
                samples = steps.count(step)
                link.meet(Call("the loader's stream", (f"step {number} has {samples} samples",)))
                if samples < link.size:
                    raise TooFewLeft(samples)
                own, owed = steps.share(owed + step, link.rank, link.size, per_rank), []
                if source.has_samples:
                    with generators.reseeded(pass_.batch_seed(number)):
                        own = source.data.collate_fn(own)
                yield samples, own if source.has_samples else own.batch
            link.meet(Call("the loader's stream", ("it has ended",)))
