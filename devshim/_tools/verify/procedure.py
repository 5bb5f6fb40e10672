"""Decides which runs to make, and collects what their comparisons say.

1. The reference runs on one CPU rank.
2. Followers run on several CPU ranks, and on each other backend, with the reference's weights and random numbers.
   Before a difference counts, its innocent causes are ruled out by more runs.
3. A natural run, with nothing steered, shows what the ranks' own random numbers do. Its checkpoints are copied.
4. The program is restarted from each copy, and must go on as the natural run did.
"""

import dataclasses
import functools
import re
from typing import Any

from ..._backends import get_backend
from ..._utils.text import counted
from . import events
from .events import Draws, FilesCopied, Load, Warned
from .plan import Role, RunPlan
from .printed import compare_printed, count_compared_numbers
from .reference import make_reference
from .replicas import compare_decisions, find_unshared_order
from .report import Verification, add_once, percent
from .resume import Restart, choose_restarts, compare_resumed
from .rounding import Tolerances
from .runs import Run, Runner
from .steps import (
    Difference,
    Kind,
    find_first_difference,
    has_own_batches,
    have_same_data,
    share_sizes,
    takes_whole_batches,
)

DEFAULT_NPROCS = 3
# A run hangs if it makes no progress for this long, and for ten times the reference's longest pause.
_MIN_SECONDS_WITHOUT_PROGRESS = 30.0
_MIN_SECONDS_WITH_COMPILING = 300.0
_NOTES = {
    events.DROPOUT: "Dropout was turned off in the runs that were compared with one rank.",
    events.AUTOCAST: "Autocast was turned off in the runs that were compared with one rank.",
    events.BATCH_NORM: (
        "Batch normalisation used the whole batch's statistics in the runs that were compared with one rank. In your "
        "own runs it uses each rank's share, since it has sync_batchnorm=False or is not replicated."
    ),
}


