"""What `loader` was given: which kind of data it is, and how it is batched."""

import copy
import math
import operator
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from .._runtime.hooks import TOOL_HOOKS
from .._utils import compat, pytree
from .._utils.rng import derive_seed
from .generators import is_generator
from .plan import TooFewSamples
from .workers import settings_for_spawned_workers

# Reading a sample from one of these runs none of the user's code.
_IN_MEMORY_DATASETS = (TensorDataset, torch.Tensor, list, tuple, range)
# These settle their order when they are asked for the first index. So does a `RandomSampler` with no generator.
_SETTLED_SAMPLERS = (DistributedSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler, range)
# How far inside the data a stream is looked for, as in DataLoader(ChainDataset([Wrapper(stream)])).
_MAX_WRAPPERS = 5


class FixedBatching(NamedTuple):
    """The settings of torch's own `BatchSampler`, whose batches can be cut anew for any world size."""

    sampler: Any
    batch_size: int
    drop_last: bool


class DataSource:
    """The user's data, inspected but never changed. It is of one of three kinds:

    - `is_indexed`: a DataLoader over a dataset with indices. Each rank can read just its own samples.
    - `is_sample_stream`: a DataLoader over an `IterableDataset`. Samples can be split before they are collated.
    - Neither: any other iterable, or a DataLoader subclass with its own `__iter__`. It yields collated batches.

    The first arguments are those of `loader`. With `subclass_as_stream`, no DataLoader subclass is taken apart.
    """

    def __init__(self, data: Any, per_rank: bool, shard: bool | None, subclass_as_stream: bool = False) -> None:
        self.data = data
        self.per_rank = per_rank
        self._shard = shard
        self.is_data_loader = isinstance(data, DataLoader)
        self.dataset: Any = data.dataset if self.is_data_loader else data
        self.samplers = _find_samplers(data) if self.is_data_loader else []  # The outermost comes first.
        self.is_iterator = isinstance(data, Iterator)

        is_plain = type(data) is DataLoader or (not subclass_as_stream and compat.iterates_like_data_loader(data))
        makes_batches = is_plain and (data.batch_sampler is not None or isinstance(data.sampler, BatchSampler))
        self.reads_iterable_dataset = is_plain and isinstance(self.dataset, IterableDataset)
        self.is_sample_stream = makes_batches and self.reads_iterable_dataset
        self.is_indexed = makes_batches and not self.is_sample_stream
        self.takes_lists = self.is_indexed and data.batch_sampler is None  # The dataset gets a batch's indices at once.
        self.fixed_batching: FixedBatching | None = None
        if self.samplers and type(outermost := self.samplers[0]) is BatchSampler:
            self.fixed_batching = FixedBatching(outermost.sampler, outermost.batch_size, outermost.drop_last)

        self.has_distributed_sampler = any(isinstance(sampler, DistributedSampler) for sampler in self.samplers)
        if shard and self.has_distributed_sampler:
            raise ValueError("shard=True would split what a DistributedSampler has split. Leave out one of them.")
        # Whether devshim splits each batch over the ranks.
        self.is_split = (self.is_indexed and not self.has_distributed_sampler) if shard is None else shard

        self.num_workers: int = data.num_workers if self.is_data_loader else 0
        self.prefetch_steps: int = self.num_workers * data.prefetch_factor if self.num_workers else 0
        self.may_draw = not (self.is_data_loader and data.collate_fn is default_collate and _is_in_memory(self.dataset))

        candidates = self.samplers if self.is_indexed else [*self.samplers, self.dataset]
        self.set_epoch_targets = [candidate for candidate in candidates if hasattr(candidate, "set_epoch")]
        named = (getattr(owner, "generator", None) for owner in [data, *self.samplers])
        self.torch_generators = _distinct(each for each in named if isinstance(each, torch.Generator))
        held = (value for owner in candidates for value in getattr(owner, "__dict__", {}).values())
        self.generators = _distinct([*self.torch_generators, *filter(is_generator, held)])
        self._settings = [self.is_indexed, self.is_sample_stream, *self.samplers, *(self.fixed_batching or ())]
        self._settings += self.generators
        if self.is_data_loader:
            self._settings += [value for name, value in vars(data).items() if not name.startswith("_")]

    def has_settings_of(self, other: "DataSource") -> bool:
        """Whether nothing has been assigned to the DataLoader or its samplers since `other` was made."""
        theirs = other._settings  # noqa: SLF001
        return len(self._settings) == len(theirs) and all(map(operator.is_, self._settings, theirs))

    def check_world_size(self, world_size: int) -> None:
        """Refuse data that can't be read correctly on this many ranks."""
        if world_size > 1 and self._shard is None and not self._is_clear_whether_to_split():
            raise ValueError(
                f"devshim can't tell whether this {type(self.data).__name__} gives all {world_size} ranks the same "
                "batches. Pass shard=True to split each batch among them, or shard=False if each has its own data."
            )
        if world_size > 1 and not getattr(self.data, "in_order", True):
            raise ValueError("in_order=False would give the ranks parts of different batches. Leave it out.")
        if not self.is_split or world_size == 1:
            return
        num_samples = self.num_samples()
        if num_samples is not None and num_samples < world_size:
            raise TooFewSamples(num_samples, world_size).as_value_error()
        if self.fixed_batching and self.global_batch_size(world_size) < world_size:
            raise ValueError(
                f"batch_size is {self.global_batch_size(world_size)}, which is the whole step's batch, and there are "
                f"{world_size} ranks. Use a batch_size of at least {world_size}, or pass per_rank=True."
            )

    def _is_clear_whether_to_split(self) -> bool:
        if self.has_distributed_sampler:  # One that was made before the ranks started gives each of them all the data.
            return all(getattr(sampler, "num_replicas", None) != 1 for sampler in self.samplers)
        may_split_itself = any(getattr(sampler, "num_replicas", 1) not in (1, None) for sampler in self.samplers)
        return self.is_indexed and not may_split_itself

    def describe(self) -> tuple[str, ...]:
        """Return the lines in `Call.details` on which ranks that split this data must agree."""
        settings = f"per_rank={self.per_rank}"
        if batching := self.fixed_batching:
            settings = f"batch_size={batching.batch_size}, drop_last={batching.drop_last}, {settings}"
        return f"dataset: {_describe_dataset(self.dataset)}", settings

    def streams(self) -> list[Any]:
        """Return the data, and the iterables that it wraps. A dataset with indices has no position of its own."""
        found = {id(self.data): self.data}
        level = [] if self.is_indexed else [self.data]
        for _ in range(_MAX_WRAPPERS):
            level = [inner for outer in level for inner in _wrapped_iterables(outer) if id(inner) not in found]
            found |= {id(inner): inner for inner in level}
        return list(found.values())

    def pins_each_batch_anew(self) -> bool:
        """Whether every batch comes from a worker through the DataLoader's pinning thread, and so is new memory."""
        if not (self.num_workers and self.data.pin_memory):
            return False
        return self.is_indexed or (self.is_sample_stream and not self.is_split)

    def dataset_length(self) -> int | None:
        return _len_or_none(self.dataset)

    def num_batches(self) -> int | None:
        """Return the number of batches that the data says it has, before any are split or joined."""
        if self.is_sample_stream:
            # Asking the DataLoader would make it warn if its workers then gave more.
            return self.num_steps_if_fixed_size(1)
        return _len_or_none(self.data)

    def num_samples(self) -> int | None:
        """Return the number of samples in a sweep, if that is known without reading it."""
        if self.fixed_batching and not isinstance(self.dataset, IterableDataset):
            return _len_or_none(self.fixed_batching.sampler)
        if self.fixed_batching or self.is_indexed:
            return _len_or_none(self.dataset)
        return None

    def global_batch_size(self, num_shards: int) -> int:
        assert self.fixed_batching is not None
        batch_size = self.fixed_batching.batch_size
        return batch_size * num_shards if self.per_rank else batch_size

    def min_step_size(self, num_shards: int) -> int:
        """Return the fewest samples that make a step. A tool can have one rank take the steps of several."""
        has_room = self.fixed_batching is not None and self.fixed_batching.batch_size >= TOOL_HOOKS.min_batch_size
        would_join = self.is_split and self.is_indexed and has_room
        return TOOL_HOOKS.min_batch_size if num_shards == 1 and would_join else num_shards

    def num_steps_if_fixed_size(self, num_shards: int, skip_samples: int = 0) -> int | None:
        """Return the number of steps in a sweep, if that follows from the batch size and the number of samples."""
        num_samples = self.num_samples()
        if self.fixed_batching is None or num_samples is None:
            return None
        full_steps, remainder = divmod(num_samples - skip_samples, self.global_batch_size(num_shards))
        # A remainder with fewer samples than ranks joins the step before it.
        has_short_step = remainder >= self.min_step_size(num_shards) and not self.fixed_batching.drop_last
        return full_steps + 1 if has_short_step else full_steps

    def num_settled_batches(self, num_shards: int) -> float:
        """Return how many batches the sampler gives, once it has given one, without drawing or being steered."""
        sampler = self.fixed_batching.sampler if self.fixed_batching else None
        if type(sampler) in _SETTLED_SAMPLERS or (type(sampler) is RandomSampler and sampler.generator is None):
            return math.inf
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) <= len(sampler.data_source):
            return len(sampler) // self.global_batch_size(num_shards)  # It draws once more when it runs out.
        return 0

    def copy_sampler(self) -> Any:
        """Return a copy of the outermost sampler that can be run without changing the original."""
        held = (value for sampler in self.samplers for value in getattr(sampler, "__dict__", {}).values())
        datasets = [self.dataset, *(value for value in held if isinstance(value, Dataset))]
        return copy.deepcopy(self.samplers[0], {id(dataset): dataset for dataset in datasets})

    def copy_data_loader(self, **settings: Any) -> Any:
        """Return a copy of the user's DataLoader with other settings."""
        data_loader = copy.copy(self.data)
        vars(data_loader).update(settings)  # Its own `__setattr__` refuses these.
        vars(data_loader).update(settings_for_spawned_workers(data_loader))
        compat.forget_persistent_iterator(data_loader)
        return data_loader


