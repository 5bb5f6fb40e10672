"""Decides which of the user's checkpoints a run doesn't get, so that it doesn't resume from a real run."""

import dataclasses
import glob
import os
import re
from pathlib import Path

from .events import Load, Save
from .plan import RunPlan
from .runs import Run


def plan_retry_with_other_files(run: Run) -> tuple[RunPlan, str] | None:
    """Return a plan and its purpose, if the run met a checkpoint of the user's or failed for want of a file."""
    plan = run.plan
    loads = run.main.all(Load)
    used = {load.path for load in loads} | {save.path for save in run.main.all(Save)}
    if met := {name for path in used for name in _series_of(path)} - plan.hidden_paths - plan.input_paths:
        return _hide(plan, met)
    if not run.failure:
        return None
    if loads and loads[-1].checksum is None and "FileNotFoundError" in run.failure:
        path = loads[-1].path
        if path in plan.input_paths or not ("://" in path or os.path.exists(path)):
            return None
        # The program may have looked for its newest checkpoint among folders, such as out/epoch-7.
        folder = os.path.dirname(path)
        is_numbered = re.search(r"\d", os.path.basename(folder)) and not Path.cwd().is_relative_to(folder)
        folders = _series_of(folder) if is_numbered else set()
        if folders - plan.hidden_paths - plan.input_paths:
            return _hide(plan, folders)
        neighbours = {name for name in _series_of(path) if os.path.dirname(name) == folder}
        return _show(plan, {path, *neighbours, *folders}, path)
    return None


def plan_retry_with_all_files(run: Run) -> tuple[RunPlan, str] | None:
    """The last resort for a run that failed: it may look for its data by listing a folder."""
    hidden = run.plan.hidden_paths
    return _show(run.plan, set(hidden), min(hidden)) if run.failure and hidden else None


def _hide(plan: RunPlan, paths: set[str]) -> tuple[RunPlan, str]:
    return dataclasses.replace(plan, hidden_paths=plan.hidden_paths | paths), f"hiding {min(paths)}"


def _show(plan: RunPlan, paths: set[str], example: str) -> tuple[RunPlan, str]:
    changed = dataclasses.replace(plan, hidden_paths=plan.hidden_paths - paths, input_paths=plan.input_paths | paths)
    return changed, f"with {example}"


def _series_of(path: str) -> set[str]:
    """Return the user's files whose name and folder's name differ from this one's only in numbers."""
    if "://" in path:
        return set()
    folder = Path(path).parent
    head = folder if Path.cwd().is_relative_to(folder) else folder.parent  # The working folder's name stays as it is.
    name = os.path.relpath(path, head)
    candidates = glob.glob("*".join(map(glob.escape, re.split(r"\d+", name))), root_dir=head)
    return {os.path.join(head, each) for each in candidates if without_numbers(each) == without_numbers(name)}


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)
