"""Keeps the replicas from parting in silence.

Before each optimizer's step, a rank checks that the gradients were reduced. The ranks compare their learning rates at
every reduction, and their weights at the 1st, 2nd, 4th, 8th, ... one.
"""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._backends import ddp
from .._ops.checksums import checksums
from .._runtime import Call, RankContext, current_context
from .._utils.errors import DevshimError
from .._utils.tensors import is_fsdp_tensor
from .agreement import LearningRates
from .registry import Registry, describe_parameter

REPLACED_BY_SHARD = "devshim_replaced_by_shard"  # An attribute of a parameter that its model no longer holds.
_NEVER_REPLICATED = (
    "never went through devshim.replicate(). So backward() didn't reduce its gradient, and the ranks would drift "
    "apart. Pass it or its module to replicate(), or its DDP wrapper if it has one. If it is meant to differ between "
    "ranks, get its gradient from torch.autograd.grad, and keep it out of backward() with inputs=."
)


@dataclasses.dataclass
class _OptimizerRecord:
    key: str  # It starts with the class's name, and is the same for the same optimizer on another rank.
    last_step: int = 0  # By `Replicas._clock`.


class Replicas:
    """What one rank remembers of its reductions and its steps, outside `solo()`."""

    def __init__(self) -> None:
        self.num_reductions = 0  # It starts again with each `replicate`, so that a new model is checked early too.
        self._clock = 0  # Counts the reductions, for good.
        self._reduced_at: dict[int, int] = {}  # By a parameter's index.
        self._last_check = 0
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, _OptimizerRecord] = weakref.WeakKeyDictionary()
        self._num_optimizers: collections.Counter[str] = collections.Counter()
        self._maybe_updated_by_hand = WeakIdKeyDictionary()  # Parameters, each with its checksum at the last check.

    def is_next_a_check(self) -> bool:
        return (self.num_reductions + 1).bit_count() == 1

    def learning_rates(self, *, read_devices: bool) -> LearningRates:
        rates_by_key = {}
        for optimizer, record in self._optimizers.items():
            rates = [group.get("lr") or 0.0 for group in optimizer.param_groups]
            if read_devices or all(getattr(rate, "is_cpu", True) for rate in rates):
                rates_by_key[record.key] = tuple(map(float, rates))
        return rates_by_key

    def watch_for_updates_by_hand(self, leaves: Iterable[torch.Tensor]) -> None:
        """Take the leaves of a backward pass that has nothing to reduce. No optimizer may ever show that they train.

        Beside a replicated model, such a parameter may be a teacher's. A plain tensor may hold this rank's samples.
        """
        for leaf in leaves:
            if isinstance(leaf, torch.nn.Parameter) and leaf.layout is torch.strided:
                self._maybe_updated_by_hand.setdefault(leaf, None)

    def note_reduction(self, context: RankContext, name: str, parameters: Mapping[int, torch.Tensor]) -> None:
        """All ranks call this together. A parameter that never went through `replicate` has a negative index."""
        self._note_reduced(parameters)
        is_check = self.is_next_a_check()
        self.num_reductions += 1
        if is_check:
            registry = context.state(Registry)
            since_last = {i: registry.find(i) for i, at in self._reduced_at.items() if at > self._last_check}
            self._last_check = self._clock
            self._compare_weights(context, name, since_last | dict(parameters))
            self._compare_updates_by_hand(context, name)

    def _note_reduced(self, indices: Iterable[int]) -> None:
        self._clock += 1
        self._reduced_at |= dict.fromkeys(indices, self._clock)

    def forget_earlier_models(self) -> None:
        self.num_reductions = 0
        self._last_check = self._clock
        self._maybe_updated_by_hand.clear()
        self._optimizers.clear()  # Those that are still in use come back at their next step.

    def _compare_weights(self, context: RankContext, name: str, parameters: Mapping[int, Any]) -> None:
        dense: dict[int, Any] = {i: p for i, p in parameters.items() if p is not None and p.layout is torch.strided}
        indices = _find_differing(context, f"{name}, to compare the replicas", dense, _among_those_of_all)
        if not indices:
            return
        index = indices[0]
        subject = context.state(Registry).name_of(index) if index >= 0 else describe_parameter(dense[index])
        if index < 0:
            cause = "It never went through devshim.replicate(), which takes a module or a parameter. Pass it there."
        elif self.num_reductions == 1:
            cause = "It was probably initialised or loaded after replicate(). Do that first, or call replicate() again."
        else:
            cause = (
                "Every rank must make the same changes to the weights. Look for a change to them or to their gradients "
                "that depends on one rank's data or random numbers. If the ranks are meant to differ, train in `with "
                "devshim.solo():`, and call replicate() again afterwards."
            )
        raise DevshimError(f"The replicas have drifted apart: the ranks differ in {subject}{_more(indices)}. {cause}")

    def _compare_updates_by_hand(self, context: RankContext, name: str) -> None:
        known = self._maybe_updated_by_hand
        parameters = list(known)
        changed = {}
        for parameter, checksum in zip(parameters, checksums(context, parameters)):
            if known[parameter] not in (None, checksum):
                changed[checksum] = parameter
            known[parameter] = checksum
        # These have no index, and one rank may still hold an old model. Two ranks differ if each has a value that
        # the other lacks.
        first, *others = context.channel.all_gather(Call(f"{name}, to compare the replicas"), set(changed))
        if any(first - other and other - first for other in others):
            parameter = next(iter(changed.values()), None)
            subject = "a parameter" if parameter is None else describe_parameter(parameter)
            raise DevshimError(f"The ranks have updated {subject}, which {_NEVER_REPLICATED}")

    def before_step(self, context: RankContext, optimizer: Optimizer) -> None:
        registry, name = context.state(Registry), type(optimizer).__name__
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if registry.num_sharded and any(REPLACED_BY_SHARD in vars(parameter) for parameter in parameters):
            raise DevshimError(
                f"This {name} was created before shard(), which gives the model new parameters, so it would train "
                "nothing. Create the optimizer after shard()."
            )
        with_gradient = [parameter for parameter in parameters if parameter.grad is not None]
        wrapped_ids = ddp.parameter_ids()
        unwrapped = [parameter for parameter in with_gradient if id(parameter) not in wrapped_ids]
        stepped = {}
        for parameter, index in zip(unwrapped, registry.indices_of(unwrapped)):
            if index is not None:
                stepped[index] = parameter
            elif id(parameter) in registry.unreplicated:
                raise DevshimError(
                    f"{name} is about to step {describe_parameter(parameter)}, which {_NEVER_REPLICATED}"
                )
        has_ddp_or_fsdp = len(unwrapped) < len(with_gradient) or any(map(is_fsdp_tensor, unwrapped[:1]))
        if stepped or has_ddp_or_fsdp:  # Any other optimizer is this rank's own business.
            record = self._optimizers.get(optimizer) or self._add_optimizer(optimizer, parameters)
            self._check_gradients(context, name, stepped, record.last_step)
            record.last_step = self._clock

    def _add_optimizer(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> _OptimizerRecord:
        # Counting by kind keeps the keys in step even if one rank has an optimizer that the others lack.
        kind = f"{type(optimizer).__name__} {sum(parameter.numel() for parameter in parameters)}"
        self._num_optimizers[kind] += 1
        return self._optimizers.setdefault(optimizer, _OptimizerRecord(f"{kind} {self._num_optimizers[kind]}"))

    def _check_gradients(self, context: RankContext, name: str, stepped: dict[int, Any], last_step: int) -> None:
        registry = context.state(Registry)
        if deferred := registry.deferred.keys() & stepped.keys():
            raise DevshimError(
                f"{name} is about to step {registry.name_of(min(deferred))} with a gradient that backward(sync=False) "
                "has put off reducing. Leave out sync=False in the last backward() before a step."
            )
        reduced_at, unreduced = self._reduced_at, registry.unreduced
        if any(index in unreduced or reduced_at.get(index, 0) <= last_step for index in stepped):
            with context.channel.lock:
                compare_gradients(context, f"{name}.step()", stepped)
            self._note_reduced(stepped)


def compare_gradients(context: RankContext, name: str, parameters: Mapping[int, torch.Tensor]) -> None:
    """Refuse gradients that devshim didn't reduce, unless they are equal all the same. This waits for the device."""
    registry = context.state(Registry)
    grads = {index: each.grad.to_dense() for index, each in parameters.items() if each.grad is not None}
    indices = _find_differing(context, f"{name}, on gradients that devshim didn't reduce", grads, _among_those_of_any)
    if indices:
        raise DevshimError(
            f"In {name}, the gradient of {registry.name_of(indices[0])}{_more(indices)} was never reduced, so the "
            "replicas would drift apart. Call devshim.backward(loss) in place of loss.backward(), or "
            "devshim.reduce_gradients(model) after it. If the ranks are meant to differ, train in `with "
            "devshim.solo():`."
        )
    registry.unreduced.difference_update(parameters)


def _find_differing(
    context: RankContext, name: str, tensors: dict[int, torch.Tensor], compare: Callable[[Any], list[int]]
) -> list[int]:
    sums = dict(zip(tensors, checksums(context, list(tensors.values()))))
    return context.channel.all_reduce(Call(name), sums, compare)


def _among_those_of_all(sums_by_rank: list[dict[int, int]]) -> list[int]:
    """The garbage collector frees an old model at different times, so an index that a rank lacks is left out."""
    return sorted(i for i, own in sums_by_rank[0].items() if any(sums.get(i, own) != own for sums in sums_by_rank))


def _among_those_of_any(sums_by_rank: list[dict[int, int]]) -> list[int]:
    return sorted(i for i in set().union(*sums_by_rank) if len({sums.get(i) for sums in sums_by_rank}) > 1)


def _more(indices: list[int]) -> str:
    return f" and {len(indices) - 1} more" if len(indices) > 1 else ""


def check_before_step(optimizer: Optimizer) -> None:
    context = current_context()
    if context.world_size > 1:
        context.state(Replicas).before_step(context, optimizer)
