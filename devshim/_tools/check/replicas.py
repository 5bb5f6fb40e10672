"""Finds two faults of several ranks: replicas that drift apart, and ranks that all train on the same data."""

import zlib
from collections.abc import Sequence

import torch
from torch import nn

from ..._backends import Backend
from ..._utils.tensors import as_pickle_buffer
from .graph_counter import USER_GRAPHS
from .readable import is_readable

_MAX_SAMPLES = 1_000_000
# With fewer samples than this, a correct split could give every rank the same ones by chance, in another order.
_MIN_SAMPLES_TO_IGNORE_ORDER = 32


class ReplicaRecorder:
    """Records which models one rank trains, and on which samples."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._models: dict[nn.Module, None] = {}  # An ordered set.
        self.sample_checksums: list[int] = []

    def record(self, model: nn.Module, inputs: list[torch.Tensor]) -> None:
        self._models[model] = None
        if not model.training or len(self.sample_checksums) >= _MAX_SAMPLES:
            return
        with USER_GRAPHS.excluding(self._backend):
            for tensor in inputs:
                if tensor.ndim and not tensor.requires_grad:  # The others are activations, not data.
                    self.sample_checksums += [_checksum(sample) for sample in tensor.cpu()]

    def weight_checksums(self) -> dict[str, int]:
        return {
            f"{type(model).__name__}.{name}": _checksum(parameter)
            for model in self._models
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and is_readable(parameter)
        }


def find_drift(checksums_by_rank: Sequence[dict[str, int]]) -> list[str]:
    for name in checksums_by_rank[0]:
        if len({checksums[name] for checksums in checksums_by_rank if name in checksums}) > 1:
            return [
                f"The replicas have drifted apart: {name} differs between ranks. "
                "Start with devshim.replicate(model), and call devshim.backward(loss) in place of loss.backward()."
            ]
    return []


def find_same_data(checksums_by_rank: Sequence[list[int]]) -> list[str]:
    distinct_data = {
        tuple(sorted(checksums) if len(checksums) >= _MIN_SAMPLES_TO_IGNORE_ORDER else checksums)
        for checksums in checksums_by_rank
    }
    if not checksums_by_rank[0] or len(distinct_data) > 1:
        return []
    return [
        f"All {len(checksums_by_rank)} ranks train on the same data, so they only repeat each other's work. "
        "Take batches from devshim.loader(DataLoader(...)), which gives each rank its share."
    ]


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(as_pickle_buffer(tensor.detach().cpu()))
