"""Warns if the ranks that split one dataset don't hold the same data and the same sampler.

Lengths and `Subset` indices are compared exactly, in `DataSource.describe`. This module looks at what only reading
shows. Each rank reads the same few samples under the same seed, several times. A field that changes from one read to
the next comes from a generator of the dataset's own, and says nothing about the data.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._runtime import Call
from .._runtime.control import ControlChannel
from .._utils import pytree
from .._utils.arrays import is_array, is_numpy_scalar
from .._utils.log import log_and_ignore
from .._utils.rng import ForkedRNG
from .._utils.tensors import as_pickle_buffer
from .fetch import IndicesThatSeed, fetch_samples, sampler_attribute
from .iteration import stop_workers
from .order import SweepOrder
from .plan import SweepPlan
from .source import DataSource

# A coin flip of the dataset's own can look like fixed data in two reads. Before a warning, it gets this many more.
_READS_TO_CONFIRM = 12
_CALL = Call("the loader's comparison of the ranks' data")

# A checksum for each field of some samples, by its path.
Checksums = dict[str, int]

_DIFFERENT_DATA = (
    "The ranks hold different data: {what} is not the same on all of them. devshim shares out the samples of one "
    "dataset, so some are now read twice and others never, and validation samples may be trained on. torch's "
    "generator differs between ranks, so give a random split a seeded one: "
    "torch.randperm(n, generator=torch.Generator().manual_seed(0)). If each rank has its own data, pass shard=False."
)
_SAME_DRAWS = (
    "The dataset draws from a generator of its own, which is in the same state on every rank, so all ranks get the "
    "same random numbers. Draw from torch, numpy.random or random, which devshim seeds for each batch, or seed "
    "the dataset's generator with devshim.rank()."
)
_DIFFERENT_SAMPLERS = (
    "The ranks' samplers give different indices. Only rank 0's sampler is used, and its batches are split again, so "
    "part of the data is never read. If the sampler already takes this rank's share, pass shard=False. Otherwise "
    "give it the same indices on every rank, with a seeded generator for any random split."
)


def check_same_data_and_sampler(
    source: DataSource, plan: SweepPlan, channel: ControlChannel, first_batch: list[Any], warn: Callable[[str], None]
) -> None:
    """Compare the ranks at a loader's first step. `first_batch` holds that step's indices, on rank 0."""
    first_batch = channel.broadcast(_CALL, first_batch)
    has_other_sampler = channel.rank != 0 and _has_other_sampler(source, plan, first_batch)
    indices = [first_batch[0], first_batch[-1]]
    results = channel.all_gather(_CALL, (has_other_sampler, _read_checksums(source, plan, indices, num_reads=2)))
    other_samplers, reads_by_rank = zip(*results)
    if any(other_samplers):
        warn(_DIFFERENT_SAMPLERS)
    if _random_fields(reads_by_rank) and all(reads == reads_by_rank[0] for reads in reads_by_rank):
        warn(_SAME_DRAWS)
    elif _fields_that_differ(reads_by_rank):
        more_reads = channel.all_gather(_CALL, _read_checksums(source, plan, indices, _READS_TO_CONFIRM))
        if _fields_that_differ([first + more for first, more in zip(reads_by_rank, more_reads)]):
            warn(_DIFFERENT_DATA.format(what=f"sample {indices[0]!r} or {indices[-1]!r}"))


def check_same_stream(
    source: DataSource, channel: ControlChannel, first_batch: Any, warn: Callable[[str], None]
) -> None:
    """Compare a split stream's first batch. It can't be read twice, so any one equal field counts as agreement."""
    reads_by_rank = channel.all_gather(_CALL, [checksum_fields(first_batch)])
    different = _fields_that_differ(reads_by_rank)
    if different and (isinstance(source.data, Sequence) or len(different) == len(reads_by_rank[0][0])):
        warn(_DIFFERENT_DATA.format(what="the first batch"))


def _has_other_sampler(source: DataSource, plan: SweepPlan, first_batch: list[Any]) -> bool:
    """Whether this rank's sampler, which is otherwise unused, takes other samples than rank 0's."""
    num_samples = source.num_samples() if source.fixed_batching else None
    takes_all_samples = num_samples is not None and num_samples == source.dataset_length()
    if takes_all_samples or not source.has_custom_sampler:
        return False
    with log_and_ignore("run this rank's sampler", Exception):
        first, second = (next(SweepOrder(source).steps(plan)).global_batch() for _ in range(2))
        if first == second:
            return first != first_batch
        # It shuffles with a generator of its own, so only its length can show that it takes a share.
        length = source.dataset_length()
        is_share = num_samples is not None and length is not None and abs(num_samples - length / plan.num_shards) < 1
        return is_share and _all_indices(source) == _all_indices(source) and first_batch[0] not in _all_indices(source)
    return False


def _all_indices(source: DataSource) -> set[Any]:
    assert source.fixed_batching is not None
    with ForkedRNG():
        return set(source.fixed_batching.sampler)


def _read_checksums(source: DataSource, plan: SweepPlan, indices: list[Any], num_reads: int) -> list[Checksums]:
    """Read the samples where the loop's batches are read, since a dataset may open files that a fork can't share."""
    seed = plan.order_seed()
    reads = []
    with log_and_ignore("read samples to compare", Exception):  # The loop will meet the error at its own step.
        if not source.num_workers:
            for _ in range(num_reads):
                with ForkedRNG(seed):
                    reads.append(checksum_fields(fetch_samples(source.data, indices)))
            return reads
        data_loader = source.copy_data_loader(
            **{sampler_attribute(source.data): [IndicesThatSeed(indices, seed)] * num_reads},
            collate_fn=checksum_fields,
            num_workers=1,
            persistent_workers=False,
            pin_memory=False,
            generator=plan.worker_generator(),
        )
        with ForkedRNG(), torch.device("cpu"):
            iterator = iter(data_loader)
        try:
            return [next(iterator) for _ in range(num_reads)]
        finally:
            stop_workers(data_loader, iterator, is_exhausted=False)
    return []


def checksum_fields(samples: Any) -> Checksums:
    """Leave out the fields of unknown kinds, whose pickles may differ even if they are equal."""
    checksums = {}
    for path, leaf in pytree.flatten(samples, is_leaf=pytree.is_set):
        if type(leaf) is torch.Tensor and leaf.layout is torch.strided and leaf.is_cpu:
            checksums[path] = zlib.crc32(as_pickle_buffer(leaf.detach()))
        elif isinstance(leaf, int | float | str | bytes) or is_numpy_scalar(leaf):
            checksums[path] = zlib.crc32(ascii(leaf).encode())
        elif hasattr(leaf, "tobytes") and not (is_array(leaf) and leaf.dtype.hasobject):  # An array or an image.
            checksums[path] = zlib.crc32(leaf.tobytes())
    return checksums


def _random_fields(reads_by_rank: Sequence[list[Checksums]]) -> set[str]:
    return {
        path
        for reads in reads_by_rank
        for read in reads[1:]
        for path in read.keys() | reads[0].keys()
        if read.get(path) != reads[0].get(path)
    }


def _fields_that_differ(reads_by_rank: Sequence[list[Checksums]]) -> set[str]:
    if not all(reads_by_rank):
        return set()
    first_reads = [reads[0] for reads in reads_by_rank]
    return _random_fields([first_reads]) - _random_fields(reads_by_rank)
