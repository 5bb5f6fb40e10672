"""Checks that a script gives the same answer on several ranks, on each backend, and after a resume.

It runs the script several times, for a few steps each. What the runs write to files is discarded.
"""

import argparse
import sys

from .._launch import run_script
from .._tools.verify import verify
from .._utils.errors import DevshimError
from .run import INTERRUPTED_EXIT_CODE, add_script_arguments, find_script


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "devshim verify", "%(prog)s [options] (script.py | -m module) [args ...]", __doc__, allow_abbrev=False
    )
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="the most steps to compare (default: 20)")
    parser.add_argument(
        "--nprocs", type=int, metavar="N", help="the number of ranks (default: one that the batches allow)"
    )
    parser.add_argument(
        "--backend", action="append", metavar="B", help="a backend to run on; cpu leaves out the others (default: all)"
    )
    parser.add_argument("--sharded", action="store_true", help="for a script that calls devshim.shard()")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="how long a run may go without a step before it counts as hung"
    )
    add_script_arguments(parser)
    options = parser.parse_args(arguments)
    script = find_script(parser, options)
    try:
        report = verify(
            run_script,
            (script,),
            steps=options.steps,
            nprocs=options.nprocs,
            backends=options.backend,
            sharded=options.sharded,
            timeout=options.timeout,
        )
    except KeyboardInterrupt:
        print("devshim: interrupted", file=sys.stderr)
        return INTERRUPTED_EXIT_CODE
    except (ValueError, DevshimError) as error:
        parser.error(str(error))
    return 0 if report.ok else 1
