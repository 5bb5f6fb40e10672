"""`reduce_gradients`, for gradients that didn't come from `backward`."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._ops import staging
from .._ops.weights import Weight, apply_weight, check_weight, describe_op, scaled
from .._runtime import Call, RankContext, collective, current_context
from .._runtime.current_batch import current_batches
from .._runtime.hooks import TOOL_HOOKS
from .._runtime.training_calls import note_training
from .._utils import compat
from .._utils.arguments import check_choice
from .._utils.errors import DevshimError
from .._utils.step_hooks import call_before_steps
from .._utils.tensors import expanded_dimensions
from .agreement import RankSummary, agree
from .buffers import BufferSync
from .reducer import GradientReducer, sum_sparse
from .registry import Registry, indices_in, mask_of
from .replicas import Replicas, check_before_step
from .shares import choose_weight, contribution_of, take_latest_batch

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
        weight: The denominator of this rank's mean loss, as a number or a 0-d tensor. For a mean over tokens, pass
            their count. The default is this rank's number of samples in the batch that `loader` or `split` gave last,
            and equal on all ranks if there is none or the loss used `gather`. A rank with weight 0 adds nothing.

    Raises:
        DevshimError: The weights differ, and the loss depends on `gather` or on synchronised batch normalisation.
            Use `backward`, which applies the weights first.

    Example:
        >>> model = devshim.replicate(torch.nn.Linear(4, 1))
        >>> x = devshim.to_device(torch.randn(8, 4))
        >>> model(x).mean().backward()
        >>> devshim.reduce_gradients(model, weight=len(x))
    """
    op = check_choice(op, ("mean", "sum"), "op")
    weight = check_weight(weight, op)
    note_training()
    if TOOL_HOOKS.on_reduction:
        chosen_op, weight = TOOL_HOOKS.on_reduction("reduce_gradients", None if op == "mean" else op, weight)
        op = chosen_op or "mean"
    context = current_context()
    if context.world_size == 1:
        _reduce_on_one_rank(model, weight)
    else:
        _reduce_on_ranks(context, model, op, weight)


def _reduce_on_ranks(context: RankContext, model: Any, op: str, weight: Weight) -> None:
    named = _named_parameters(model)
    parameters = list(named.values())
    descriptions = [staging.describe_tensor(name, parameter) for name, parameter in named.items()]
    registry, replicas, guard = context.state(Registry), context.state(Replicas), context.state(_RepeatedSumGuard)
    indices = registry.indices_of(parameters)
    batch, batches = take_latest_batch(context), current_batches(context)
    call = Call(_NAME, (describe_op(op, weight), *descriptions, *batch.details))
    if weight is None and batches.has_mixed_by_gather:
        weight = 1.0  # Each rank's loss covers the whole batch.
    refusal = guard.take_refusal(parameters) if op == "sum" else batch.doubt if weight is None else None
    if not registry.deferred.keys().isdisjoint(indices):
        raise DevshimError(
            "These gradients come from backward(sync=False), which reduce_gradients() can't complete. Leave out "
            "sync=False in the last backward() instead."
        )
    weight = choose_weight(context, op, weight, batch)

    call_before_steps(check_before_step)
    is_check_step = replicas.is_next_a_check()
    buffers = BufferSync(context, enumerate(model.modules()) if isinstance(model, nn.Module) else ())
    grads = {position: each.grad for position, each in enumerate(parameters) if each.grad is not None}
    summary = RankSummary(
        weight=weight if isinstance(weight, float) else None,
        num_samples=batch.num_samples,
        reached=mask_of(grads),
        dense=mask_of([position for position, grad in grads.items() if not grad.is_sparse]),
        buffers_signature=buffers.signature(),
        learning_rates=replicas.learning_rates(read_devices=is_check_step),
        needs_equal_weights=batches.has_mixed_by_gather or batches.has_mixed_by_layer,
        refusal=refusal,
    )
    agreement = agree(context, call, summary)
    own = contribution_of(context, op, weight, agreement)
    dense = {position: parameters[position] for position in indices_in(agreement.dense)}
    for position in dense.keys() & grads.keys() - _writable_gradients(grads):
        parameters[position].grad = grads[position].clone()
    reducer = GradientReducer(context, dense, own.share)
    buffers.unpack(reducer.finish(buffers.pack(_NAME, agreement, own, is_check_step)))
    for position, summed in reducer.sums.items():
        parameters[position].grad = summed
    for position in indices_in(agreement.reached & ~agreement.dense):
        grad = scaled(grads[position], own.share) if position in grads else None
        parameters[position].grad = sum_sparse(context, _NAME, parameters[position], grad)

    by_index = {~position if i is None else i: parameters[position] for position, i in enumerate(indices)}
    registry.watch(by_index)
    replicas.note_reduction(context, _NAME, by_index)
    if op == "sum" and (watched := next((each for each in dense.values() if each.requires_grad), None)) is not None:
        guard.watch(watched)


class _RepeatedSumGuard:
    """Notices when a summed gradient is about to be summed again, by watching one parameter of the last sum."""

    def __init__(self) -> None:
        self._hook: torch.utils.hooks.RemovableHandle | None = None
        self._accumulated_id: int | None = None  # Of a parameter whose summed gradient autograd has added to.

    def take_refusal(self, parameters: list[torch.Tensor]) -> str | None:
        accumulated_id, self._accumulated_id = self._accumulated_id, None
        if all(id(parameter) != accumulated_id for parameter in parameters):
            return None
        return (
            'These gradients hold a part that reduce_gradients(op="sum") has summed before, which would now count once '
            'for each rank. Call it only after the last micro-batch, or use devshim.backward(loss, "sum").'
        )

    def watch(self, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        stamp = (id(parameter.grad), compat.version_of(parameter.grad))

        def before_accumulation(_: object) -> None:
            self._stop()
            grad = parameter.grad
            # Zeroing through `.data` leaves the stamp alone, so the values have the last word.
            if grad is not None and (id(grad), compat.version_of(grad)) == stamp and bool(grad.any()):
                self._accumulated_id = id(parameter)

        self._stop()
        self._hook = parameter.register_hook(torch.utils.hooks.unserializable_hook(before_accumulation))

    def _stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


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
