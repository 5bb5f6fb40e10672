"""Launches one run of the user's program, and reads what its ranks recorded."""

import contextlib
import dataclasses
import io
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._launch.spawn import launch
from ..._runtime.control import DEFAULT_TIMEOUT
from ..._utils.errors import RankTimeout
from ..._utils.frames import is_user_file
from ..._utils.text import counted, format_ranks
from .events import Fact, Trace, output_file
from .plan import RunPlan
from .sandbox import Sandbox
from .watch import watch_program

_OUTPUT_LINES_SHOWN = 3


@dataclasses.dataclass
class Run:
    plan: RunPlan
    traces: list[Trace]  # By rank.
    failure: str | None  # Completes the phrase "The program ...".
    has_hung: bool = False

    @property
    def main(self) -> Trace:
        return self.traces[0]

    @property
    def where(self) -> str:
        return describe_world(self.plan)

    @property
    def has_own_batches(self) -> bool:
        """Whether the program says that each rank has batches of its own."""
        batches = [batch for update in self.main.updates for batch in update.batches[-1:]]
        return any(batch.is_own for batch in batches) if batches else bool(self.main.line_of(Fact.DISTRIBUTED_SAMPLER))


def describe_world(plan: RunPlan) -> str:
    return f"{counted(plan.nprocs, f'{plan.backend} rank')}{', sharded' if plan.sharded and plan.nprocs > 1 else ''}"


class Runner:
    """Runs `fn(rank, *args)`. Each run records in a new folder inside the sandbox's scratch folder."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], sandbox: Sandbox) -> None:
        self._fn = fn
        self._args = args
        self._sandbox = sandbox
        self._numbers = itertools.count(1)
        self._slow_imports = {watch_program.__module__}

    def run(self, plan: RunPlan, purpose: str) -> Run:
        number = next(self._numbers)
        print(f"devshim verify: run {number}, on {describe_world(plan)}: {purpose} ...", end="", file=sys.stderr)
        sys.stderr.flush()
        started_at = time.monotonic()
        plan = dataclasses.replace(plan, folder=self._sandbox.scratch / str(number))
        plan.folder.mkdir()
        try:
            run = _read_run(plan, self._launch(plan), self._sandbox)
        except BaseException:
            print(file=sys.stderr)
            raise
        self._slow_imports.update(run.main.end.slow_imports if run.main.end else ())
        outcome = "failed" if run.failure else counted(run.main.num_steps, "step")
        print(f" {outcome} ({time.monotonic() - started_at:.1f} s)", file=sys.stderr, flush=True)
        return run

    def _launch(self, plan: RunPlan) -> BaseException | None:
        from ..._launch.supervisor import preload  # It can't be imported on Windows.

        for module in self._slow_imports:
            preload(module)
        # This drops what a launch prints before the ranks are watched, such as its start-up line.
        quiet_stdout = contextlib.redirect_stdout(io.StringIO())
        quiet_stderr = contextlib.redirect_stderr(io.StringIO())
        hidden = frozenset(map(Path, plan.hidden_paths))
        sandbox = dataclasses.replace(self._sandbox, hidden=hidden, restored=plan.restart_from)
        # Every run starts from the same seed, and the caller's generator stays as it is.
        with sandbox.fresh_files(), torch.random.fork_rng(devices=[]), quiet_stdout, quiet_stderr:
            torch.default_generator.manual_seed(0)
            try:
                launch(
                    watch_program,
                    (plan, sandbox, self._fn, self._args),
                    nprocs=plan.nprocs,
                    backend=plan.backend,
                    timeout=plan.seconds_without_progress or DEFAULT_TIMEOUT,
                    sharded=plan.sharded,
                    sandbox=sandbox,
                )
            except (Exception, SystemExit) as error:
                return error
        return None


def _read_run(plan: RunPlan, error: BaseException | None, sandbox: Sandbox) -> Run:
    traces = [Trace.read(plan.folder, rank) for rank in range(plan.nprocs)]
    if not output_file(plan.folder, 1).exists():  # Under SPMD, one process drives all devices.
        del traces[1:]
    end = traces[0].end
    # Once rank 0 has been stopped, the others may well miss it.
    if error is None or (end is not None and end.was_stopped):
        return Run(plan, traces, None)
    ranks_by_line: dict[str, list[int]] = {}
    for rank, trace in enumerate(traces):
        if line := trace.line_of(Fact.STUCK):
            ranks_by_line.setdefault(line, []).append(rank)
    if ranks_by_line:
        places = "; ".join(f"{format_ranks(ranks)} at {line}" for line, ranks in ranks_by_line.items())
        failure = f"hangs: it took no step for {plan.seconds_without_progress:g} s ({places})."
        return Run(plan, traces, failure, has_hung=True)
    if isinstance(error, RankTimeout):
        # The last line advises a timeout that is not the user's.
        return Run(plan, traces, "hangs: " + str(error).rpartition("\n")[0], has_hung=True)
    return Run(plan, traces, "\n".join(filter(None, [_describe_error(plan, error), sandbox.explain_refusal(error)])))


def _describe_error(plan: RunPlan, error: BaseException) -> str:
    if isinstance(error, SystemExit) or "sys.exit" in str(error):
        output = output_file(plan.folder, 0)
        last_lines = output.read_text(errors="replace").splitlines()[-_OUTPUT_LINES_SHOWN:] if output.exists() else []
        return "\n".join([f"exits early, with {error}." + " Its last output was:" * bool(last_lines), *last_lines])
    frames = traceback.extract_tb(error.__traceback__)
    # A frame with a rank in its name is the outermost that the rank had. Those before it are the caller's.
    first = next((index for index, frame in enumerate(frames) if ", on rank " in frame.name), len(frames))
    user_frames = [frame for frame in frames[first:] if is_user_file(frame.filename)]
    own_frames = [frame for frame in user_frames if "-packages" not in frame.filename] or user_frames
    location = f" at {own_frames[-1].filename}:{own_frames[-1].lineno}" if own_frames else ""
    notes = getattr(error, "__notes__", []) if plan.nprocs > 1 else []
    return "\n".join([f"fails{location} with {type(error).__name__}: {error}", *notes])
