"""Why several ranks go wrong: replicas that drift apart, and ranks that all train on the same data."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from .._collectives.cargo import as_letter
from .places import tensors_in


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(as_letter(tensor.detach().cpu()))


def weight_checksums(models: Iterable[nn.Module]) -> dict[str, int]:
    named = [(f"{type(model).__name__}.{name}", p) for model in models for name, p in model.named_parameters()]
    return {name: checksum(p) for name, p in named if p.requires_grad and tensors_in(p)}


def compare(weights: Sequence[dict[str, int]], samples: Sequence[list[int]]) -> Iterator[str]:
    """Each argument has one entry a rank."""
    drifted = [name for name in weights[0] if len({own[name] for own in weights if name in own}) > 1]
    if drifted:
        cure = "Start with devshim.replicate(model), and call devshim.reduce_gradients(model) after backward()."
        yield f"The replicas have drifted apart: {drifted[0]} differs between ranks. {cure}"
    # Order is ignored only where well-split epochs can't give every rank the same few samples by chance.
    if samples[0] and len({tuple(sorted(own) if len(own) >= 32 else own) for own in samples}) == 1:
        cure = "Take batches from devshim.loader(DataLoader(...)), which gives each rank its share."
        yield f"All {len(samples)} ranks train on the same data, so they only repeat each other's work. {cure}"
