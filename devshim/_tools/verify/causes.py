"""Says why a run on several ranks differs from one rank's. It names a cure only if the records show the cause."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .comparison import Comparison, Difference, Subject, are_equal
from .events import Batch, Draws, Fact, OwnData, Update
from .plan import Trial
from .printed import Pair
from .runs import Run
from .summaries import Summary, are_same_samples, shares_differ_from_whole

_SAMPLING_DRAWS = ("multinomial", "normal(", "bernoulli(")
_WHOLE_BATCH_CURE = "Compute it from all ranks' samples, with devshim.reduce or devshim.gather."


class Cause(NamedTuple):
    sentence: str
    is_fault: bool = True  # If not, the sentence says why the runs can't be compared.
    spoils_metrics: bool = True  # The ranks have other data or weights, so all that they print differs too.


def _not_comparable(run: Run, reason: str) -> Cause:
    return Cause(f"The gradients, printed numbers and files on {run.where}, with one rank's: {reason}", is_fault=False)


def _own_data(run: Run) -> Cause:
    return _not_comparable(run, "each rank has data of its own, which no run on one rank has.")


def _introduce(run: Run, update: Update) -> str:
    return f"Step {update.step} on {run.where} ({update.line}):"


def find_fault_in_sharing(run: Run, reference: Run) -> Cause | None:
    """Find what is wrong even if the gradients agree so far."""
    if len(run.traces) == 1 or not all(trace.updates for trace in run.traces):
        return None
    return _find_unsharded_data(run, reference) or _find_same_noise(run) or _find_early_clipping(run)


def _find_unsharded_data(run: Run, reference: Run) -> Cause | None:
    start = f"{_introduce(run, run.main.updates[0])} the data is not sharded."
    all_updates = zip(*(trace.updates for trace in run.traces))
    have_same_inputs = all(are_same_samples(first.inputs, each.inputs) for first, *rest in all_updates for each in rest)
    if run.has_own_batches:
        first, *others = ([data.fingerprint for data in trace.all(OwnData)] for trace in run.traces)
        read_same_datasets = bool(first) and None not in first and all(other == first for other in others)
        if not (read_same_datasets or (have_same_inputs and run.main.updates[0].inputs)):
            return None
        return Cause(
            f"{start} The loader is told that each rank has data of its own, but all have the same samples. Leave out "
            "shard=False or pass shard=True, and give a DistributedSampler this rank's number."
        )
    if any(update.batches for update in run.main.updates) or not _takes_whole_batches(run, reference):
        return None
    if line := run.main.line_of(Fact.PLAIN_DATA_LOADER):
        return Cause(
            f"{start} Every rank takes whole batches from the DataLoader at {line}, so an epoch has each sample "
            f"{len(run.traces)} times. Loop over devshim.loader(data_loader)."
        )
    sites = [site for site, draws in _draws_by_rank(run).items() if draws[0].is_in_loop and not _share_a_seed(draws)]
    if not have_same_inputs or any(site.startswith(_SAMPLING_DRAWS) for site in sites):
        return _own_data(run)  # As in reinforcement learning, where each rank acts in an environment of its own.
    cure = "Pass each batch through devshim.split."
    if sites := [site for site in sites if site.startswith(("randint", "randperm"))]:
        cure += f" Give {sites[0]} a generator with the same seed on every rank, so that all split the same batch."
    return Cause(f"{start} Every rank trains on a whole batch, where it should have its share of one. {cure}")


def _takes_whole_batches(run: Run, reference: Run) -> bool:
    """Whether every input of the model is about as large on each rank as it is on one rank alone."""
    sizes: dict[tuple[int, int], list[int]] = {}  # By the optimizer and the input: the reference's, and all ranks'.
    for expected, *updates in zip(reference.main.updates, *(trace.updates for trace in run.traces)):
        for position, (whole, *shares) in enumerate(zip(expected.inputs, *(update.inputs for update in updates))):
            totals = sizes.setdefault((expected.optimizer, position), [0, 0])
            totals[0] += math.prod(whole.shape)
            totals[1] += sum(math.prod(share.shape) for share in shares)
    return bool(sizes) and all(2 * ranks >= alone * (len(run.traces) + 1) for alone, ranks in sizes.values())


def _draws_by_rank(run: Run) -> dict[str, list[Draws]]:
    first, *others = ({draws.site: draws for draws in trace.all(Draws)} for trace in run.traces)
    return {site: [draws, *(other[site] for other in others if site in other)] for site, draws in first.items()}


def _share_a_seed(draws_by_rank: Sequence[Draws]) -> bool:
    return len({draws.first_state for draws in draws_by_rank}) < len(draws_by_rank)


def _find_same_noise(run: Run) -> Cause | None:
    for site, draws in _draws_by_rank(run).items():
        if draws[0].is_per_sample and draws[0].ranges is None and _share_a_seed(draws):
            return Cause(
                f"On {run.where}, {site} gives every rank the same noise, where one device draws other values for "
                "each sample. Its generator has the same seed on all ranks. Draw from torch's default generator after "
                "devshim.seed(n), which gives each rank a seed of its own for torch alone."
            )
    return None


def _find_early_clipping(run: Run) -> Cause | None:
    for first, *others in zip(*(trace.updates for trace in run.traces)):
        for other in others if first.clipping and first.reductions else ():
            assert first.clipping is not None
            norms = zip(first.clipping.gradient_norms, (other.clipping or first.clipping).gradient_norms)
            if any(abs(one - another) > 1e-4 * one for one, another in norms):
                return Cause(
                    f"{_introduce(run, first)} the gradients are clipped at {first.clipping.line} before they are "
                    "reduced, so each rank clips those of its own samples. Clip after devshim.backward or "
                    "devshim.reduce_gradients."
                )
    return None


def explain_between_ranks(run: Run, difference: Difference) -> Cause | None:
    """Explain a difference by the ranks' differing from each other, if they do."""
    if difference.subject is Subject.LENGTH:
        return None
    first, *others = (trace.updates[difference.update] for trace in run.traces)
    start = _introduce(run, first)
    if not all(are_equal(Subject.WEIGHTS, other, first) for other in others):
        if not any(update.optimizer == first.optimizer for update in run.main.updates[: difference.update]):
            cause = "Call devshim.replicate(model) once it has its first weights."
            return Cause(f"{start} the ranks start from different weights. {cause}")
        cause = "Something outside the optimizer changes them, from each rank's own samples or random numbers."
        return Cause(f"{start} the weights differ between ranks. {cause}")
    if difference.subject is Subject.GRADIENTS and not all(
        are_equal(Subject.GRADIENTS, each, first) for each in others
    ):
        cause = "They are never reduced. Call devshim.replicate(model), and devshim.backward(loss) for loss.backward()."
        if first.reductions:
            call = first.reductions[-1]
            cause = f"devshim.{call.name} at {call.line} doesn't reduce them all, or they are changed after it."
        return Cause(f"{start} the gradients differ between ranks. {cause}", spoils_metrics=run.plan.updates_by_hand)
    return None