class Procedure:
    def __init__(self, runner: Runner, plan: RunPlan, timeout: float | None) -> None:
        self._runner = runner
        self._first_plan = plan
        self._timeout = timeout
        self._report = Verification()
        self._control: Run | None = None
        self._repetition: Run | None = None  # Of the natural run.
        self._is_reference_of_use = True  # For runs on several ranks.
        self._lines_reported: set[str] = set()
        self._warnings: dict[str, str] = {}  # Their findings, by the message.

    def verify(self, nprocs: int | None, other_backends: list[str]) -> Verification:
        """With `nprocs=None`, a second number of ranks is tried if the first gets only equal shares."""
        num_ranks = nprocs or DEFAULT_NPROCS
        plan = dataclasses.replace(self._first_plan, min_batch_size=num_ranks, seconds_without_progress=self._timeout)
        self._reference = make_reference(self._runner, plan)
        if not self._check_reference():
            return self._report
        several = self._follow("cpu", num_ranks) if num_ranks > 1 else self._reference
        if nprocs is None and self._report.ok:
            self._try_unequal_shares(several)
        works_on_several = self._report.ok
        for backend in other_backends:
            available = _ranks_available(backend, num_ranks, self._reference.plan.sharded)
            self._follow(backend, available if works_on_several and self._is_reference_of_use else 1)
        self._run_naturally_and_resume(num_ranks if works_on_several else 1)
        self._report_warnings()
        self._describe_steering()
        return self._report

    def _add_finding(self, sentence: str) -> None:
        add_once(self._report.findings, sentence)

    def _skip(self, sentence: str) -> None:
        add_once(self._report.not_compared, sentence)

    def _run(self, purpose: str, **changes: Any) -> Run:
        """Run the program with the reference's plan and these changes."""
        reference = self._reference
        assert reference.main.end is not None
        may_compile = changes.get("backend", "cpu") != "cpu"
        shortest = _MIN_SECONDS_WITH_COMPILING if may_compile else _MIN_SECONDS_WITHOUT_PROGRESS
        defaults: dict[str, Any] = {
            "reference_folder": reference.plan.folder,
            "seconds_without_progress": self._timeout or max(shortest, round(10 * reference.main.end.longest_pause)),
            "steps": reference.main.num_steps if reference.main.end.was_stopped else reference.plan.steps,
        }
        return self._runner.run(dataclasses.replace(reference.plan, **(defaults | changes)), purpose)

    def _collect_warnings(self, run: Run) -> None:
        for warned in (warned for trace in run.traces for warned in trace.all(Warned)):
            sentence = f"devshim warns at {warned.line}: {warned.message}"
            if run.plan.role is not Role.FOLLOWER:
                self._warnings.setdefault(warned.message, sentence)
            elif run.plan.backend != "cpu" and "compiling" in warned.message:
                add_once(self._report.notes, sentence)

    def _report_warnings(self) -> None:
        """Those of a follower are left out, since its steering can cause them. The natural run has the true ones."""
        for sentence in self._warnings.values():
            self._add_finding(sentence)

    def _check_reference(self) -> bool:
        """Say what the reference leaves out. Return whether it can be compared with."""
        reference = self._reference
        trace = reference.main
        if reference.failure or trace.end is None:
            self._add_finding(f"On one cpu rank, the program {reference.failure or 'ends its own process.'}")
            self._skip("Everything: the program must first run on one cpu rank.")
            return False
        if not trace.updates:
            line = trace.line_of(events.BACKWARD)
            self._add_finding(
                f"The program takes no step that verify can see. It runs a backward pass at {line}, but no optimizer "
                "steps, and no parameter is changed in place. Use an optimizer from torch.optim."
                if line
                else "The program takes no step: it runs no backward pass. Pass the arguments that make it train."
            )
            self._skip("Everything: there is no step to compare.")
            return False
        self._collect_warnings(reference)
        if not any(gradient.nan_to_num(0, 0, 0).any() for update in trace.updates for gradient in update.gradients):
            self._skip("The gradients: all are zero or not finite, on one rank too, so their agreement proves nothing.")
        for line in trace.end.idle_optimizers:
            self._skip(f"The optimizer made at {line}: it took no step in this many steps.")
        if reference.plan.updates_by_hand:
            self._skip(
                "The learning rate and the optimizer's state: the update is hand-written. The gradients and the "
                "weights that it gives were compared."
            )
        if trace.end.was_stopped:
            reason = "" if trace.num_steps == reference.plan.steps else ", where storing more weights was too much"
            self._skip(f"What the program does after step {trace.num_steps}{reason}.")
        return True

    def _redo_reference(self, purpose: str, **changes: Any) -> bool:
        """Run the reference again with another plan, and keep it if it works."""
        run = self._runner.run(dataclasses.replace(self._reference.plan, **changes), f"the reference, {purpose}")
        if run.failure or not run.main.updates:
            return False
        self._reference, self._control = run, None
        return True

    def _follow(self, backend: str, nprocs: int) -> Run:
        """Compare a run on these ranks with the reference, and report on it."""
        if nprocs == 1 and self._reference.plan.own_batch_factor > 1:
            changes: dict[str, Any] = {}
        else:
            changes = {"own_batch_factor": 1}

        def follow() -> Run:
            return self._run("comparing", role=Role.FOLLOWER, backend=backend, nprocs=nprocs, **changes)

        run = follow()
        if self._enlarge_reference_batches(run):
            run = follow()
        difference = self._find_difference(run)
        # The reference's random numbers may have gone to the wrong samples.
        if (difference and difference.kind is not Kind.BETWEEN_RANKS) or (not difference and self._misprints(run)):
            constants = _constants_for_doubtful_draws(run, self._reference)
            if constants and self._redo_reference("with constant noise", constant_draws=constants):
                run = follow()
                difference = self._find_difference(run)
        self._report_on_follower(run, difference)
        return run

    def _enlarge_reference_batches(self, run: Run) -> bool:
        """If the batch size is each rank's, give the reference all ranks' batches. Return whether it was run again."""
        if has_own_batches(run) and takes_whole_batches(run, self._reference) and not have_same_data(run):
            return self._redo_reference("with the batches of all ranks", own_batch_factor=len(run.traces))
        return False

    def _get_control(self) -> Run:
        if self._control is None:
            self._control = self._run("measuring what rounding can change", role=Role.CONTROL)
        return self._control

    def _find_difference(self, run: Run) -> Difference | None:
        reference = self._reference
        difference = find_first_difference(run, reference, Tolerances(reference.main, None))
        if difference is None or difference.kind in (Kind.BETWEEN_RANKS, Kind.NOT_COMPARABLE):
            return difference
        tolerances = Tolerances(reference.main, self._get_control().main)
        if not tolerances.program_repeats:
            sentence = (
                f"The gradients and printed numbers on {run.where}, with one rank's: two runs on one rank already "
                "differ. Seed every generator that the program and its dataset use."
            )
            return Difference(Kind.NOT_COMPARABLE, 1, sentence)
        if tolerances.typical > 0.005:
            self._skip(
                f"Differences of less than {percent(tolerances.typical)} in the gradients: rounding alone changes this "
                "program's by almost as much."
            )
        return find_first_difference(run, reference, tolerances)

    def _misprints(self, run: Run) -> dict[str, str]:
        if not compare_printed(run, self._reference, None):
            return {}
        return compare_printed(run, self._reference, self._get_control())

    def _report_on_follower(self, run: Run, difference: Difference | None) -> None:
        self._collect_warnings(run)
        is_comparable = difference is None or difference.kind is not Kind.NOT_COMPARABLE
        if difference is not None and not is_comparable:
            self._skip(difference.sentence)
            self._is_reference_of_use = False
            difference = find_first_difference(run, None)
        if difference is not None:
            self._add_finding(difference.sentence)
        # Weights are put right after each step, so a wrong update changes no later metric. Wrong data changes all.
        has_same_model = is_comparable and (difference is None or not _spoils_metrics(difference, run))
        if run.plan.backend == "cpu" and (has_same_model or difference is None):
            compare = functools.partial(compare_decisions, run, self._reference, with_reference=has_same_model)
            for sentence in compare(None) and compare(self._get_control()):
                self._add_finding(sentence)
        for line, sentence in self._misprints(run).items() if has_same_model else ():
            if line not in self._lines_reported:
                self._lines_reported.add(line)
                self._add_finding(sentence)
        if run.failure:
            is_same_fault = difference is not None and difference.kind is Kind.BETWEEN_RANKS and _is_refusal(run)
            if not is_same_fault:
                self._report_failure(run)
        elif is_comparable:
            numbers = counted(count_compared_numbers(run, self._reference), "printed number")
            add_once(self._report.compared, f"{counted(run.main.num_steps, 'step')} and {numbers} on {run.where}.")

    def _report_failure(self, run: Run) -> None:
        moment = f"After step {run.main.num_steps}" if run.main.updates else "Before its first step"
        sentence = f"{moment} on {run.where}, the program {run.failure}"
        if run.main.updates and "not in the same call" in sentence and "batch normalisation" not in sentence:
            sentence += (
                "\nIf the ranks took different branches, as at an early stop, that decision follows each rank's own "
                "metric. Compute it from all ranks' samples, with devshim.reduce or devshim.gather."
            )
        elif run.plan.nprocs > 1 and not _is_refusal(run) and re.search(r"Error: .*\b(shape|size)", run.failure or ""):
            sentence += (
                "\nIt runs on one rank. Each of several holds only its share of a batch, so write len(x) wherever a "
                "shape uses the batch size."
            )
        self._add_finding(sentence)

    def _try_unequal_shares(self, several: Run) -> None:
        """A mean of means is right on equal shares, so a batch size that the number of ranks divides would hide it."""
        all_updates = list(zip(*(trace.updates for trace in several.traces)))
        batches = [batch for updates in all_updates for batch in updates[0].batches[-1:] if not batch.is_own]
        if not self._is_reference_of_use or not batches or any(map(share_sizes, all_updates)):
            return
        whole = next(update.batches[-1] for update in self._reference.main.updates if update.batches)
        shapes = [(one.shape, other.shape) for one, other in zip(whole.tensors, batches[0].tensors)]
        size = next((one for pair in shapes for one, other in zip(*pair) if one != other), 0)
        nprocs = next((number for number in (2, 4, 5, 7) if size % number and size > number), None)
        if nprocs is not None and self._redo_reference(f"for {nprocs} ranks", min_batch_size=nprocs):
            self._follow("cpu", nprocs)

    def _run_naturally_and_resume(self, nprocs: int) -> None:
        restarts = choose_restarts(self._reference.main)
        if not restarts:
            self._skip("Resuming: the program doesn't call devshim.save between two of these steps.")
            if nprocs == 1:
                return
        natural: dict[str, Any] = {"role": Role.NATURAL, "nprocs": nprocs, "own_batch_factor": 1}
        save_points = tuple(restart.point for restart in restarts)
        unbroken = self._run("with its own random numbers", **natural, save_points=save_points)
        self._collect_warnings(unbroken)
        difference = find_first_difference(unbroken, None)
        if sentence := (difference.sentence if difference else find_unshared_order(unbroken)):
            self._add_finding(sentence)
        if unbroken.failure:
            self._report_failure(unbroken)
        elif nprocs > 1:
            add_once(self._report.compared, f"The {unbroken.where} with each other, with their own random numbers.")
        copies = {copy.save_point: copy for copy in unbroken.main.all(FilesCopied)}
        paths_never_loaded = set()
        for index, restart in enumerate(restarts):
            if index not in copies or sentence or unbroken.failure:
                self._skip(f"Resuming from {restart.describe()}: no sound run got there.")
            elif restart.path not in paths_never_loaded and not self._resume(restart, copies[index], unbroken, natural):
                paths_never_loaded.add(restart.path)
                self._skip(f"Resuming from {restart.path}: started again, the program doesn't devshim.load that file.")

    def _resume(self, restart: Restart, copy: FilesCopied, unbroken: Run, natural: dict[str, Any]) -> bool:
        """Restart the program from one copy of its checkpoints. Return whether it loaded any of them."""
        # One more update than is due shows whether a program that should end does.
        num_left = len(unbroken.main.updates) - min(file.num_updates for file in copy.saved.values()) + 1
        limits = {"restart_from": copy.folder, "max_optimizer_calls": num_left, "steps": num_left}
        resumed = self._run(f"resuming {restart.moment}".strip(), **natural, **limits)
        checksums = {load.checksum for load in resumed.main.all(Load) if load.step == 0 and load.checksum}
        loaded = [file for file in copy.saved.values() if file.checksum in checksums]
        if not loaded and not resumed.failure:
            return False
        self._collect_warnings(resumed)
        num_saved = max(file.num_updates for file in loaded or copy.saved.values())
        cause = compare_resumed(resumed, unbroken, num_saved)
        if cause and not resumed.failure and not self._repeats_itself(unbroken, natural):
            self._skip("Resuming: two unbroken runs already differ. Seed every generator that the program uses.")
            return True
        add_once(self._report.compared, f"Resuming from {restart.describe()}, on {resumed.where}.")
        if cause:
            step = unbroken.main.updates[num_saved - 1].step if num_saved else 0
            self._add_resume_finding(f"Resumed from {restart.describe()} after step {step}, on {resumed.where}", cause)
        return True

    def _repeats_itself(self, unbroken: Run, natural: dict[str, Any]) -> bool:
        self._repetition = self._repetition or self._run("repeating", **natural)
        return compare_resumed(self._repetition, unbroken, 0) is None

    def _add_resume_finding(self, start: str, cause: str) -> None:
        cure = cause.rpartition(". ")[2]
        if not any(finding.startswith("Resumed") and finding.endswith(cure) for finding in self._report.findings):
            self._add_finding(f"{start}: {cause}")

    def _describe_steering(self) -> None:
        plan, trace = self._reference.plan, self._reference.main
        notes = [note for fact, note in _NOTES.items() if trace.line_of(fact)]
        if any(draws.step > 0 for draws in trace.all(Draws)):
            notes.append("The runs that were compared with one rank got its random numbers, each rank its share.")
        if trace.line_of(events.CUT_PASS):
            notes.append(f"Each pass over a loader was cut to {counted(plan.steps_per_pass or 0, 'batch', 'batches')}.")
        if plan.own_batch_factor > 1:
            notes.append(
                f"The batch size is each rank's, so one rank was given batches {plan.own_batch_factor} times as large. "
                "The program's answer depends on the number of ranks."
            )
        inputs = sorted(plan.input_paths.intersection(load.path for load in trace.all(Load)))
        notes += [f"The program can't start without {path}, so each run loaded it." for path in inputs]
        for note in notes:
            add_once(self._report.notes, note)
        for site in plan.constant_draws:
            self._skip(
                f"What depends on the values of {site}: they can't be matched to one rank's, so they were replaced by "
                "a constant or the identity."
            )


