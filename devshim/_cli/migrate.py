"""`devshim migrate`."""

import argparse
import gc
import importlib.util
import io
import shlex
import sys
from pathlib import Path


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="devshim migrate",
        description="Port scripts and notebooks from one CUDA device, DDP or torch_xla to devshim. The edits go to "
        "stdout as a diff, and notes on the lines that were left go to stderr. Your code is never run.",
    )
    parser.add_argument("--write", action="store_true", help="change the files, and don't only show the diff")
    parser.add_argument("paths", nargs="+", metavar="PATH", type=Path, help="a script, a notebook or a folder")
    options = parser.parse_intermixed_args(arguments)
    if importlib.util.find_spec("nbformat") is None:
        print("devshim migrate needs nbformat. Run: pip install 'devshim[migrate]'", file=sys.stderr)
        return 1
    from .._tools.migrate import migrate

    gc.freeze()  # Syntax trees set off many collections, and each would go through all of torch's objects.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A diff may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    changed = []
    files = notes = errors = 0
    for outcome in migrate([path.expanduser() for path in options.paths], write=options.write):
        print(outcome.diff, end="", flush=True)
        for line in [outcome.error] if outcome.error else outcome.notes:
            print(line, file=sys.stderr)
        files += 1
        changed += [outcome.path] if outcome.diff else []
        errors += 1 if outcome.error else 0
        notes += len(outcome.notes)
    gc.unfreeze()

    summary = f"{len(changed)} of {_count(files, 'file')} {'changed' if options.write else 'would change'}"
    summary += f", with {_count(notes, 'note')}."
    if errors:
        summary += f" {_count(errors, 'file')} could not be ported."
    print(f"devshim: {summary}", file=sys.stderr)
    if changed:
        print(_next_steps(changed, options.write), file=sys.stderr)
    return 1 if errors else 0


def _next_steps(changed: list[Path], were_written: bool) -> str:
    script = shlex.quote(str(changed[0])) if len(changed) == 1 else "SCRIPT"
    steps = f"run `devshim verify {script}` to check the port, and `devshim run {script}` to train."
    if all(path.suffix.lower() == ".ipynb" for path in changed):
        steps = "put the training in a function. `devshim.verify(train)` checks it, and `devshim.spawn(train)` runs it."
    first = "Next," if were_written else "Pass --write to make the edits. Then"
    return (
        f"{first} {steps}\n"
        "Every rank will print, and its losses and metrics cover only its share of each batch. Write "
        "`from devshim import print` to hear rank 0 alone, and combine the numbers with `devshim.reduce`."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