def explain_difference(comparison: Comparison, does_cure: Callable[[Trial], bool]) -> Cause:
    """`does_cure` runs the program again with a change, and says whether the difference is gone."""
    run, difference = comparison.run, comparison.difference
    assert difference is not None
    if cause := explain_between_ranks(run, difference):
        return cause
    if difference.subject is Subject.LENGTH:
        if run.has_own_batches:
            return _own_data(run)
        return Cause(
            f"After step {run.main.step_after(difference.update)} on {run.where}, {difference.text}, compared with one "
            "cpu rank. The steps so far were the same, so what ends the loop, such as an early stop, depends on the "
            f"ranks' shares. {_WHOLE_BATCH_CURE}"
        )
    update, expected = comparison.updates_at(difference)
    start = f"{_introduce(run, update)} compared with one cpu rank, {difference.text}."
    if difference.subject is Subject.SETTING:
        ratio = update.settings[difference.setting] / (expected.settings[difference.setting] or math.inf)
        is_scaled = any(math.isclose(ratio, run.plan.nprocs**power, rel_tol=1e-4) for power in (0.5, 1))
        cause_text = " It is scaled by the number of ranks, but batch_size is the whole step's batch. Don't scale it."
        return Cause(start + cause_text * is_scaled, spoils_metrics=False)
    if difference.subject is not Subject.GRADIENTS:
        return Cause(f"{start} Code outside the optimizer depends on the ranks' shares, or on their number.")
    updates = [trace.updates[difference.update] for trace in run.traces]
    return _explain_by_data(run, start, updates, expected) or _explain_by_model(
        run, start, updates, expected, does_cure
    )


def _explain_by_data(run: Run, start: str, updates: Sequence[Update], expected: Update) -> Cause | None:
    if line := run.main.line_of(Fact.SCRIPTED_DRAWS):
        return _not_comparable(run, f"a TorchScript module draws random numbers at {line}, unseen.")
    if (line := run.main.line_of(Fact.OWN_BATCH_STATISTICS)) and len(updates) > 1:
        return _not_comparable(run, f"with sync_batchnorm=False, at {line}, each rank has statistics of its own.")
    if mixing := next(((draws.site, *draws.ranges) for draws in run.main.all(Draws) if draws.ranges), None):
        site, own, whole = mixing
        return Cause(
            f"{start} {site} picks among {own} where one rank picks among {whole}, so it mixes the samples of one "
            "rank's share. Mix devshim.gather(batch) with a generator that has the same seed on every rank, and take "
            "devshim.split of the result."
        )
    batch = _first_batch_that_differs(updates, expected)
    if batch is None and not shares_differ_from_whole([update.inputs for update in updates], expected.inputs):
        return None
    if line := run.main.line_of(Fact.OWN_GENERATOR):
        return _not_comparable(run, f"the dataset at {line} has a random generator of its own.")
    if run.has_own_batches and (batch is not None or not expected.batches):
        return _own_data(run)
    if batch is None and expected.batches:
        return Cause(
            f"{start} The samples are the same, but the model's input is not. The code after "
            f"{expected.batches[-1].line} looks across the batch, and so sees one rank's share. Or it draws from "
            "`random` or a NumPy Generator, which verify can't follow."
        )
    return Cause(f"{start} The ranks' samples{f' from {batch.line}' if batch else ''} don't add up to its batch.")


