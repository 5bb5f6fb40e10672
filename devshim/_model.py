"""Keeps a model's replicas equal: `replicate` and `reduce_gradients`."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ._agreement import Call
from ._collectives import cargo
from ._collectives.broadcast import broadcast_from
from ._collectives.gather import gather_tensors
from ._collectives.packet import Packet, Weight, as_real, checked_weight, describe_op, like, reduce_packets
from ._errors import one_of
from ._move import live_instances, to_device
from ._world import Session, current

Module = TypeVar("Module", bound=nn.Module)

_DENSE, _SPARSE = 1, 2
# From this size on, copying a gradient into a bucket costs more than a collective of its own, in place.
_OWN_BUCKET_BYTES = 1 << 21

_never_reduced = WeakIdKeyDictionary()
_seen_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def replicate(model: Module) -> Module:
    """Moves `model` to this rank's device, and gives it rank 0's parameters and buffers. Returns the same module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, or use broadcast().")
    session = current()
    if session.size == 1:
        return to_device(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy parameters with no values yet. Run one batch through it first.")
    details = tuple(cargo.describe(*pair) for pair in (*model.named_parameters(), *model.named_buffers()))
    session.link.meet(Call("replicate()", details))
    tensors = [*to_device(model).parameters(), *model.buffers()]
    for bucket in cargo.buckets(tensors):
        own = [tensors[index].data for index in bucket]
        received = broadcast_from(session, Call("replicate()"), own, 0)
        for index, value in zip(bucket if session.rank else [], received):
            with torch.no_grad():
                target = tensors[index]
                for dim in cargo.expanded_dimensions(target):
                    target, value = target.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
                target.copy_(value)
    _watch_optimizers()
    _never_reduced.update((parameter, True) for parameter in model.parameters())
    return model


def reduce_gradients(
    model: nn.Module | torch.Tensor | Iterable[torch.Tensor], op: str = "mean", *, weight: Weight = None
) -> None:
    """Replaces gradients by their mean or their sum over the ranks. Call it before unscaling and clipping.

    With a mean loss and its denominator as `weight`, the result is the gradient of the whole batch.
    A module's running statistics become their mean.
    """
    op = one_of(op, ("mean", "sum"), "op")
    weight = checked_weight(weight, op)
    session = current()
    if session.size == 1:
        if isinstance(weight, torch.Tensor) or weight == 0 or not isinstance(model, nn.Module):
            _zero_if_weightless(_parameters(model).values(), weight)
        return
    named, statistics = _parameters(model), _running_statistics(model)
    details = describe_op(op, weight), *(cargo.describe(*pair) for pair in (*named.items(), *statistics.items()))
    parameters = list(named.values())
    for parameter in parameters if _never_reduced else ():
        _never_reduced.pop(parameter, None)
    if isinstance(weight, torch.Tensor) and not cargo.stays_on_device(session, weight):
        weight = checked_weight(session.backend.download([weight])[0], op)

    sparse = [None if p.grad is None or not p.grad.is_sparse else p.grad for p in parameters]
    own = bytes(0 if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in parameters)
    # A small model's gradients go with the agreement, before it is known which of them exist on any rank.
    is_small = session.carrier.type == "cpu" and cargo.can_ride(session, sum(p.nbytes for p in parameters))
    early = [_dense_gradient(parameter) for parameter in parameters] if is_small else []
    averaged = [buffer.data for buffer in statistics.values() if buffer.is_floating_point()]
    counters = [buffer.data for buffer in statistics.values() if not buffer.is_floating_point()]
    jobs = [
        _Job(session, [tensors[index] for index in bucket], how, by)
        for tensors, how, by in ((early, op, weight), (averaged, "mean", None), (counters, "max", None))
        if tensors
        for bucket in cargo.buckets(tensors)
    ]
    note = own, weight if isinstance(weight, float) else None
    kinds, total = reduce_packets(session, Call("reduce_gradients()", details), jobs, note, _merged)
    for job in jobs:
        job.write_back()

    for index, parameter in enumerate(parameters):
        if kinds[index] & _DENSE and own[index] != _DENSE:
            parameter.grad = early[index] if is_small else _dense_gradient(parameter)
    if not is_small:
        _unshare_gradients(parameters)
        dense = [p.grad for p, kind in zip(parameters, kinds) if kind & _DENSE and p.grad is not None]
        share = 1.0 if op == "sum" else 1 / session.size if weight is None else None
        if isinstance(weight, float) and total is not None:
            share = weight and weight / total
        _reduce_dense(session, dense, op, weight, share)
    for parameter, gradient, kind in zip(parameters, sparse, kinds):
        if kind & _SPARSE:
            reduced = _reduce_sparse(session, parameter, gradient, op, weight)
            parameter.grad = parameter.grad.add_(reduced) if kind & _DENSE and parameter.grad is not None else reduced


class _Job(Packet):
    """Tensors that are reduced in place."""

    def __init__(self, session: Session, targets: list[torch.Tensor], op: str, weight: Weight) -> None:
        self._targets, carrier = targets, session.carrier
        self._is_direct = all(t.device == carrier and not (t.is_complex() or t.requires_grad) for t in targets)
        if not self._is_direct:  # a part of the model on the CPU shares its bucket's route
            targets = [as_real(tensor).to(carrier) for tensor in cargo.fetch(session, targets)]
        super().__init__(session, targets, op, weight)

    def write_back(self) -> None:
        results = self.results(weightless=0)
        if not self._is_direct:
            results = [like(result, target) for result, target in zip(results, self._targets)]
            results = cargo.deliver(self._session, results, [target.device for target in self._targets])
        with torch.no_grad():
            torch._foreach_copy_(self._targets, results)


def _parameters(model: Any) -> dict[str, torch.Tensor]:
    if isinstance(model, nn.Module):
        named: dict[str, torch.Tensor] = dict(model.named_parameters())
    else:
        listed = [model] if isinstance(model, torch.Tensor) or not isinstance(model, Iterable) else list(model)
        strays = [type(item).__name__ for item in listed if not isinstance(item, torch.Tensor)]
        if strays or not listed:
            received = f"a {strays[0]}" if strays else "nothing (a generator can be used only once)"
            raise TypeError(f"reduce_gradients() got {received}. Pass a module, or a list of its parameters.")
        named = {f"parameter {index}": item for index, item in enumerate(dict.fromkeys(listed))}
    return {name: item for name, item in named.items() if item.requires_grad or item.grad is not None}


def _running_statistics(model: Any) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}": buffer
        for path, module in (model.named_modules() if isinstance(model, nn.Module) else ())
        if module.training
        for name, buffer in module._buffers.items()
        if buffer is not None and name.startswith(("running_", "num_batches_tracked"))
    }


