"""`loader`: this rank's share of each batch, on its device, from a position that can be saved."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from .._agreement import Call, Link
from .._move import start_upload, to_device
from .._random import check_version, main_seed
from .._step import end_step
from .._world import Session, current
from . import steps
from .indexed import IndexedReader
from .padding import Padding
from .source import Pass, Source, TooFewLeft
from .streamed import StreamReader

STATE_VERSION = 1


def loader(
    data: Iterable[Any],
    *,
    per_rank: bool = False,
    shard: bool | None = None,
    pad: Any = None,
    buckets: Iterable[int] | None = None,
) -> "Batches":
    """Yields this rank's share of each of a DataLoader's batches, on its device, and ends a step between batches.

    `batch_size` is the whole step's, or with `per_rank=True` each rank's. `shard=False` says that the data is
    already this rank's own, and `shard=True` splits a stream. `pad={"input_ids": 0, "labels": -100}` pads those
    fields' lengths to the next of `buckets`, by default the powers of two, so that XLA compiles few graphs.
    """
    is_bare_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if is_bare_dataset or isinstance(data, Batches | str | bytes | dict) or not isinstance(data, Iterable):
        raise TypeError(f"data is a {type(data).__name__}. Pass a DataLoader, or another iterable of batches.")
    if per_rank not in (True, False) or shard not in (None, True, False):
        raise TypeError(f"per_rank is {per_rank!r} and shard is {shard!r}. Pass True or False.")
    if pad is None and buckets is not None:
        raise ValueError("buckets= needs pad=, which gives each field's fill value: pad={'input_ids': 0}.")
    return Batches(Source(data, per_rank), shard, None if pad is None else Padding(pad, buckets))


@dataclasses.dataclass
class _Position:
    """The loader's saved state, but for its kind and version."""

    seed: int
    begun: int = 0  # passes, finished or not. Each has an order of its own
    epoch: int = 0
    inside: dict[str, int] | None = None  # the unfinished pass: its number, and its steps, samples and ranks so far
    owed: dict[str, int] | None = None  # a pass that ended with fewer samples left than ranks


