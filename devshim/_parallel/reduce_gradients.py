"""`reduce_gradients`, for gradients that didn't come from `backward`."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._ops import staging
from .._ops.weights import Weight, apply_weight, check_weight, describe_op
from .._runtime import Call, RankContext, current_context
from .._runtime.exclusive import collective
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.training_calls import note_reduction
from .._utils import compat
from .._utils.arguments import check_choice
from .._utils.errors import DevshimError
from .._utils.tensors import expanded_dimensions
from .agreement import Offer
from .batch_weights import batch_details
from .buffers import BufferSync
from .drift import DriftSchedule, check_for_drift, warn_about_learning_rates
from .optimizers import Optimizers, watch_optimizers
from .reducer import GradientReducer
from .registry import Registry
from .repeated_sum import RepeatedSumGuard

_NAME = "reduce_gradients()"


@collective
def reduce_gradients(
    model: nn.Module | torch.Tensor | Iterable[torch.Tensor], op: str = "mean", *, weight: Weight = None
) -> None:
    """Replace each gradient by its mean or its sum over the ranks. All ranks must call this.

    It is for gradients that didn't come from `devshim.backward`. Call it after `loss.backward()`, and before
    unscaling, clipping and `optimizer.step()`. To accumulate gradients, call it once, after the last micro-batch.

    A gradient that some ranks lack counts as zero there, and one that all lack stays None. Sparse gradients work. A
    module's running means and variances are averaged, and its other buffers get rank 0's values.

    Args:
        model: A module, a parameter, or an iterable of parameters.
        op: "mean" or "sum", as the loss combines its samples.
        weight: The denominator of this rank's mean loss: its number of samples, or of tokens that are not ignored.
            With it, the result is the gradient of the whole batch, even if the ranks have unequal parts of it. It is
            a number or a 0-d tensor. A rank with weight 0 adds nothing. If all weights are 0, the gradients are zero.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> x = devshim.to_device(torch.randn(8, 4))
        >>> model(x).mean().backward()
        >>> devshim.reduce_gradients(model, weight=len(x))
    """
    op = check_choice(op, ("mean", "sum"), "op")
    weight = check_weight(weight, op)
    note_reduction()
    if TOOL_HOOKS.on_reduction:
        TOOL_HOOKS.on_reduction("reduce_gradients", op, weight)
    context = current_context()
    if context.world_size == 1:
        _reduce_on_one_rank(model, weight)
    else:
        _reduce_on_ranks(context, model, op, weight)


def _reduce_on_ranks(context: RankContext, model: Any, op: str, weight: Weight) -> None:
    named = _named_parameters(model)
    parameters = list(named.values())
    descriptions = [staging.describe_tensor(name, parameter) for name, parameter in named.items()]
    call = Call(_NAME, (describe_op(op, weight), *descriptions, *batch_details(context)))
    _refuse_deferred(context.state(Registry), parameters)
    if isinstance(weight, torch.Tensor) and not staging.stays_on_device(context, weight):
        weight = check_weight(context.backend.download([weight])[0], op)
    weight = 1.0 if weight is None else weight

    watch_optimizers()
    optimizers, schedule = context.state(Optimizers), context.state(DriftSchedule)
    is_check_step = schedule.is_next_a_check()
    buffers = BufferSync(context, enumerate(model.modules()) if isinstance(model, nn.Module) else ())
    grads = {index: parameter.grad for index, parameter in enumerate(parameters) if parameter.grad is not None}
    offer = Offer.of_gradients(grads)._replace(
        weight=weight if isinstance(weight, float) else None,
        buffers_signature=buffers.signature(),
        learning_rates=optimizers.learning_rates(read_devices=is_check_step),
    )
    reducer = GradientReducer(context, call, op, weight, offer, parameters.__getitem__)
    writable = _writable_gradients(grads)
    for index, grad in grads.items():
        reducer.add(index, grad.detach(), may_overwrite=index in writable)
    results = reducer.finish()
    _write_back(parameters, results, writable)
    optimizers.reduced_ids.update(map(id, parameters))

    agreement = reducer.agreement()
    if agreement.have_buffers or is_check_step:
        buffers.run(_NAME, agreement, weight, compare_checksums=is_check_step)
    warn_about_learning_rates(context, agreement)
    schedule.num_reductions += 1
    if is_check_step:
        check_for_drift(context, _NAME, parameters)
    if op == "sum":
        guard = context.state(RepeatedSumGuard)
        guard.check(context, parameters)
        watchable = (parameters[index] for index, grad in results.items() if not grad.is_sparse)
        if (watched := next((p for p in watchable if p.requires_grad), None)) is not None:
            guard.watch(watched)


def _refuse_deferred(registry: Registry, parameters: list[torch.Tensor]) -> None:
    if registry.deferred and not registry.deferred.keys().isdisjoint(registry.indices_of(parameters)):
        raise DevshimError(
            "These gradients come from backward(sync=False), which reduce_gradients() can't complete. Leave out "
            "sync=False in the last backward() instead."
        )


def _writable_gradients(grads: dict[int, torch.Tensor]) -> set[int]:
    """Return the dense gradients in which every value has memory of its own."""
    by_storage: dict[int, list[int]] = {}
    for index, grad in grads.items():
        if not grad.is_sparse:
            by_storage.setdefault(compat.storage_id(grad), []).append(index)
    writable = set()
    for indices in by_storage.values():
        if len(indices) == 1 or not _may_overlap([grads[index] for index in indices]):
            writable.update([i for i in indices if grads[i].is_contiguous() or not expanded_dimensions(grads[i])])
    return writable


def _may_overlap(views: list[torch.Tensor]) -> bool:
    spans = []
    for view in views:
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride()))
        start = int(view.storage_offset())
        spans.append((start * view.element_size(), (start + last + 1) * view.element_size()))
    return any(start < previous_end for (_, previous_end), (start, _) in itertools.pairwise(sorted(spans)))


def _write_back(parameters: list[torch.Tensor], results: dict[int, torch.Tensor], writable: set[int]) -> None:
    """Keep each `.grad` the same tensor where possible, since the caller may hold on to it."""
    targets, sources = [], []
    for index, result in results.items():
        grad = parameters[index].grad
        if grad is None or index not in writable or result.is_sparse:
            parameters[index].grad = result
        elif compat.storage_id(grad) != compat.storage_id(result):
            targets.append(grad)
            sources.append(result)
    if targets:
        with torch.no_grad():
            compat.copy_all(targets, sources)


def _reduce_on_one_rank(model: Any, weight: Weight) -> None:
    """On one rank, a gradient is its own mean, unless the weight is 0."""
    if isinstance(weight, torch.Tensor) or weight == 0:
        for parameter in _named_parameters(model).values():
            if (grad := parameter.grad) is not None:
                values = compat.sparse_values(grad) if grad.is_sparse else grad
                apply_weight(values, weight != 0)  # This rank's part of the total weight is all or nothing.
    elif not isinstance(model, nn.Module):
        _named_parameters(model)  # Refuse here what several ranks would refuse.


def _named_parameters(model: Any) -> dict[str, torch.Tensor]:
    """Return the parameters that can have a gradient."""
    named: dict[str, torch.Tensor]
    if isinstance(model, nn.Module):
        named = dict(model.named_parameters())
    else:
        named = {f"parameter {index}": parameter for index, parameter in enumerate(_distinct_tensors(model))}
    return {
        name: parameter for name, parameter in named.items() if parameter.requires_grad or parameter.grad is not None
    }


def _distinct_tensors(parameters: Any) -> list[torch.Tensor]:
    is_many = isinstance(parameters, Iterable) and not isinstance(parameters, torch.Tensor)
    items = list(parameters) if is_many else [parameters]
    hint = "Pass a module, or a list of its parameters."
    if not items:
        raise TypeError(f"reduce_gradients() got nothing (a generator can be used only once). {hint}")
    for item in items:
        if not isinstance(item, torch.Tensor):
            raise TypeError(f"reduce_gradients() got a {type(item).__name__}. {hint}")
    return list(dict.fromkeys(items))
