"""Data parallelism: every rank has a replica of the model, or a shard of it, and computes the whole batch's gradient.

`replicate` and `shard` enter a model in the `Registry`. To follow a gradient from there, read `backward_pass.py`.
"""

from .backward import backward
from .reduce_gradients import reduce_gradients
from .replicate import replicate
from .shard import shard

__all__ = ["backward", "reduce_gradients", "replicate", "shard"]