class Batches:
    """What `loader` returns."""

    __module__ = "devshim"

    def __init__(self, source: Source, shard: bool | None, padding: Padding | None) -> None:
        if shard and source.is_distributed:
            raise ValueError("shard=True would split what a DistributedSampler has split. Leave out one of them.")
        self._source, self._shard, self._padding, self._home = source, shard, padding, current()
        self._is_split = source.has_indices and not source.is_distributed if shard is None else shard
        self._reader = IndexedReader(source) if source.has_indices else StreamReader(source, self._is_split)
        seed = source.generators[0].initial_seed() if source.generators else main_seed(self._home)
        self._position, self._aside = _Position(seed), _Position(seed)
        seeding = self._home.notes.get("seeding")
        self._has_drawn_seed = seeding is not None and seeding.is_drawn and seeding.shared == seed
        self._is_resuming = False
        self._check(self._home)
        self._carry_on_from_earlier_wrapping()

    def _carry_on_from_earlier_wrapping(self) -> None:
        """`for batch in loader(data)` inside the epoch loop must not repeat an order, unless it was seeded again."""
        if self._source.samplers:
            generator = [*self._source.generators, torch.default_generator][0]
            seeding, state = (self._home.notes.get("seeding"), self._position.seed), generator.get_state()
            known = self._home.notes.setdefault("loaders", weakref.WeakKeyDictionary())
            first_seeding, first_state, earlier, epochs_given = known.get(self._source.data, (None, None, None, {}))
            if seeding == first_seeding and not torch.equal(state, first_state):
                self._position.begun, state = earlier.begun, first_state
            self._source.epochs_given = epochs_given
            known[self._source.data] = seeding, state, self._position, epochs_given

    def _check(self, session: Session) -> None:
        source, ranks = self._source, session.size
        is_clear = source.is_distributed or (source.has_indices and not source.may_split_itself)
        if ranks > 1 and self._shard is None and not is_clear:
            raise ValueError(
                f"devshim can't tell whether this {type(source.data).__name__} gives all {ranks} ranks the same "
                "batches. Pass shard=True to split each batch among them, or shard=False if each has its own data."
            )
        if ranks > 1 and not getattr(source.data, "in_order", True):
            raise ValueError("in_order=False would give the ranks parts of different batches. Leave it out.")
        samples = source.sample_count() if self._is_split else None
        if samples is not None and samples < ranks:
            raise _too_small(samples, ranks)
        if self._is_split and source.regular and source.step_size(ranks) < ranks:
            raise ValueError(
                f"batch_size is {source.step_size(ranks)}, which is the whole step's batch, and there are {ranks} "
                f"ranks. Use a batch_size of at least {ranks}, or pass per_rank=True."
            )

    def __getattr__(self, name: str) -> Any:
        if name in ("dataset", "sampler", "batch_sampler", "batch_size"):
            return getattr(self._source.data, name)
        raise AttributeError(f"The loader has no attribute {name!r}. Ask the DataLoader that it was given.")

    @property
    def epoch(self) -> int:
        """The number of passes that ran to their end."""
        return self._position.epoch

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "loader", "version": STATE_VERSION, **dataclasses.asdict(self._position)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass carries on at the next unseen sample, on any world size."""
        check_version(state, STATE_VERSION, "loader")
        fields = {field.name: state[field.name] for field in dataclasses.fields(_Position)}
        if self._home.rank and not self._is_split and not self._has_drawn_seed:
            del fields["seed"]  # this rank's own data has a seed of its own, and the file holds rank 0's
        vars(self._position).update(fields)
        self._is_resuming = self._position.inside is not None

    def __len__(self) -> int:
        """The steps in a whole pass, on every rank."""
        source, session = self._source, current()
        ranks = session.size if self._is_split else 1
        samples = source.sample_count()
        if ranks == 1:
            return len(source.data)
        if source.regular and samples is not None:
            full, rest = divmod(samples, source.step_size(ranks))
            return full + (rest >= ranks and not source.regular.drop_last)
        if isinstance(self._reader, IndexedReader):
            position, world = self._position, Link()
            world.size = ranks  # only counted, so that asking for the length needs no other rank
            number = position.inside["number"] if position.inside else position.begun
            return self._reader.step_count(Pass(position.seed, number, world, 0))
        if isinstance(source.data, Sequence):
            return sum(1 for _ in steps.steps(map(steps.Rows, source.data), ranks, source.per_rank))
        raise TypeError("A split stream has no len(): a short batch joins its neighbour. Count its steps instead.")

    def __iter__(self) -> Iterator[Any]:
        session = current()
        self._check(session)
        # A pass inside solo() happens on some ranks only, so it must not move what they all share.
        position = self._aside if session.parent and not self._home.parent else self._position
        pass_, inside = self._begin(session, position)
        with contextlib.closing(self._reader.read(pass_, inside["steps"])) as batches:
            try:
                for samples, batch in self._on_device(batches, session):
                    inside = inside | {"steps": inside["steps"] + 1, "samples": inside["samples"] + samples}
                    position.inside, position.owed = inside, None
                    yield batch
                    end_step(session)
            except TooFewLeft as few:
                if not pass_.skip_samples:
                    raise _too_small(few.args[0], session.size) from None
                position.owed = inside
        position.inside, position.epoch = None, position.epoch + 1

    def _begin(self, session: Session, position: _Position) -> tuple[Pass, dict[str, int]]:
        source, link = self._source, session.link if self._is_split else Link()
        resumed = position.inside if self._is_resuming and position is self._position else None
        lookahead = source.prefetch
        if link.size > 1:
            where = f"resuming after {resumed['samples']} samples" if resumed else "starting afresh"
            call = Call("the start of a loader's pass", (*source.facts(), where))
            own = position.seed, position.begun, lookahead
            position.seed, position.begun, lookahead = link.fold(
                call, own, lambda all_: (*all_[0][:2], max(each[2] for each in all_))
            )
        inside = resumed or {"number": position.begun, "steps": 0, "samples": 0, "ranks": session.size}
        if resumed:
            self._is_resuming = False
        else:
            position.begun += 1
            inside["sets_epoch"] = source.leaves_epoch_to_us()
            # A DataLoader draws one number here. Doing so too keeps later draws equal to the plain loop's.
            if source.samplers:
                torch.empty((), dtype=torch.int64).random_(generator=source.data.generator)
        pass_ = Pass(position.seed, inside["number"], link, session.rank, lookahead, bool(inside.get("sets_epoch")))
        if self._is_split:
            if owed := position.owed:
                rest = dataclasses.replace(pass_, number=owed["number"], skip_samples=owed["samples"])
                pass_ = dataclasses.replace(pass_, owed=rest)
            return dataclasses.replace(pass_, skip_samples=inside["samples"]), inside
        if source.is_distributed and source.has_indices and source.regular:
            # Its ranks take turns over one order, so any world can carry on.
            inside = inside | {"samples": inside["samples"] * inside["ranks"] // session.size, "ranks": session.size}
            return dataclasses.replace(pass_, skip_samples=inside["samples"]), inside
        return dataclasses.replace(pass_, skip_steps=inside["steps"]), inside

    def _on_device(self, batches: Iterator[tuple[int, Any]], session: Session) -> Iterator[tuple[int, Any]]:
        """On an accelerator, the next batch is on its way while the loop works on this one."""
        device = session.device
        if padding := self._padding:
            batches = ((samples, padding(batch)) for samples, batch in batches)
        if device.type == "cpu":
            yield from ((samples, to_device(batch)) for samples, batch in batches)
            return
        ahead: list[tuple[int, Callable[[], Any]]] = []
        failure = None
        try:
            for samples, batch in batches:
                ahead.append((samples, start_upload(batch, session.backend, device)))
                if len(ahead) > 1:
                    samples, hand_over = ahead.pop(0)
                    yield samples, hand_over()
        except Exception as error:  # it belongs to the next step, so this one comes first
            failure = error
        yield from ((samples, hand_over()) for samples, hand_over in ahead)
        if failure:
            raise failure


def _too_small(samples: int, ranks: int) -> ValueError:
    return ValueError(
        f"The dataset has {samples} samples, which is fewer than the {ranks} ranks, so a rank would have nothing "
        "to do. Use more data or fewer ranks, or go through it in `with devshim.solo():`."
    )