def _spoils_metrics(difference: Difference, run: Run) -> bool:
    has_other_weights = "the weights of" in difference.sentence
    return difference.kind is Kind.SETUP or has_other_weights or run.plan.updates_by_hand


def _constants_for_doubtful_draws(run: Run, reference: Run) -> dict[str, float]:
    """Return a constant for each site whose draws didn't match the reference's, and for those that have one."""
    expected = {(draws.site, draws.step): draws for draws in reference.main.all(Draws)}
    constants: dict[str, float] = {}
    for rank, trace in enumerate(run.traces):
        for draws in trace.all(Draws):
            other = expected.get((draws.site, draws.step))
            # A DistributedSampler's ranks take turns, so their shares are not the parts of a batch in order.
            is_doubtful = draws.is_doubtful or (draws.was_sliced and has_own_batches(run))
            if other is not None and (is_doubtful or (rank == 0 and draws.num_draws != other.num_draws)):
                constants.setdefault(draws.site, other.constant if draws.bounds == other.bounds else 0)
    return constants and reference.plan.constant_draws | constants


def _ranks_available(backend: str, nprocs: int, sharded: bool) -> int:
    """Return `nprocs`, or 1 if the backend has no such number. Replica threads would share what verify patches."""
    chosen = get_backend(backend)
    try:
        launch = chosen.plan_sharded_launch(nprocs) if sharded else chosen.plan_launch(nprocs)
    except ValueError:
        return 1
    return 1 if launch.uses_replicas else nprocs


def _is_refusal(run: Run) -> bool:
    """Whether devshim stopped the run with an error of its own, which gives the cure."""
    return "with DevshimError" in (run.failure or "")
