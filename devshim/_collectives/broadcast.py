"""`broadcast`."""

import io
import pickle
from typing import Any, NamedTuple, TypeVar

import torch

from .._agreement import Call
from .._errors import whole_number
from .._pickling import Pickler, explained, loads_with
from .._world import Session, current
from . import cargo

T = TypeVar("T")


def broadcast(value: T, src: int = 0) -> T:
    """Rank `src`'s value, any picklable nest, on every rank. The others may pass None.

    What was on that rank's device arrives on each rank's own.
    """
    session = current()
    src = whole_number(src, "src", 0, session.size - 1)
    return broadcast_from(session, Call("broadcast()", (f"src={src}",)), value, src)


class _Label(NamedTuple):
    """A tensor that travels beside the pickle, through the transport, unless `data` holds it."""

    shape: torch.Size
    dtype: torch.dtype
    on_device: bool
    is_parameter: bool
    requires_grad: bool
    data: torch.Tensor | None


class _Separator(Pickler):
    """Pickles all but the tensors."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, same_program=True)
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) not in (torch.Tensor, torch.nn.Parameter) or obj.is_meta or obj.is_quantized:
            return None
        return self.tensors.setdefault(id(obj), (len(self.tensors), obj))[0]


def broadcast_from(session: Session, call: Call, value: T, source: int) -> T:
    if session.size == 1:
        return value
    is_source = session.rank == source
    letter, tensors = _take_apart(session, value) if is_source else (None, [])
    skeleton, pickled_labels = session.link.tell(call, letter, source)
    labels: list[_Label] = pickle.loads(pickled_labels)
    sent = [index for index, label in enumerate(labels) if label.data is None]
    blanks = [torch.empty(labels[index].shape, dtype=labels[index].dtype, device="meta") for index in sent]
    arrived: list[Any] = [label.data for label in labels]
    for bucket in cargo.buckets(blanks):
        sizes = [blanks[place].numel() for place in bucket]
        if is_source:
            ready = cargo.fetch(session, [tensors[sent[place]] for place in bucket])
            flat = torch.cat([tensor.reshape(-1).to(session.carrier) for tensor in ready])
        else:
            flat = torch.empty(sum(sizes), dtype=blanks[bucket[0]].dtype, device=session.carrier)
        flat = session.transport.broadcast(flat, source)
        for place, piece in zip([] if is_source else bucket, flat.split_with_sizes(sizes)):
            arrived[sent[place]] = piece.view(blanks[place].shape).clone()
    if is_source:
        return value

    for index, label in enumerate(labels):
        tensor = arrived[index].to(session.device) if label.on_device else arrived[index]
        kind = torch.nn.Parameter if label.is_parameter else torch.Tensor.requires_grad_
        arrived[index] = kind(tensor, label.requires_grad)
    return loads_with(skeleton, arrived)  # type: ignore[no-any-return]


def _take_apart(session: Session, value: Any) -> tuple[tuple[bytes, bytes], list[torch.Tensor]]:
    skeleton, labels = io.BytesIO(), io.BytesIO()
    separator = _Separator(skeleton)
    with explained("value"):
        separator.dump(value)
    tensors = [tensor for _, tensor in separator.tensors.values()]
    on_host = [tensor for tensor in tensors if not cargo.stays_on_device(session, tensor)]
    ride = cargo.can_ride(session, sum(tensor.numel() * tensor.element_size() for tensor in on_host))
    odd = [tensor for tensor in tensors if tensor.layout is not torch.strided or not tensor.numel()]
    riders = [*odd, *on_host] if ride else odd
    # A view is copied, or its whole storage would go along.
    copies = [data.clone() for data in session.backend.download(riders)]
    data = dict(zip(map(id, riders), copies))
    Pickler(labels, same_program=True).dump(
        [
            _Label(
                t.shape,
                t.dtype,
                not t.is_cpu,
                type(t) is not torch.Tensor,
                t.is_leaf and t.requires_grad,
                data.get(id(t)),
            )
            for t in tensors
        ]
    )
    return (skeleton.getvalue(), labels.getvalue()), tensors
