"""The arithmetic of a reduction over tensors: one flat buffer for each dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _tree
from .._agreement import Call
from .._backends.protocol import FOLDS
from .._pickling import tensor_from
from .._world import Session
from . import cargo

Weight = float | torch.Tensor | None


def checked_weight(weight: Any, op: str) -> Weight:
    """A number, or a 0-d tensor that stays on its device."""
    if weight is None:
        return None
    if op != "mean":
        raise ValueError(f"weight= makes a weighted mean, but op is {op!r}. Leave out one of them.")
    is_many = (isinstance(weight, torch.Tensor) or _tree.is_array(weight)) and math.prod(weight.shape) != 1
    if is_many or not hasattr(weight, "__float__"):
        received = f"has shape {tuple(weight.shape)}" if is_many else f"is {weight!r}"
        raise TypeError(f"weight {received}. Pass one number, such as len(y) or mask.sum().")
    if isinstance(weight, torch.Tensor) and not weight.is_cpu:
        return weight.detach().reshape(())
    number = float(weight.item() if hasattr(weight, "item") else weight)
    if not 0 <= number < math.inf:
        raise ValueError(f"weight is {number}. Pass a finite number that is not negative.")
    return number


def describe_op(op: str, weight: Weight) -> str:
    return f"op={op!r}, {'no' if weight is None else 'with a'} weight"


def working_dtype(session: Session, tensor: torch.Tensor, op: str) -> torch.dtype:
    if tensor.is_floating_point():
        return torch.float64 if tensor.dtype is torch.float64 else torch.float32
    if op != "mean":
        return torch.int64
    return torch.float64 if tensor.is_cpu else session.backend.widest_float


class Packet:
    """Real tensors of one working dtype, from `cargo.fetch`, as one buffer to sum, multiply or compare."""

    def __init__(self, session: Session, tensors: Sequence[torch.Tensor], op: str, weight: Weight = None) -> None:
        self._session, self._is_mean, self._is_weighted = session, op == "mean", weight is not None
        self._shapes = [tensor.shape for tensor in tensors]
        self.op = "sum" if self._is_mean else op
        dtype = working_dtype(session, tensors[0], op)
        place = tensors[0].device if tensors[0].is_cpu or session.size == 1 else session.carrier
        pieces = [
            t.flatten() if t.dtype is dtype and t.device == place else t.flatten().to(place, dtype) for t in tensors
        ]
        if weight is not None:
            pieces.append(pieces[0].new_ones(1))  # becomes the total weight
        self.flat = torch.cat(pieces)
        if isinstance(weight, torch.Tensor):
            weight = weight.to(place).to(dtype)
            self.flat.mul_(weight).masked_fill_(weight == 0, 0)
        elif weight == 0:
            self.flat.zero_()
        elif weight is not None:
            self.flat.mul_(weight)

    def transmit(self) -> None:
        """Reduces through the transport. The ranks must have agreed."""
        flat, transport = self.flat, self._session.transport
        if not len(flat):
            return
        if self.op in ("min", "max") and flat.is_floating_point():
            # Neither gloo, NCCL nor XLA is sure to keep a NaN here, so a flag for each value goes along.
            flags = flat.isnan().to(flat.dtype) * (1 if self.op == "max" else -1)
            values, flags = transport.all_reduce(torch.cat([flat, flags]), self.op).chunk(2)
            self.flat = values.masked_fill(flags != 0, math.nan)
        else:
            self.flat = transport.all_reduce(flat, self.op)

    def results(self, weightless: float = math.nan) -> list[torch.Tensor]:
        """The reduced tensors, in the working dtype. `weightless` (NaN or 0) is the mean if all weights are 0."""
        flat = self.flat
        if self._is_weighted:
            total = flat[-1].clone() if weightless else flat[-1].clamp(min=torch.finfo(flat.dtype).tiny)
            flat = flat.div_(total)[:-1]
        elif self._is_mean:
            flat = flat.div_(self._session.size)
        pieces = flat.split_with_sizes([shape.numel() for shape in self._shapes])
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in zip(pieces, self._shapes)]


def reduce_packets(
    session: Session, call: Call, packets: Sequence[Packet], note: Any, merge: Callable[[list[Any]], Any]
) -> Any:
    """Agrees on `call` and reduces each packet. Returns `merge` of every rank's `note`."""
    if session.size == 1:
        return merge([note])
    on_host = [packet for packet in packets if packet.flat.is_cpu]
    riders = on_host if cargo.can_ride(session, sum(packet.flat.nbytes for packet in on_host)) else []

    def combine(letters: list[tuple[Any, list[Any]]]) -> tuple[Any, list[Any]]:
        notes, loads = zip(*letters)
        folded = []
        for packet, memories in zip(riders, zip(*loads)):
            first, *others = (tensor_from(memory, packet.flat.dtype) for memory in memories)
            fold = functools.partial(FOLDS[packet.op], out=first)
            for other in others:
                fold(first, other)
            folded.append(memories[0])
        return merge(list(notes)), folded

    merged, folded = session.link.fold(call, (note, [cargo.as_letter(packet.flat) for packet in riders]), combine)
    for packet, memory in zip(riders, folded):
        packet.flat = tensor_from(memory, packet.flat.dtype)
    for packet in packets:
        if packet not in riders:
            packet.transmit()
    return merged


def reduce_tensors(
    session: Session,
    call: Call,
    tensors: Sequence[torch.Tensor],
    op: str,
    weight: Weight = None,
    note: Any = None,
    merge: Callable[[list[Any]], Any] = len,
) -> tuple[list[torch.Tensor], Any]:
    """New tensors on the same devices, and the merged notes."""
    ready = [as_real(tensor) for tensor in cargo.fetch(session, tensors)]
    groups = cargo.grouped([(working_dtype(session, tensor, op), tensor.is_cpu) for tensor in ready]).values()
    packets = [Packet(session, [ready[index] for index in group], op, weight) for group in groups]
    merged = reduce_packets(session, call, packets, note, merge)
    for group, packet in zip(groups, packets):
        for index, result in zip(group, packet.results()):
            original = tensors[index]
            keeps_dtype = original.is_floating_point() or op in ("min", "max")
            # A copy, so that each result owns its memory and no longer holds the whole buffer.
            ready[index] = (
                like(result, original)
                if original.is_complex()
                else result.to(original.dtype if keeps_dtype else result.dtype, copy=True)
            )
    return cargo.deliver(session, ready, [tensor.device for tensor in tensors]), merged


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def like(real: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Undoes `as_real` and the working dtype."""
    return (torch.complex(real[..., 0], real[..., 1]) if original.is_complex() else real).to(original.dtype)