def _merged(notes: list[tuple[bytes, Any]]) -> tuple[bytes, float | None]:
    """Which kinds of gradient each parameter has on any rank, and the total weight if every host knows its own."""
    flags, weights = zip(*notes)
    kinds = functools.reduce(int.__or__, (int.from_bytes(own, "big") for own in flags)).to_bytes(len(flags[0]), "big")
    return kinds, None if None in weights else sum(weights)


def _reduce_dense(
    session: Session, gradients: list[torch.Tensor], op: str, weight: Weight, share: float | None
) -> None:
    """`share` is what this rank's gradients count for in the result, if the host knows that."""
    small: list[torch.Tensor] = []
    waits = []
    for gradient in gradients:
        is_own_bucket = gradient.nbytes >= _OWN_BUCKET_BYTES and gradient.dtype in (torch.float32, torch.float64)
        if share is None or not is_own_bucket or session.backend.lazy or gradient.device != session.carrier:
            small += _pieces(session, gradient)
            continue
        packed = gradient.detach().contiguous()
        wait = session.transport.start_sum((packed.mul_(share) if share else packed.zero_()).view(-1))
        if gradient.is_contiguous():
            waits.append(wait)
        else:  # at once, so that only one such copy is held
            wait()
            gradient.detach().copy_(packed)
    for bucket in cargo.buckets(small):
        job = _Job(session, [small[index] for index in bucket], op, weight)
        can_ride = job.flat.is_cpu and cargo.can_ride(session, job.flat.nbytes)
        if can_ride:
            reduce_packets(session, Call("reduce_gradients()"), [job], None, len)
        else:
            job.transmit()
        job.write_back()
    for wait in waits:
        wait()


def _unshare_gradients(parameters: list[torch.Tensor]) -> None:
    """One tensor that is the gradient of two parameters would be reduced twice."""
    owners: dict[int, torch.Tensor] = {}
    for parameter in parameters:
        if parameter.grad is not None and owners.setdefault(id(parameter.grad), parameter) is not parameter:
            parameter.grad = parameter.grad.clone()


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None or parameter.grad.is_sparse else parameter.grad


def _pieces(session: Session, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views that each fit a bucket. On a lazy device, writing to a view would copy the whole."""
    if gradient.nbytes <= cargo.BUCKET_BYTES or session.backend.lazy:
        return (gradient,)
    return tuple(gradient.detach().split(max(1, len(gradient) * cargo.BUCKET_BYTES // gradient.nbytes)))


def _reduce_sparse(
    session: Session, parameter: torch.Tensor, gradient: torch.Tensor | None, op: str, weight: Weight
) -> torch.Tensor:
    call = Call("reduce_gradients(), for a sparse gradient")
    share = 1.0 if weight is None else float(weight)
    dimensions, shares = zip(*session.link.share(call, (0 if gradient is None else gradient.sparse_dim(), share)))
    if gradient is None or not share:
        indices = torch.empty(0, max(dimensions), dtype=torch.int64, device=parameter.device)
        values = parameter.new_empty(0, *parameter.shape[max(dimensions) :])
    else:
        gradient = gradient.detach().coalesce()
        indices, values = gradient.indices().T, gradient.values() * (share / sum(shares) if op == "mean" else 1)
    (indices, values), _ = gather_tensors(session, call, [indices, values])
    return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()


def _zero_if_weightless(parameters: Iterable[torch.Tensor], weight: Weight) -> None:
    if not isinstance(weight, torch.Tensor) and weight != 0:
        return
    is_weightless = torch.as_tensor(weight == 0)
    for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
        values = gradient._values() if gradient.is_sparse else gradient
        values.masked_fill_(is_weightless.to(values.device), 0)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_warn_if_never_reduced)


def _warn_if_never_reduced(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if optimizer in _seen_optimizers:
        return
    stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if stepped:
        _seen_optimizers.add(optimizer)
    if any(parameter in _never_reduced for parameter in stepped) and current().size > 1 and not _ddp_exists():
        current().warn_once(
            "unreduced",
            f"{type(optimizer).__name__} is stepping a replicated model with gradients that were never reduced, so "
            "the replicas will drift apart. Call devshim.reduce_gradients(model) between backward() and step().",
        )


def _ddp_exists() -> bool:
    # DDP reduces in hooks that leave no mark on the parameters.
    return bool(live_instances(nn.parallel.DistributedDataParallel))
