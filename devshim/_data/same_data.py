"""Raises if the ranks that split one dataset don't hold the same data and the same sampler.

Lengths and `Subset` indices are compared exactly, in `DataSource.describe`. This module looks at what only reading
shows. Each rank reads the same few samples under the same seed, several times. A field that changes from one read to
the next comes from a generator of the dataset's own, and says nothing about the data.
"""

import itertools
import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._runtime import Call, RankContext
from .._runtime.control import ControlChannel
from .._utils import pytree
from .._utils.arrays import is_array, is_numpy_scalar
from .._utils.errors import MismatchError
from .._utils.log import log_and_ignore
from .._utils.rng import ForkedRNG, derive_seed, seed_cpu_generators
from .._utils.tensors import as_pickle_buffer
from .fetch import Fetcher, Share, data_loader_for_shares
from .generators import GeneratorSet
from .source import DataSource
from .workers import stop_workers

# If only their labels can be compared, two splits of two classes agree on this many samples once in 65,000 times.
_NUM_SAMPLES = 16
# A coin flip of the dataset's own can look like fixed data in two reads. Before an error, it gets this many more.
_READS_TO_CONFIRM = 14
_MAX_INDICES = 1 << 20
_MAX_VALUES = 1 << 12
# Each rank may have computed the same features on its own device.
_ROUNDING = 1e-4
_CALL = Call("the loader's comparison of the ranks' data")
_SEEDED_GENERATOR = (
    "torch's generator differs between ranks, so draw from a seeded one: "
    "torch.randperm(n, generator=torch.Generator().manual_seed(0))"
)


class _Floats(NamedTuple):
    """Stands for a field of floating-point numbers."""

    weighted_sum: float
    magnitude: float


# For each field of some samples, by its path: a checksum, or `_Floats`.
Summary = dict[str, int | _Floats]


def check_same_data(source: DataSource, channel: ControlChannel) -> None:
    indices = channel.broadcast(_CALL, _choose_indices(source) if channel.rank == 0 else None)
    reads_by_rank = channel.all_gather(_CALL, _read_summaries(source, indices, num_reads=2))
    if _fields_that_differ(reads_by_rank):
        more_reads = channel.all_gather(_CALL, _read_summaries(source, indices, _READS_TO_CONFIRM))
        if fields := _fields_that_differ([first + more for first, more in zip(reads_by_rank, more_reads)]):
            place, _, field = min(fields).removeprefix("[").partition("]")
            what = f"dataset[{indices[int(place)]!r}]{field}" if place.isdecimal() else "a sample"
            raise _different_data(what)


def check_same_stream(source: DataSource, channel: ControlChannel, first_batch: Any) -> None:
    """Compare a split stream's first batch. It can't be read twice, so any one equal field counts as agreement."""
    reads_by_rank = channel.all_gather(_CALL, [summarize(first_batch)])
    different = _fields_that_differ(reads_by_rank)
    if source.is_sample_stream:  # A field is equal if it is so in every sample.
        different = {path.partition("]")[2] for path in different}
    fields = {path.partition("]")[2] if source.is_sample_stream else path for path in reads_by_rank[0][0]}
    if different and (isinstance(source.data, Sequence) or different >= fields):
        raise _different_data("the first batch")


def check_same_value(context: RankContext, value: Any) -> None:
    """Compare what the ranks have passed to `split`."""
    tensors = [leaf for leaf in pytree.leaves(value) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]
    tensors = [tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta]
    on_cpu = dict(zip(map(id, tensors), context.backend.download(tensors))) if tensors else {}
    summary = summarize(pytree.map_leaves(lambda leaf: on_cpu.get(id(leaf), leaf), value))
    if fields := _fields_that_differ(context.channel.all_gather(Call("split()"), [summary])):
        raise MismatchError(
            f"split() takes each rank's share of one batch, but value{min(fields)} differs between the ranks, so their "
            f"shares would overlap. {_SEEDED_GENERATOR}. If this is the rank's own batch already, don't split it."
        )


def check_same_sampler(source: DataSource, generators: GeneratorSet, channel: ControlChannel) -> None:
    """Only rank 0's sampler is used, so the others must not hold other samples."""
    runs_by_rank = channel.all_gather(_CALL, _run_sampler_twice(source, generators))
    if not all(runs_by_rank) or len(set(runs_by_rank)) == 1:
        return
    length = source.dataset_length() or 0
    is_repeatable = all(first == second for first, second in runs_by_rank)
    is_partition = all(sum(count for count, _ in run) == length for run in zip(*runs_by_rank)) and all(
        sum(total for _, total in run) == _hash_of_set(range(length)) for run in zip(*runs_by_rank)
    )
    if is_repeatable or is_partition:
        raise MismatchError(
            "The ranks' samplers take different samples. devshim would split rank 0's batches again, so part of the "
            "data would never be read. If the sampler already takes this rank's share, pass shard=False. Otherwise "
            f"give it the same indices on every rank. {_SEEDED_GENERATOR}."
        )