def _find_samplers(data_loader: Any) -> list[Any]:
    """Return the DataLoader's batch sampler, the sampler inside that, and so on."""
    samplers: list[Any] = []
    sampler = data_loader.sampler if data_loader.batch_sampler is None else data_loader.batch_sampler
    while sampler is not None and not any(sampler is outer for outer in samplers):
        samplers.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return samplers


def _wrapped_iterables(outer: Any) -> list[Any]:
    inner = outer if isinstance(outer, list | tuple) else getattr(outer, "__dict__", {}).values()
    return [each for each in inner if isinstance(each, Iterable) and not isinstance(each, str | torch.Tensor)]


def _distinct(objects: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in objects}.values())


def _len_or_none(obj: object) -> int | None:
    try:
        return len(obj) if isinstance(obj, Sized) else None
    except (TypeError, NotImplementedError):  # It wraps something that has no length.
        return None


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) in _IN_MEMORY_DATASETS


def _describe_dataset(dataset: Any) -> str:
    if isinstance(dataset, Subset):
        return f"a Subset of {_describe_indices(dataset.indices)} of {_describe_dataset(dataset.dataset)}"
    if isinstance(dataset, ConcatDataset):
        return " + ".join(map(_describe_dataset, dataset.datasets))
    length = _len_or_none(dataset)
    return "a stream" if length is None else f"length {length}"


def _describe_indices(indices: Any) -> str:
    """Give their number, the first few and a hash, so that a `random_split` that differs between ranks shows."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    keys: tuple[Any, ...]
    try:
        keys = tuple(map(operator.index, indices))
        digest = hash(keys)
    except TypeError:  # They may be strings, whose `hash()` differs between processes.
        keys = tuple(key for key in pytree.leaves(list(indices)) if isinstance(key, str | int))
        digest = derive_seed(keys)
    return f"{len(indices)} ({list(keys[:3])}..., #{digest % 16**8:08x})"