def _first_batch_that_differs(updates: Sequence[Update], expected: Update) -> Batch | None:
    # They are matched from the last, since an evaluation before it may have more batches on one rank.
    for batches in zip(*(update.batches[::-1] for update in (expected, *updates))):
        whole: Batch = batches[0]
        is_shared_out = whole.line == expected.batches[-1].line or not batches[1].is_own
        if is_shared_out and shares_differ_from_whole([share.tensors for share in batches[1:]], whole.tensors):
            return whole
    return None


def _explain_by_model(
    run: Run, start: str, updates: Sequence[Update], expected: Update, does_cure: Callable[[Trial], bool]
) -> Cause:
    """The samples and the weights are one rank's."""
    if run.plan.backend != "cpu":
        return Cause(f"{start} {_explain_backend(run.plan.backend, updates[0])}")
    if cure := _find_cure(updates[0], does_cure):
        return Cause(f"{start} {cure}", spoils_metrics=run.plan.updates_by_hand)
    return Cause(f"{start} {_explain_padding(updates, expected) or _locate(updates, expected)}")


def _explain_backend(backend: str, update: Update) -> str:
    if not any(gradient.any() for gradient in update.gradients):
        return (
            f"The optimizer's parameters get no gradient. On {backend}, model.to(device) may make new parameters, "
            "which an earlier optimizer doesn't have. Move the model with devshim.replicate alone."
        )
    return (
        f"From the same samples and weights, an operator gives another answer on {backend}. A few steps in `with "
        "devshim.check():` name the known ones, and devshim.testing.assert_parity(model, x) finds the layer."
    )


def _find_cure(update: Update, does_cure: Callable[[Trial], bool]) -> str | None:
    calls = update.reductions
    lines = frozenset(call.line for call in calls)
    places = " and ".join(dict.fromkeys(f"devshim.{call.name} at {call.line}" for call in calls))
    options = {"op=": any(call.op for call in calls), "weight=": any(call.has_weight for call in calls)}
    if any(options.values()) and does_cure(Trial(lines, None)):
        given = " and ".join(name for name, is_given in options.items() if is_given)
        return f"The ranks' gradients get the wrong weights. Leave {given} out of {places}: they then agree."
    if any(call.op != "sum" for call in calls) and does_cure(Trial(lines, "sum")):
        return (
            "The loss is a sum over samples, or is divided by a constant, but the ranks' gradients are averaged. Pass "
            f'op="sum"{", and no weight=," * options["weight="]} to {places}: they then agree.'
        )
    return None


def _explain_padding(updates: Sequence[Update], expected: Update) -> str | None:
    def tensors(update: Update) -> list[Summary]:
        return [*(update.batches[-1].tensors if update.batches else ()), *update.inputs]

    for whole, *shares in zip(*map(tensors, (expected, *updates))):
        shapes = [share.shape for share in shares]
        if any(sum(one != other for one, other in zip(shape, whole.shape)) > 1 for shape in shapes):
            return (
                f"The ranks' batches are padded to other lengths: {', '.join(map(str, shapes))}, where one rank has "
                f"{whole.shape}. Keep the padding out of the result, with a mask, ignore_index or "
                "pack_padded_sequence, or pad every batch to one fixed length."
            )
    return None


def _locate(updates: Sequence[Update], expected: Update) -> str:
    if shares_differ_from_whole([update.outputs for update in updates], expected.outputs):
        return (
            "The model's inputs are the same, but its outputs are not: it looks across the batch, and so sees one "
            "rank's share. devshim.testing.assert_same_on_ranks(layer, x) tests one layer."
        )
    if not updates[0].reductions:
        return "The ranks' gradients are averaged with equal weights. Call devshim.backward(loss) for loss.backward()."
    call = updates[0].reductions[-1]
    return (
        f"The samples are the same, and neither a mean nor a sum of the ranks' losses at {call.line} gives the whole "
        "batch's loss. So it compares samples, has a sum beside a mean, or has denominators that can't be read. Any "
        "loss that is computed on devshim.gather(outputs) and passed to devshim.backward is the whole batch's."
    )


def explain_number(run: Run, pair: Pair) -> str:
    """The samples and the weights are one rank's."""
    if run.plan.backend != "cpu":
        return f"An operator may give another answer on {run.plan.backend}: devshim.check() names the known ones."
    if pair.expected.value and math.isclose(pair.actual.value, pair.expected.value * len(run.traces), rel_tol=1e-3):
        return "Every rank counts the same samples, and the counts are summed. Shard that data, or don't reduce."
    return (
        "The steps are the same, so the number covers one rank's samples, or combines the ranks' with the wrong "
        'weights. devshim.Averages gives a mean over all samples, and devshim.reduce(value, "sum") a total.'
    )