def _run_sampler_twice(source: DataSource, generators: GeneratorSet) -> tuple[tuple[int, int], ...]:
    """Return the number and a hash of the distinct indices in each run, or nothing if the sampler takes them all."""
    if source.fixed_batching and source.num_samples() == source.dataset_length():
        return ()
    runs = []
    with log_and_ignore("run a copy of this rank's sampler", Exception), generators.forked():
        sampler = source.copy_sampler()
        for _ in range(2):
            seed_cpu_generators(0)
            indices = sampler.sampler if source.fixed_batching else itertools.chain.from_iterable(sampler)
            taken = list(map(operator.index, itertools.islice(indices, min(2 * len(source.dataset), _MAX_INDICES))))
            if len(set(taken)) < len(taken) or len(taken) == _MAX_INDICES:  # It draws with replacement, or goes on.
                return ()
            runs.append((len(taken), _hash_of_set(taken)))
    return tuple(runs) if len(runs) == 2 else ()


def _hash_of_set(indices: Sequence[int]) -> int:
    """The hashes of disjoint sets add up to that of their union."""
    return sum(map(hash, zip(indices)))


def _different_data(what: str) -> MismatchError:
    return MismatchError(
        f"The ranks hold different data: {what} is not the same on all of them. devshim shares out the samples of one "
        "dataset, so some would be read twice and others never, and validation samples could be trained on. "
        f"{_SEEDED_GENERATOR}. If each rank has its own data, pass shard=False."
    )


def _choose_indices(source: DataSource) -> list[Any]:
    """Return a few indices that the dataset takes. Only a sampler of the user's own may use another kind of index."""
    if source.num_settled_batches(1) and (length := source.dataset_length()) and source.num_samples() == length:
        return sorted({number * length // _NUM_SAMPLES for number in range(_NUM_SAMPLES)})
    with log_and_ignore("run a copy of the sampler", Exception), ForkedRNG():
        return list(itertools.islice(itertools.chain.from_iterable(source.copy_sampler()), _NUM_SAMPLES))
    return []


def _read_summaries(source: DataSource, indices: list[Any], num_reads: int) -> list[Summary]:
    """Read the samples where the loop's batches are read, since a dataset may open files that a fork can't share."""
    shares = [Share(indices, first_place=0, sample_seed=0, share_seed=0)] * num_reads
    with log_and_ignore("read samples to compare", Exception):  # The loop will meet the error at its own step.
        if not source.num_workers:
            fetcher = Fetcher(source.dataset, summarize, source.takes_lists, source.may_draw)
            return list(map(fetcher.read, shares))
        settings = {"num_workers": 1, "persistent_workers": False, "pin_memory": False}
        generator = torch.Generator().manual_seed(0)
        data_loader = data_loader_for_shares(source, shares, collate_fn=summarize, generator=generator, **settings)
        with ForkedRNG(), torch.device("cpu"):
            iterator = iter(data_loader)
        try:
            return [next(iterator) for _ in shares]
        finally:
            stop_workers(data_loader, iterator, is_exhausted=False)
    return []


def summarize(samples: Any) -> Summary:
    """Leave out the fields of unknown kinds, whose pickles may differ even if they are equal."""
    summary: Summary = {}
    for path, leaf in pytree.flatten(samples, "", is_leaf=pytree.is_set):
        if isinstance(leaf, float) or ((is_array(leaf) or is_numpy_scalar(leaf)) and leaf.dtype.kind == "f"):
            values = leaf.reshape(-1)[:: max(leaf.size // _MAX_VALUES, 1)].tolist() if is_array(leaf) else [float(leaf)]
            summary[path] = _summarize_floats(torch.tensor(values, dtype=torch.float64, device="cpu"))
        elif isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and leaf.is_cpu and not leaf.is_nested:
            tensor = leaf.detach().as_subclass(torch.Tensor)
            is_float = tensor.is_floating_point()
            summary[path] = _summarize_floats(tensor) if is_float else zlib.crc32(as_pickle_buffer(tensor))
        elif isinstance(leaf, int | str | bytes | range) or is_numpy_scalar(leaf):
            summary[path] = zlib.crc32(ascii(leaf).encode())
        elif hasattr(leaf, "tobytes") and not (is_array(leaf) and leaf.dtype.hasobject):  # An array or an image.
            summary[path] = zlib.crc32(leaf.tobytes())
    return summary


def _summarize_floats(tensor: torch.Tensor) -> _Floats:
    values = tensor.flatten()[:: max(tensor.numel() // _MAX_VALUES, 1)].double().nan_to_num(0, 0, 0)
    terms = values * torch.arange(1, len(values) + 1, dtype=torch.float64, device="cpu").sin()
    return _Floats(terms.sum().item(), terms.norm().item())


def checksum(batch: Any) -> int:
    """Return a number for a batch's contents, which rounding on another machine will hardly change."""
    fields = summarize(batch).values()
    return derive_seed([f"{field.weighted_sum:.2e}" if isinstance(field, _Floats) else field for field in fields])


def _are_alike(first: int | _Floats | None, second: int | _Floats | None) -> bool:
    if isinstance(first, _Floats) and isinstance(second, _Floats):
        return math.isclose(first.weighted_sum, second.weighted_sum, abs_tol=_ROUNDING * first.magnitude)
    return first == second


def _varying_fields(reads: Sequence[Summary]) -> set[str]:
    first = reads[0]
    return {path for read in reads[1:] for path in read | first if not _are_alike(first.get(path), read.get(path))}


def _fields_that_differ(reads_by_rank: Sequence[list[Summary]]) -> set[str]:
    if not all(reads_by_rank):
        return set()
    return _varying_fields([reads[0] for reads in reads_by_rank]).difference(*map(_varying_fields, reads_by_rank))
