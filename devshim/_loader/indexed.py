"""A pass over a dataset with indices: rank 0 draws the order and deals it, and each rank reads its own samples."""

import collections
import itertools
from collections.abc import Generator, Iterator, Sized
from typing import Any

import torch

from .._agreement import Call
from .._random import Borrowed, seed_host
from . import steps
from .source import Pass, Source, TooFewLeft, drawing, epoch_of, stop_workers

_STEPS_A_DEAL = 32


def _seeded(seed: int, indices: list[Any]) -> list[Any]:
    seed_host(seed)
    return indices


class _SeedsItsWorker:
    """Indices that seed the worker that unpickles them, just before it reads them, whichever worker that is."""

    def __init__(self, seed: int, indices: list[Any]) -> None:
        self._arguments = seed, indices

    def __reduce__(self) -> Any:
        return _seeded, self._arguments


class _Feed(collections.deque[Any]):
    """The inner DataLoader's sampler."""

    def __iter__(self) -> Iterator[Any]:
        while self:
            yield self.popleft()


class IndexedReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._idle: list[Any] = []  # inner DataLoaders, with their persistent workers
        self._drawn: tuple[object, list[Any], Iterator[Any]] = (None, [], iter(()))

    def step_count(self, pass_: Pass) -> int:
        """For a batch sampler whose batches may be of any size."""
        length = len(self._source.samplers[0])
        drawn = self._draw_ahead(pass_)[0]
        if len(drawn) > 2 * length:  # endless, whatever its length says
            return length
        return sum(1 for _ in steps.steps(filter(None, drawn), pass_.link.size, self._source.per_rank))

    def _draw_ahead(self, pass_: Pass) -> tuple[list[Any], Iterator[Any]]:
        """The order, kept so that asking for the length never runs the user's sampler a second time."""
        sampler, generators = self._source.samplers[0], self._source.borrowed(pass_)
        key = pass_.order_seed(), list(map(epoch_of, self._source.samplers))
        if self._drawn[0] != key:
            rest = drawing(_copies(sampler), generators, _STEPS_A_DEAL)
            self._drawn = key, list(itertools.islice(rest, 2 * len(sampler) + 1)), rest
        return self._drawn[1:]

    def _order(self, pass_: Pass) -> Iterator[list[Any]]:
        source = self._source
        if regular := source.regular:

            def rebatched() -> Iterator[list[Any]]:
                samples = itertools.islice(regular.sampler, pass_.skip_samples, None)
                yield from steps.chunks(samples, source.step_size(pass_.link.size), regular.drop_last)

            return drawing(rebatched(), source.borrowed(pass_), _STEPS_A_DEAL)
        if pass_.link.size > 1 and isinstance(source.samplers[0], Sized):
            return steps.skipping(itertools.chain(*self._draw_ahead(pass_)), pass_.skip_samples)
        batches = drawing(_copies(source.samplers[0]), source.borrowed(pass_), _STEPS_A_DEAL)
        return steps.skipping(batches, pass_.skip_samples)

    def _hands(self, pass_: Pass) -> Iterator[list[tuple[int, list[Any]]]]:
        """For each step and each rank, the step's new samples and that rank's indices. None of them if too few."""
        ranks, per_rank = pass_.link.size, self._source.per_rank and not self._source.regular
        owed = list(self._order(pass_.owed)) if pass_.owed else []
        for step in itertools.islice(steps.steps(self._order(pass_), ranks, per_rank), pass_.skip_steps, None):
            samples = steps.count(step)
            yield [(samples, steps.share(owed + step, rank, ranks, per_rank)) for rank in range(ranks)]
            owed = []

    def read(self, pass_: Pass, first_step: int) -> Generator[tuple[int, Any], None, None]:
        """Each step's number of new samples, and this rank's batch."""
        source, link, hands = self._source, pass_.link, self._hands(pass_)
        role = "sampler" if source.data.batch_sampler is None else "batch_sampler"
        inner = self._idle.pop() if self._idle else source.variant(**{role: _Feed()})
        inner.generator = torch.Generator().manual_seed(pass_.batch_seed(-1))  # for the workers' own seeds
        feed, generators = getattr(inner, role), Borrowed()
        waiting: collections.deque[tuple[int, int]] = collections.deque()
        seeds = map(pass_.batch_seed, itertools.count(first_step))

        def deal() -> bool:
            """The loop deals ahead, so that ranks with any number of workers do it at the same step."""
            wanted = _STEPS_A_DEAL + pass_.lookahead
            dealt = list(itertools.islice(hands, wanted)) if link.rank == 0 else []
            by_rank = [[step[rank] for step in dealt] for rank in range(link.size if link.rank == 0 else 0)]
            hand = link.deal(Call("the loader's next batches"), by_rank)
            for (samples, indices), seed in zip(hand, seeds):
                if samples < link.size:
                    raise TooFewLeft(samples)
                waiting.append((samples, seed))
                feed.append(_SeedsItsWorker(seed, indices) if source.workers else indices)
            return len(hand) == wanted

        has_more = deal()
        with generators:  # its lock makes a host program's replica threads fork their workers in turns
            # Without workers, the iterator's own bookkeeping would cost as much as all that devshim adds.
            iterator, is_finished = iter(inner) if source.workers else iter(inner)._dataset_fetcher, False
        try:
            while waiting:
                if has_more and len(waiting) <= pass_.lookahead + 1:
                    has_more = deal()
                samples, seed = waiting.popleft()
                if source.workers:
                    batch = next(iterator)
                elif source.never_draws:
                    batch = iterator.fetch(feed.popleft())
                else:
                    with generators.reseeded(seed):
                        batch = iterator.fetch(feed.popleft())
                yield samples, batch
            is_finished = True
            self._idle.append(inner)
        finally:
            stop_workers(inner, iterator, is_finished)


def _copies(batch_sampler: Any) -> Iterator[list[Any]]:
    """A sampler may reuse its list, or yield tensors and arrays."""
    for batch in batch_sampler:
        yield batch.tolist() if hasattr(batch, "tolist") else list(batch)
