"""Data parallelism: every rank has a replica of the model, and the replicas stay equal."""

from .backward import backward
from .reduce_gradients import reduce_gradients
from .replicate import replicate
from .shard import shard

__all__ = ["backward", "reduce_gradients", "replicate", "shard"]
