"""Decides which runs to make, and collects what their comparisons say.

1. The reference runs on one CPU rank.
2. Followers run on several CPU ranks, and on each other backend, with the reference's weights and random numbers.
3. A natural run has its own, as the user's run will. Its ranks must agree, and its checkpoints are copied.
4. The program is restarted from each copy, and must go on as the natural run did.

A difference counts only once a repetition of the expected run has shown that rounding and clocks don't explain it.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..._backends import get_backend
from ..._utils.text import counted
from .causes import Cause, explain_between_ranks, explain_difference, explain_number, find_fault_in_sharing
from .comparison import Comparison, Difference
from .events import Draws, Fact, FilesCopied, Load, Trace
from .plan import Role, RunPlan, SavePoint, Trial
from .reference import make_reference
from .report import Verification, add_once, percent
from .resume import (
    FORGOTTEN_VALUE,
    Restart,
    choose_restarts,
    explain_resumed,
    moments_before_a_skipped_write,
    paths_loaded_at_start,
)
from .runs import Run, Runner

# A run hangs if it makes no progress for this long, and for ten times the reference's longest pause.
_MIN_SECONDS_WITHOUT_PROGRESS = 30.0
_MIN_SECONDS_WITH_COMPILING = 300.0
_MAX_FINDINGS_OF_A_KIND = 5
_SETBACK_NOTE = "After the checkpoint, each step was undone and the weights were set back, to make the metrics worse."
_TURNED_OFF = {Fact.DROPOUT: "dropout", Fact.AUTOCAST: "autocast", Fact.WORKERS: "DataLoader workers"}
_NOT_COMPARED = {
    Fact.COMPILE: "What torch.compile changes, at {}: it was off. devshim.backward can't read a compiled loss.",
    Fact.PROGRESS_BAR: "The numbers in progress bars.",
    Fact.TOO_MANY_FILES: "Some of the files that the program writes: there are too many.",
}


class Procedure:
    def __init__(self, runner: Runner, plan: RunPlan, timeout: float | None) -> None:
        self._runner = runner
        self._first_plan = dataclasses.replace(plan, seconds_without_progress=timeout)
        self._timeout = timeout
        self._report = Verification()
        self._control: Trace | None = None
        self._unjudged: dict[str, str] = {}  # One sentence for each line or file.
        self._is_reference_of_use = True  # For runs on several ranks.
        self._origins_reported: set[tuple[str, bool]] = set()  # So that each backend doesn't repeat them.

    def verify(self, nprocs: int | None, other_backends: list[str]) -> Verification:
        self._reference = make_reference(self._runner, self._first_plan, nprocs)
        if not self._check_reference():
            return self._report
        nprocs = self._reference.plan.imitated_ranks
        several = self._follow("cpu", nprocs) if nprocs > 1 else self._reference
        works_on_several = self._report.ok
        for backend in other_backends:
            available = _ranks_available(backend, nprocs, self._reference.plan.sharded)
            self._follow(backend, available if works_on_several and self._is_reference_of_use else 1)
        self._run_naturally(nprocs if works_on_several else 1, self._choose_restarts(several))
        self._describe_changes()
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
            "max_updates": _limit_for(reference.main),
        }
        return self._runner.run(dataclasses.replace(reference.plan, **(defaults | changes)), purpose)

    def _check_reference(self) -> bool:
        """Say what the reference leaves out. Return whether it can be compared with."""
        reference = self._reference
        trace = reference.main
        if reference.failure or trace.end is None:
            self._add_finding(f"On one cpu rank, the program {reference.failure or 'ends its own process.'}")
            self._skip("Everything: the program must first run on one cpu rank.")
            return False
        if not trace.updates:
            line = trace.line_of(Fact.BACKWARD)
            self._add_finding(
                f"The program takes no step that verify can see. It runs a backward pass at {line}, but no optimizer "
                "steps, and no parameter is changed in place. Use an optimizer from torch.optim."
                if line
                else "The program takes no step: it runs no backward pass. Pass the arguments that make it train."
            )
            self._skip("Everything: there is no step to compare.")
            return False
        if not any(gradient.nan_to_num(0, 0, 0).any() for update in trace.updates for gradient in update.gradients):
            self._skip("The gradients: all are zero or not finite, on one rank too, so their agreement proves nothing.")
        for line in trace.end.idle_optimizers:
            self._skip(f"The optimizer made at {line}: it took no step in this many steps.")
        if reference.plan.updates_by_hand:
            self._skip("The learning rate and the optimizer's state: the update is hand-written.")
        if trace.end.was_stopped:
            reason = "" if trace.num_steps == reference.plan.steps else ", where storing more weights was too much"
            self._skip(f"What the program does after step {trace.num_steps}{reason}.")
        self._skip(
            "Values and decisions that have no effect in these steps, such as an early stop that is still patient."
        )
        return True

    def _follow(self, backend: str, nprocs: int) -> Run:
        """Compare a run on these ranks with the reference, and report on it."""
        follow = functools.partial(self._run, role=Role.FOLLOWER, backend=backend, nprocs=nprocs)
        run = follow("comparing")
        if self._compare_with_reference(run, with_control=False).differs and self._make_doubtful_draws_constant(run):
            run = follow("comparing")
        if _is_refusal(run):
            self._report_failure(run)
            return run
        cause = find_fault_in_sharing(run, self._reference)
        comparison = self._compare_with_reference(run, with_control=cause is None)

        def does_cure(trial: Trial) -> bool:
            assert comparison.difference is not None
            cured = follow("trying a cure", trial=trial, max_updates=comparison.difference.update + 1)
            return not cured.failure and self._compare_with_reference(cured).difference is None

        if cause is None and not comparison.program_repeats:
            cause = Cause(f"The steps on {run.where}: two runs on one rank already differ. Seed the program.", False)
        elif cause is None and comparison.difference:
            cause = explain_difference(comparison, does_cure)
        if cause is not None:
            (self._add_finding if cause.is_fault else self._skip)(cause.sentence)
            self._is_reference_of_use &= cause.is_fault
        if run.main.updates and (cause is None or not cause.spoils_metrics):
            self._report_output(comparison, f"On {run.where}", "one cpu rank", with_files=cause is None)
        if run.failure:
            self._report_failure(run)
        return run

    def _compare_with_reference(self, run: Run, with_control: bool = True) -> Comparison:
        def get_control() -> Trace:
            if self._control is None:
                self._control = self._run("measuring what rounding can change", role=Role.CONTROL, is_slowed=True).main
            return self._control

        return _compare(run, [self._reference.main] * len(run.traces), get_control if with_control else None)

    def _make_doubtful_draws_constant(self, run: Run) -> bool:
        """The reference's random numbers may have gone to the wrong samples. Return whether it was run again."""
        expected = {draws.site: draws for draws in self._reference.main.all(Draws)}
        constants = {
            draws.site: expected[draws.site].constant
            for trace in run.traces
            for draws in trace.all(Draws)
            # A DistributedSampler's ranks take turns, so their shares are not the parts of a batch in order.
            if draws.is_doubtful or (draws.is_per_sample and run.has_own_batches)
            if draws.site in expected and draws.site not in run.plan.constant_draws
        }
        if not constants:
            return False
        plan = dataclasses.replace(self._reference.plan, constant_draws=self._reference.plan.constant_draws | constants)
        again = self._runner.run(plan, "the reference, with constant noise")
        if again.failure or not again.main.updates:
            return False
        self._reference, self._control = again, None
        return True

    def _report_output(self, comparison: Comparison, start: str, other: str, with_files: bool = True) -> None:
        """Report on the printed numbers and the files of a run whose samples and weights are right."""
        run, printed, files = comparison.run, comparison.printed, comparison.files
        is_resumed = run.plan.restart_from is not None
        findings = {}
        for origin, pair in list(printed.mismatches.items())[:_MAX_FINDINGS_OF_A_KIND]:
            assert isinstance(pair.line.moment, int)
            findings[origin] = (
                f"{start}, after step {comparison.expected[0].step_after(pair.line.moment)}, {origin} gives "
                f'{pair.actual.text} in "{pair.line.text.strip()[:200]}", where {other} has {pair.expected.text}. '
                f"{FORGOTTEN_VALUE if is_resumed else explain_number(run, pair)}"
            )
        for path, text in list(files.differences.items())[: _MAX_FINDINGS_OF_A_KIND * with_files]:
            cause = "The steps are the same, so it has one rank's results, or every rank writes to it."
            findings[path] = (
                f"{start}, compared with {other}, {path} {text}. {FORGOTTEN_VALUE if is_resumed else cause}"
            )
        for origin, sentence in findings.items():
            if (origin, is_resumed) not in self._origins_reported:
                self._origins_reported.add((origin, is_resumed))
                self._add_finding(sentence)
        for origin, reason in [*printed.skipped.items(), *list(files.skipped.items())[:_MAX_FINDINGS_OF_A_KIND]]:
            self._unjudged.setdefault(origin, f"Some output of {origin}: {reason}.")
        if steps := ", ".join(map(str, sorted(comparison.steps_with_ties))):
            self._skip(
                f"The gradients of step {steps}: they differ by up to 5%, as a ReLU's input near 0 can make them."
            )
        if comparison.typical_noise > 0.005:
            self._skip(f"Differences of less than {percent(comparison.typical_noise)}: rounding changes that much.")
        counts = f"{counted(printed.count, 'printed number')} and {counted(len(files.compared), 'file')}"
        add_once(self._report.compared, f"{start}: {counted(run.main.num_steps, 'step')}, {counts}.")

    def _report_failure(self, run: Run) -> None:
        moment = f"After step {run.main.num_steps}" if run.main.updates else "Before its first step"
        sentence = f"{moment} on {run.where}, the program {run.failure}"
        if run.plan.nprocs > 1 and not _is_refusal(run) and re.search(r"Error: .*\b(shape|size)", run.failure or ""):
            sentence += "\nIt runs on one rank. Each of several holds len(x) samples, which is less than batch_size."
        self._add_finding(sentence)

    def _was_steered(self) -> bool:
        trace = self._reference.main
        return any(map(trace.line_of, _TURNED_OFF)) or any(draws.is_in_loop for draws in trace.all(Draws))

    def _choose_restarts(self, other_run: Run) -> list[Restart]:
        restarts = choose_restarts(self._reference.main)
        if not restarts:
            self._skip("Resuming: the program doesn't call devshim.save between two of these steps.")
        new_names = paths_loaded_at_start(self._reference.main) - paths_loaded_at_start(other_run.main)
        if other_run.main.updates and any(restart.path in new_names for restart in restarts):
            self._skip("Resuming: the checkpoint has another name in each run.")
            return []
        return restarts

    def _run_naturally(self, nprocs: int, restarts: list[Restart]) -> None:
        if not restarts:
            if nprocs > 1 and (self._was_steered() or not self._is_reference_of_use):
                self._run_unbroken(nprocs, [], None)
            return
        # A best score that the checkpoint forgot shows only if the next score is worse. If none is, make it so.
        setback = max(restart.point.num_updates for restart in restarts)
        gets_worse = bool(moments_before_a_skipped_write(self._reference.main))
        for setback_after in (None, setback) if gets_worse else (setback,):
            unbroken = self._run_unbroken(nprocs, restarts, setback_after)
            if unbroken is None:
                self._skip("Resuming: no sound run got to a checkpoint.")
            if unbroken is None or not self._restart_from_each(restarts, unbroken):
                return
            restarts = [restart for restart in restarts if restart.point.num_updates == setback]

    def _run_unbroken(self, nprocs: int, restarts: list[Restart], setback_after: int | None) -> Run | None:
        """Return the run, unless it has a fault."""
        natural = {"role": Role.NATURAL, "nprocs": nprocs, "save_points": tuple(each.point for each in restarts)}
        run = self._run("with its own random numbers", **natural, setback_after=setback_after)
        if run.failure and setback_after is not None and len(run.main.updates) > setback_after:
            return self._run_unbroken(nprocs, restarts, None)  # The program may insist on getting better.
        if run.failure:
            self._report_failure(run)
            return None
        if difference := Comparison(run, [run.main] * nprocs).difference:
            cause = explain_between_ranks(run, difference)
            self._add_finding(cause.sentence if cause else _describe_parting(run, difference))
            return None
        if nprocs > 1:
            add_once(self._report.compared, f"The {run.where} with each other, with their own random numbers.")
        return run

    def _restart_from_each(self, restarts: list[Restart], unbroken: Run) -> bool:
        """Stop at the first finding. Return whether the program did resume, and had none."""
        copies = {copy.save_point: copy for copy in unbroken.main.all(FilesCopied)}
        plan = dataclasses.replace(unbroken.plan, is_slowed=True)
        repeat = functools.cache(lambda: self._runner.run(plan, "repeating the unbroken run").main)
        num_findings = len(self._report.findings)
        paths_never_loaded = set()
        for index, restart in enumerate(restarts):
            if index not in copies:
                self._skip(f"Resuming from {restart.describe()}: the run with its own random numbers didn't get there.")
            elif restart.path in paths_never_loaded or not self._resume(restart, copies[index], unbroken, repeat):
                paths_never_loaded.add(restart.path)
                self._skip(f"Resuming from {restart.path}: started again, the program doesn't devshim.load that file.")
            if len(self._report.findings) > num_findings:
                if unbroken.plan.setback_after is not None:
                    self._report.notes.append(_SETBACK_NOTE)
                return False
        return any(restart.path not in paths_never_loaded for restart in restarts)

    def _resume(self, restart: Restart, copy: FilesCopied, unbroken: Run, repeat: Callable[[], Trace]) -> bool:
        """Restart the program from one copy of its files. Return whether it loaded any of the checkpoints."""

        def run_from(num_saved: int) -> Run:
            setback_after = unbroken.plan.setback_after
            plan = dataclasses.replace(
                unbroken.plan,
                save_points=(),
                restart_from=copy.folder,
                max_updates=_limit_for(unbroken.main) - num_saved,
                setback_after=None if setback_after is None else setback_after - num_saved,
            )
            return self._runner.run(plan, f"resuming {restart.moment}".strip())

        latest = max(file.num_updates for file in copy.saved)
        run = run_from(latest)
        checksums = {load.checksum for load in run.main.all(Load) if load.num_updates == 0 and load.checksum}
        loaded = [file for file in copy.saved if file.checksum in checksums]
        if not loaded and not run.failure:
            return False
        line, _, num_saved = max(loaded or copy.saved, key=lambda file: file.num_updates)
        if num_saved != latest:
            run = run_from(num_saved)
        comparison = _compare(run, unbroken.traces, repeat, num_saved)
        start = f"Resumed on {run.where} from {restart._replace(point=SavePoint(line, num_saved)).describe()}"
        if not comparison.program_repeats:
            self._skip("Resuming: two unbroken runs already differ. Seed every generator that the program uses.")
        elif comparison.difference or run.failure:
            cause = explain_resumed(comparison, comparison.difference) if comparison.difference else f"it {run.failure}"
            self._add_finding(f"{start}, after step {unbroken.main.step_after(num_saved)}: {cause}")
        else:
            self._report_output(comparison, start, "the unbroken run")
        return True

    def _describe_changes(self) -> None:
        plan, trace = self._reference.plan, self._reference.main
        notes = self._report.notes
        if turned_off := [name for fact, name in _TURNED_OFF.items() if trace.line_of(fact)]:
            notes.append(f"The runs that were compared with one rank had no {', no '.join(turned_off)}.")
        if any(draws.is_in_loop for draws in trace.all(Draws)):
            notes.append("The runs that were compared with one rank got its random numbers, each rank its share.")
        if trace.line_of(Fact.CUT_PASS):
            batches = counted(plan.steps_per_pass or 0, "batch", "batches")
            self._skip(f"The rest of each epoch, which was cut to {batches}. A short last batch stayed short.")
        if line := trace.line_of(Fact.DISTRIBUTED_SAMPLER):
            self._skip(f"The samples that the DistributedSampler at {line} repeats, to even out the ranks.")
        self._report.not_compared += self._unjudged.values()
        if self._reference.has_own_batches and plan.imitated_ranks > 1:
            notes.append(
                f"The batch size is each rank's, so one rank was given batches {plan.imitated_ranks} times as large. "
                "The program's answer depends on the number of ranks."
            )
        inputs = sorted(plan.input_paths.intersection(load.path for load in trace.all(Load)))
        notes += [f"The program can't start without {path}, so each run loaded it." for path in inputs]
        for fact, sentence in _NOT_COMPARED.items():
            if line := trace.line_of(fact):
                self._skip(sentence.format(line))
        for site in plan.constant_draws:
            self._skip(f"What depends on the values of {site}: they can't be matched to one rank's, and were constant.")


def _compare(
    run: Run, expected: Sequence[Trace], get_control: Callable[[], Trace] | None, skipped_updates: int = 0
) -> Comparison:
    comparison = Comparison(run, expected, None, skipped_updates)
    return (
        Comparison(run, expected, get_control(), skipped_updates) if get_control and comparison.differs else comparison
    )


def _limit_for(expected: Trace) -> int:
    """One more update than is due shows whether a program that should end does."""
    return len(expected.updates) + expected.has_finished


def _describe_parting(run: Run, difference: Difference) -> str:
    step = run.main.step_after(difference.update + 1)
    return f"Step {step} on {run.where}: on rank {difference.rank}, compared with rank 0, {difference.text}."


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
