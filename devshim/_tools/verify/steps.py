"""Compares a run's updates with the reference's, and explains the first that differs."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._utils.text import counted
from .events import DISTRIBUTED_SAMPLER, HIDDEN_DRAWS, OWN_GENERATOR, PLAIN_DATA_LOADER, Batch, OwnData, Update
from .replicas import (
    compare_update_across_ranks,
    how_far,
    introduce,
    is_drawn_every_step,
    name_parameters,
    sites_that_differ_between_ranks,
)
from .rounding import Tolerances, is_same_optimizer
from .runs import Run
from .summaries import are_same_samples, distances, shares_differ_from_whole

_INDEX_DRAWS = ("randint", "randperm", "permutation", "choice")
_SAMPLING_DRAWS = ("multinomial", "normal(", "bernoulli(")


class Kind(enum.Enum):
    BETWEEN_RANKS = "the ranks differ from each other"
    SETUP = "the ranks have other data or weights than the reference, so all else differs too"
    UPDATE = "an update differs, from the same data and weights"
    NOT_COMPARABLE = "the program is meant to differ from one rank's, or can't be steered"


class Difference(NamedTuple):
    kind: Kind
    step: int
    sentence: str


def find_first_difference(run: Run, reference: Run | None, tolerances: Tolerances | None = None) -> Difference | None:
    """Without a reference, the ranks are only compared with each other."""
    expected_updates = reference.main.updates if reference else []
    seen_optimizers = set()
    for index, updates in enumerate(zip(*(trace.updates for trace in run.traces))):
        is_first = updates[0].optimizer not in seen_optimizers
        seen_optimizers.add(updates[0].optimizer)
        if sentence := compare_update_across_ranks(run, updates, is_first):
            return Difference(Kind.BETWEEN_RANKS, updates[0].step, sentence)
        if reference is None or tolerances is None or index >= len(expected_updates):
            continue
        if index == 0 and (difference := _find_unsharded_data(run, reference)):
            return difference
        if difference := _compare_update(run, updates, expected_updates[index], tolerances, index):
            return difference
    return _compare_lengths(run, reference) if reference else None


def _compare_update(
    run: Run, updates: Sequence[Update], expected: Update, tolerances: Tolerances, index: int
) -> Difference | None:
    update = updates[0]
    start = introduce(run, update)
    if not is_same_optimizer(update, expected):
        sentence = (
            f"{start} on one cpu rank, another optimizer steps here, at {expected.line}. Some decision follows one "
            "rank's metric, or the number of ranks."
        )
        return Difference(Kind.SETUP, update.step, sentence)
    if max(gaps := distances(update.weights, expected.weights)) > (tolerance := tolerances.for_weights(index)):
        sentence = (
            f"{start} the weights of {name_parameters(update, gaps, tolerance)} differ from one cpu rank's "
            f"{how_far(gaps)}. The code that initialises or changes them, outside an optimizer, uses one rank's "
            "samples or the number of ranks. Reduce or gather what it uses."
        )
        return Difference(Kind.SETUP, update.step, sentence)
    if difference := _compare_settings(run, update, expected):
        return difference
    if max(gaps := distances(update.gradients, expected.gradients)) <= (tolerance := tolerances.for_gradients(index)):
        return None
    if difference := _compare_samples(run, updates, expected):
        return difference
    if tolerances.is_a_tie(index, run.main.updates):
        return None
    if line := run.main.line_of(HIDDEN_DRAWS):
        sentence = f"The gradients on {run.where}: a TorchScript module draws random numbers at {line}, unseen."
        return Difference(Kind.NOT_COMPARABLE, update.step, sentence)
    sentence = (
        f"{start} the gradient of {name_parameters(update, gaps, tolerance)} differs from one cpu rank's "
        f"{how_far(gaps)}. {_explain_gradient(run, updates, expected)}"
    )
    return Difference(Kind.UPDATE, update.step, sentence)


def _compare_settings(run: Run, update: Update, expected: Update) -> Difference | None:
    for name, value in update.settings.items():
        expected_value = expected.settings.get(name, value)
        if math.isclose(value, expected_value, rel_tol=1e-4):
            continue
        factors = (len(run.traces), math.sqrt(len(run.traces)))
        if not any(math.isclose(value, expected_value * factor, rel_tol=1e-4) for factor in factors):
            cause = (
                "A scheduler follows one rank's metric, or counts one rank's samples. Compute its input from all "
                "ranks' samples, with devshim.reduce or devshim.gather."
            )
        elif has_own_batches(run):
            continue  # The batch grows with the number of ranks, and the program scales the rate to match.
        else:
            cause = "It is scaled by the number of ranks, but batch_size is the whole step's batch. Don't scale it."
        sentence = f"{introduce(run, update)} the {name} is {value:g}, and {expected_value:g} on one cpu rank. {cause}"
        return Difference(Kind.UPDATE, update.step, sentence)
    return None


def has_own_batches(run: Run) -> bool:
    """Whether the program says that each rank has batches of its own."""
    batches = [batch for update in run.main.updates for batch in update.batches[-1:]]
    return any(batch.is_own for batch in batches) or (not batches and run.main.line_of(DISTRIBUTED_SAMPLER) is not None)


def takes_whole_batches(run: Run, reference: Run) -> bool:
    """Whether every input of the model is about as large on each rank as it is on one rank alone."""
    if len(run.traces) == 1 or any(not batch.is_own for update in run.main.updates for batch in update.batches[-1:]):
        return False
    sizes: dict[tuple[int, int], list[int]] = {}  # By the optimizer and the input: the reference's, and all ranks'.
    for expected, *updates in zip(reference.main.updates, *(trace.updates for trace in run.traces)):
        for position, (whole, *shares) in enumerate(zip(expected.inputs, *(update.inputs for update in updates))):
            totals = sizes.setdefault((expected.optimizer, position), [0, 0])
            totals[0] += math.prod(whole.shape)
            totals[1] += sum(math.prod(share.shape) for share in shares)
    return bool(sizes) and all(2 * ranks >= alone * (len(run.traces) + 1) for alone, ranks in sizes.values())


def _have_same_inputs(run: Run) -> bool:
    all_updates = zip(*(trace.updates for trace in run.traces))
    return all(are_same_samples(first.inputs, other.inputs) for first, *others in all_updates for other in others)


def have_same_data(run: Run) -> bool:
    """Whether the ranks train on the same batches, or each goes through the same whole datasets in its own order."""
    first, *others = ([data.fingerprint for data in trace.all(OwnData)] for trace in run.traces)
    return _have_same_inputs(run) or (bool(first) and None not in first and all(other == first for other in others))


def _find_unsharded_data(run: Run, reference: Run) -> Difference | None:
    if not takes_whole_batches(run, reference):
        return None
    update = run.main.updates[0]
    start = f"{introduce(run, update)} the data is not sharded."
    sites = sites_that_differ_between_ranks(run)
    index_sites = [site for site in sites if site.startswith(_INDEX_DRAWS)]
    is_sampled = any(site.startswith(_SAMPLING_DRAWS) and is_drawn_every_step(run, site) for site in sites)
    plain_line = run.main.line_of(PLAIN_DATA_LOADER)
    if has_own_batches(run):
        if not have_same_data(run):
            return _own_data(run)
        sentence = (
            f"{start} The loader is told that each rank has data of its own, but all have the same samples. Leave out "
            "shard=False or pass shard=True, and give a DistributedSampler this rank's number."
        )
    elif is_sampled and not update.batches and not plain_line:
        return _own_data(run)  # As in reinforcement learning, where each rank acts in an environment of its own.
    elif plain_line:
        sentence = (
            f"{start} Every rank takes whole batches from the DataLoader at {plain_line}, so an epoch has each sample "
            f"{len(run.traces)} times. Loop over devshim.loader(data_loader)."
        )
    elif index_sites:
        sentence = (
            f"{start} Every rank draws a whole batch of its own with {index_sites[-1]}, so a step has "
            f"{len(run.traces)} times the samples that it has on one rank. Pass each batch through devshim.split."
        )
    elif _have_same_inputs(run):
        sentence = (
            f"{start} Every rank trains on the same samples, so more ranks only repeat the work. Pass each batch "
            "through devshim.split, or loop over devshim.loader(data_loader)."
        )
    else:
        return _own_data(run)
    return Difference(Kind.SETUP, update.step, sentence)


def _own_data(run: Run) -> Difference:
    sentence = (
        f"The gradients and printed numbers on {run.where}, with one rank's: each rank has data of its own, which no "
        "run on one rank has. The ranks were only compared with each other."
    )
    return Difference(Kind.NOT_COMPARABLE, 1, sentence)


def _compare_samples(run: Run, updates: Sequence[Update], expected: Update) -> Difference | None:
    """Explain a gradient that differs by the data that it came from, if that differs too."""
    start = introduce(run, updates[0])
    batch = _first_batch_that_differs(updates, expected)
    inputs_differ = shares_differ_from_whole([update.inputs for update in updates], expected.inputs)
    if not inputs_differ and batch is None:
        return None
    if _has_joined_batch(updates, expected):
        sentence = (
            f"The steps from step {expected.step} on, on {run.where}: a batch with fewer samples than there are ranks "
            "has joined that one, so they are not one rank's steps."
        )
        return Difference(Kind.NOT_COMPARABLE, expected.step, sentence)
    if line := run.main.line_of(OWN_GENERATOR):
        sentence = (
            f"The gradients and printed numbers on {run.where}, with one rank's: the dataset read at {line} has a "
            "random generator of its own. If it draws from torch, numpy.random or random, verify can steer it."
        )
        return Difference(Kind.NOT_COMPARABLE, expected.step, sentence)
    if has_own_batches(run) and (batch is not None or not expected.batches):
        return _own_data(run)
    if batch is None and expected.batches:
        sentence = (
            f"{start} the samples are those of one cpu rank, but the model's input is not. It is computed from the "
            "other samples on the rank (a batch's mean or longest length, a mix of samples), or from random numbers "
            "that verify can't steer. Use devshim.reduce or devshim.gather for the first, and torch's generator for "
            "the second."
        )
        return Difference(Kind.UPDATE, expected.step, sentence)
    sites = [site for site in sites_that_differ_between_ranks(run) if not is_drawn_every_step(run, site)]
    sites = [site for site in sites if site.startswith(_INDEX_DRAWS)] or [site for site in sites if "_(" not in site]
    if sites:
        cause = (
            f"torch's generator differs between ranks, so {sites[0]} gives each other data or another order. Wrap "
            "that call in devshim.broadcast(...), or give it a generator with the same seed on every rank."
        )
    else:
        cause = (
            "Every rank must hold the same data in the same order, and the ranks' shares must add up to the whole "
            "batch. Let devshim.loader or devshim.split make the shares."
        )
    origin = f" from {batch.line}" if batch else ""
    return Difference(Kind.SETUP, expected.step, f"{start} the samples{origin} are not those of one cpu rank. {cause}")


def _has_joined_batch(updates: Sequence[Update], expected: Update) -> bool:
    last_batches = [update.batches[-1] for update in (expected, *updates) if update.batches]
    if len(last_batches) <= len(updates) or last_batches[0].number_in_pass is None or last_batches[0].is_own:
        return False
    whole, *shares = (batch.tensors[0].shape[0] if batch.tensors else 0 for batch in last_batches)
    return 0 < sum(shares) - whole < len(updates) or (0 < whole < len(updates) <= sum(shares))


def _first_batch_that_differs(updates: Sequence[Update], expected: Update) -> Batch | None:
    # They are matched from the last, since an evaluation before it may have more batches on one rank.
    for batches in zip(*(update.batches[::-1] for update in (expected, *updates))):
        whole: Batch = batches[0]
        is_shared_out = whole.line == expected.batches[-1].line or not batches[1].is_own
        if is_shared_out and shares_differ_from_whole([share.tensors for share in batches[1:]], whole.tensors):
            return whole
    return None


def _explain_gradient(run: Run, updates: Sequence[Update], expected: Update) -> str:
    if run.plan.backend != "cpu":
        if not any(gradient.any() for gradient in updates[0].gradients):
            return (
                f"The optimizer's parameters get no gradient. On {run.plan.backend}, model.to(device) may make new "
                "parameters, which an earlier optimizer doesn't have. Move the model with devshim.replicate alone."
            )
        return (
            f"An operator gives another answer on {run.plan.backend}. A few steps in `with devshim.check():` name the "
            "known ones, and devshim.testing.assert_parity(model, x) finds the layer."
        )
    num_ranks = len(updates)
    actual, wanted = torch.cat(updates[0].gradients), torch.cat(expected.gradients)
    ratio = float(actual @ wanted / (wanted @ wanted))
    is_parallel = bool((actual - ratio * wanted).norm() < 0.5 * actual.norm())
    reduction = updates[0].reductions[-1] if updates[0].reductions else None
    call = f"devshim.{reduction.name} at {reduction.line}" if reduction else "devshim.backward"
    if is_parallel and math.isclose(ratio * num_ranks, 1, rel_tol=0.25):
        return (
            f"It is about 1/{num_ranks} of that: the loss is a sum over samples, or is divided by the whole batch's "
            f'size, and the ranks\' gradients were averaged. Pass op="sum" to {call}.'
        )
    if is_parallel and math.isclose(ratio, num_ranks, rel_tol=0.25):
        return (
            f"It is about {num_ranks} times that: the loss is a mean over samples, and the ranks' gradients were "
            f'summed. Leave op="sum" out of {call}.'
        )
    others = (
        "If it is a mean over tokens, or has class weights or a mask, call devshim.backward(loss) with no options, "
        "outside torch.compile. If it compares samples with each other, as a contrastive loss does, compute it on "
        "devshim.gather(...) of the embeddings. If it adds a sum to a mean, make both means."
    )
    shares = share_sizes(updates)
    if len(set(shares)) > 1 and reduction is None:
        return (
            f"The likely cause is a mean of means: the ranks have unequal shares ({', '.join(map(str, shares))} "
            f"samples), and their gradients are averaged with equal weights. Use devshim.backward(loss), which "
            "weights each rank by its share."
        )
    return (
        f"The loss is not a plain mean over the samples, so {call} makes a mean of means with the wrong weights. "
        f"{others}"
    )


def share_sizes(updates: Sequence[Update]) -> list[int]:
    """Return each rank's number of samples if they are unequal, and otherwise nothing."""
    tensors_by_rank = [(update.batches[-1].tensors if update.batches else update.inputs) for update in updates]
    for summaries in zip(*tensors_by_rank):
        for sizes in zip(*(summary.shape for summary in summaries)):
            if max(sizes) - min(sizes) == 1:
                return list(sizes)
    return []


def _compare_lengths(run: Run, reference: Run) -> Difference | None:
    num_updates, expected = len(run.main.updates), len(reference.main.updates)
    if run.main.has_finished and num_updates < expected:
        contrast = "one cpu rank goes on"
    elif reference.main.has_finished and num_updates > expected:
        contrast = f"one cpu rank ends after {counted(reference.main.num_steps, 'step')}"
    else:
        return None
    if has_own_batches(run):
        return None
    step = min(run.main.num_steps, reference.main.num_steps) + 1
    sentence = (
        f"Step {step} on {run.where}: the program takes {counted(run.main.num_steps, 'step')}, while {contrast}. An "
        "early stop follows one rank's metric, or the loop counts one rank's samples. Compute what it looks at from "
        "all ranks' samples, with devshim.reduce or devshim.gather."
    )
    return Difference(Kind.UPDATE, step, sentence)
