"""`devshim migrate`."""

import argparse
import importlib.util
import sys
from pathlib import Path


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="devshim migrate",
        description="Port scripts and notebooks from one CUDA device, DDP or torch_xla to devshim. The edits go to "
        "stdout as a diff, and notes on the lines that need your thought go to stderr. Your code is never run.",
    )
    parser.add_argument("--write", action="store_true", help="change the files, and don't only show the diff")
    parser.add_argument("paths", nargs="+", metavar="PATH", type=Path, help="a script, a notebook or a folder")
    options = parser.parse_intermixed_args(arguments)
    if missing := [name for name in ("libcst", "nbformat") if importlib.util.find_spec(name) is None]:
        print(f"devshim migrate needs {' and '.join(missing)}. Run: pip install 'devshim[migrate]'", file=sys.stderr)
        return 1
    from .._tools.migrate import migrate

    files = changed = notes = errors = 0
    for outcome in migrate([path.expanduser() for path in options.paths], write=options.write):
        print(outcome.diff, end="", flush=True)
        for line in [outcome.error] if outcome.error else outcome.notes:
            print(line, file=sys.stderr)
        files += 1
        changed += 1 if outcome.diff else 0
        errors += 1 if outcome.error else 0
        notes += len(outcome.notes)

    summary = f"{changed} of {_count(files, 'file')} {'changed' if options.write else 'would change'}"
    summary += f", with {_count(notes, 'note')}."
    if errors:
        summary += f" {_count(errors, 'file')} could not be ported."
    if changed:
        summary += " Next, follow the notes and run `devshim verify`." if options.write else " Pass --write to do it."
    print(f"devshim: {summary}", file=sys.stderr)
    return 1 if errors else 0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
