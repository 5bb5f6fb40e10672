"""Notices replicas that have drifted apart, at the 1st, 2nd, 4th, 8th, ... reduction of gradients."""

import dataclasses

import torch

from .._ops.checksums import checksums
from .._runtime import Call, RankContext
from .._utils.tensors import is_sharded
from .agreement import Agreement
from .names import describe_parameter
from .optimizers import Optimizers, parameters_of
from .registry import Registry

# A replicated parameter's index, or an optimizer's key and a position in it.
_Key = int | tuple[str, int]


@dataclasses.dataclass
class DriftSchedule:
    """The count starts again with each `replicate`, so that a new model is checked early too."""

    num_reductions: int = 0

    def is_next_a_check(self) -> bool:
        return (self.num_reductions + 1).bit_count() == 1


def warn_about_learning_rates(context: RankContext, agreement: Agreement) -> None:
    if agreement.differing_learning_rates:
        context.warn_once(
            "drift",
            f"{agreement.differing_learning_rates}, so the replicas are drifting apart. The usual cause is a scheduler "
            "that follows one rank's metric, or that only some ranks step. Give it devshim.reduce(metric).",
        )


def check_for_drift(context: RankContext, name: str, just_reduced: list[torch.Tensor]) -> None:
    """All ranks call this together. It waits for the device. `name` is the public call's."""
    parameters = _trained_parameters(context, just_reduced)
    sums = dict(zip(parameters, checksums(context, list(parameters.values()))))
    keys = context.channel.all_reduce(Call(f"{name}, to compare the replicas"), sums, _differing_keys)
    if not keys or context.rank != 0:
        return
    registry = context.state(Registry)
    key = keys[0]
    subject = registry.name_of(key) if isinstance(key, int) else describe_parameter(parameters[key])
    others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    if not isinstance(key, int):
        cause = "It never went through devshim.replicate(), which takes a module or a parameter. Pass it there."
    elif context.state(DriftSchedule).num_reductions == 1:
        cause = "It was probably initialised or loaded after replicate(). Do that first, or call replicate() again."
    else:
        cause = (
            "Every rank must take the same optimizer steps on reduced gradients. Look for a loss.backward() that "
            "should be devshim.backward(loss), and for a change to the weights or gradients that depends on one "
            "rank's data or random numbers."
        )
    context.warn_once("drift", f"The replicas have drifted apart: the ranks differ in {subject}{others}. {cause}")


def _trained_parameters(context: RankContext, just_reduced: list[torch.Tensor]) -> dict[_Key, torch.Tensor]:
    """An optimizer becomes known only at its first step, so the parameters that were just reduced count too."""
    registry = context.state(Registry)
    indices = registry.indices_of(just_reduced)
    parameters: dict[_Key, torch.Tensor] = {i: p for i, p in zip(indices, just_reduced) if i is not None}
    for optimizer, key in context.state(Optimizers).keys.items():
        trained = parameters_of(optimizer)
        for position, (parameter, index) in enumerate(zip(trained, registry.indices_of(trained))):
            parameters[(key, position) if index is None else index] = parameter
    return {key: parameter for key, parameter in parameters.items() if _is_comparable(parameter)}


def _is_comparable(parameter: torch.Tensor) -> bool:
    is_dense = parameter.layout is torch.strided and not parameter.is_meta
    return parameter.requires_grad and is_dense and not is_sharded(parameter)


def _differing_keys(sums_by_rank: list[dict[_Key, int]]) -> list[_Key]:
    """A key that a rank lacks is left out: the garbage collector frees an old model at different times."""
    return [key for key, own in sums_by_rank[0].items() if any(sums.get(key, own) != own for sums in sums_by_rank)]
