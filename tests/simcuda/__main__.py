"""Runs a command on simulated GPUs, as in: python tests/simcuda --devices 2 python -m pytest -m cuda"""

import argparse
import os
import shlex
import sys

if not __package__:
    # Python was given this folder, and put it on the path in place of the one that holds the package.
    sys.path[0] = os.path.dirname(os.path.abspath(sys.path[0]))

from simcuda import build


def main():
    parser = argparse.ArgumentParser(prog="simcuda", description=__doc__)
    parser.add_argument("--devices", type=int, default=build.DEFAULT_DEVICES, help="how many GPUs (%(default)s)")
    parser.add_argument(
        "--optional",
        action="store_true",
        help="if this machine can't have the simulator, say why and succeed, unless the variable CI is set",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name a command to run")
    try:
        variables = os.environ | build.environment(arguments.devices)
    except (build.BuildError, ValueError) as error:
        if isinstance(error, build.Unavailable) and arguments.optional and not os.environ.get("CI"):
            print(f"NOT RUN: {shlex.join(arguments.command)}\n{error}")
            return
        sys.exit(str(error))
    # The library fits this interpreter's torch, so "python" and "pytest" must be this environment's.
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    try:
        os.execvpe(arguments.command[0], arguments.command, variables)
    except OSError as error:
        sys.exit(f"Can't run {arguments.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
