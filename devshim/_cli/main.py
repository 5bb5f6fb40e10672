"""Chooses the subcommand. Each has a module here with `main(arguments)`, which returns the exit code."""

import difflib
import importlib
import sys

_SUBCOMMANDS = ("migrate", "run", "verify")
_USAGE_EXIT_CODE = 2


def main() -> int:
    arguments = sys.argv[1:]
    name = "describe"
    if arguments and not arguments[0].startswith("-"):
        word = arguments.pop(0)
        name = word.strip().lower()
        if name not in _SUBCOMMANDS:
            print(f"devshim: {word!r} is not a subcommand. {_suggest(word)}", file=sys.stderr)
            return _USAGE_EXIT_CODE
    exit_code: int = importlib.import_module(f".{name}", __package__).main(arguments)
    return exit_code


def _suggest(word: str) -> str:
    choices = f"The subcommands are {', '.join(_SUBCOMMANDS)}. See `devshim --help`."
    if word.endswith(".py"):
        return f"Did you mean `devshim run {word}`? {choices}"
    if matches := difflib.get_close_matches(word.lower(), _SUBCOMMANDS, n=1):
        return f"Did you mean `devshim {matches[0]}`? {choices}"
    return choices
