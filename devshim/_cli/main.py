"""Chooses the subcommand. Each has a module here with `main(arguments)`, which returns the exit code."""

import importlib
import sys

_SUBCOMMANDS = ("migrate", "run", "verify")


def main() -> int:
    arguments = sys.argv[1:]
    name = arguments.pop(0) if arguments and arguments[0] in _SUBCOMMANDS else "describe"
    exit_code: int = importlib.import_module(f".{name}", __package__).main(arguments)
    return exit_code
