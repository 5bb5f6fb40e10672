"""Data parallelism: every rank has a replica of the model, and the replicas stay equal."""

from .reduce_gradients import reduce_gradients
from .replicate import replicate
from .shard import shard

__all__ = ["reduce_gradients", "replicate", "shard"]
