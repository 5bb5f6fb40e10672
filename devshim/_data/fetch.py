"""Reads one batch of a dataset with indices, under a seed of its own, in this process or in a DataLoader's worker."""

from typing import Any

from .._runtime.hooks import TOOL_HOOKS
from .._utils.rng import seed_cpu_generators


def fetch_samples(data_loader: Any, indices: list[Any]) -> Any:
    """Read what `collate_fn` gets, as the DataLoader itself would."""
    dataset = data_loader.dataset
    if data_loader.batch_sampler is None:  # With `batch_size=None`, the dataset gets all the indices at once.
        return dataset[indices]
    if TOOL_HOOKS.read_samples:
        return TOOL_HOOKS.read_samples(dataset, indices)
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def sampler_attribute(data_loader: Any) -> str:
    """Return the name of the DataLoader's attribute that yields each batch's indices."""
    return "sampler" if data_loader.batch_sampler is None else "batch_sampler"


class IndicesThatSeed:
    """Unpickles as a plain list of indices, and seeds the process that unpickles it.

    The DataLoader pickles each batch's indices to send them to a worker. So whichever worker gets the batch is seeded
    just before it reads it, and the user's dataset needs no wrapper.
    """

    def __init__(self, indices: list[Any], seed: int) -> None:
        self._indices = indices
        self._seed = seed

    def __reduce__(self) -> Any:
        return _seed_and_return, (self._seed, self._indices)


def _seed_and_return(seed: int, indices: list[Any]) -> list[Any]:
    seed_cpu_generators(seed)
    return indices
