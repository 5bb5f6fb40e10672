"""A pass over data with no indices. To split it, every rank reads all of it and keeps its share."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from .._agreement import Call
from .._random import Borrowed
from . import steps
from .source import Pass, Source, TooFewLeft, drawing


class StreamReader:
    def __init__(self, source: Source, is_split: bool) -> None:
        self._source, self._is_split = source, is_split
        self._uncollated: dict[int, Any] = {}  # by world size, and kept for their persistent workers

    def _whole_batches(self, pass_: Pass, stack: contextlib.ExitStack) -> Iterator[Any]:
        source, ranks = self._source, pass_.link.size
        data = source.data
        if self._is_split and source.has_samples:
            sampler = BatchSampler(data.sampler, source.step_size(ranks), data.drop_last)
            variant = source.variant(batch_sampler=sampler, collate_fn=list, pin_memory=False)
            data = self._uncollated.setdefault(ranks, variant)
        batches = stack.enter_context(contextlib.closing(drawing(data, source.borrowed(pass_))))
        if not self._is_split:
            return itertools.islice(batches, pass_.skip_steps, None)
        return steps.skipping(batches if source.has_samples else map(steps.Rows, batches), pass_.skip_samples)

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
