"""Runs `devshim.verify` on every correct and faulty program of its tests, including those that CI leaves out.

python benchmarks/verify_table.py [--backend xla] [--steps 20] [part of a name ...]
"""

import argparse
import contextlib
import io
import re
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from tools.verify.cases import CORRECT, FAULTY, verify_case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", help="a backend to run on besides the CPU")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    options = parser.parse_args()
    cases = {name: (case, None) for name, case in CORRECT.items()} | FAULTY
    num_wrong = 0
    for name, (case, pattern) in cases.items():
        if options.names and not any(part in name for part in options.names):
            continue
        started_at = time.monotonic()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as progress:
            report = verify_case(case, options.steps, [options.backend])
        is_right = (
            report.ok if pattern is None else len(report.findings) == 1 and re.search(pattern, report.findings[0])
        )
        verdict = "WRONG" if not is_right else "no finding" if pattern is None else "found"
        num_runs = len(progress.getvalue().splitlines())
        print(f"{name:40} {verdict:10} {num_runs:2} runs {time.monotonic() - started_at:5.1f} s", flush=True)
        if not is_right:
            num_wrong += 1
            print(progress.getvalue(), report, sep="", flush=True)
    return 1 if num_wrong else 0


if __name__ == "__main__":
    sys.exit(main())
