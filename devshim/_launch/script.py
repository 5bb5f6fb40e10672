"""Runs a whole script or module as `__main__` in a rank, as `python` would run it."""

import builtins
import importlib.util
import os
import sys
import threading
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple

from .._utils import compat


class ScriptExit(SystemExit):
    """A script's `sys.exit` with a code other than 0. The launcher ends the program with the same code."""


class Script(NamedTuple):
    """What follows `python` on a command line."""

    target: str  # A path, or a module's name.
    arguments: list[str]
    source: bytes | None  # A file is read once, so that all ranks run the same text. None for a module.
    import_folder: str  # What `python` would put first in `sys.path`.

    @staticmethod
    def find(target: str, arguments: Sequence[str] = (), *, is_module: bool = False) -> "Script":
        """Look for the script, in the caller, without running any of it. Raise a `ValueError` if it isn't there."""
        if is_module:
            return Script(target, list(arguments), None, os.getcwd())
        path = os.path.expanduser(target)
        if path.endswith(".ipynb"):
            raise ValueError(f"{target} is a notebook. Call devshim.spawn() in it, or export it as a script.")
        try:
            with open(path, "rb") as file:
                source = file.read()
        except OSError as error:
            raise ValueError(f"{target} can't be read: {error.strerror}. Pass a Python file, or -m MODULE.") from None
        return Script(path, list(arguments), source, os.path.dirname(os.path.realpath(path)))


def run_script(rank: int, script: Script) -> None:
    """Run the script as `__main__`, which it stays for the rest of this process's life. `spawn` can call this."""
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    _become_main(main, script)
    code = _load_code(main, script)
    try:
        exec(code, vars(main))
    except SystemExit as system_exit:
        if type(system_exit) is not SystemExit:  # A subclass has a meaning of its own, such as a stop by a signal.
            raise
        if system_exit.code not in (None, 0):
            raise ScriptExit(system_exit.code) from None


def _load_code(main: types.ModuleType, script: Script) -> types.CodeType:
    """Compile the script, and give `main` the attributes that say where it came from."""
    if script.source is not None:
        main.__file__ = os.path.abspath(script.target)
        main.__loader__ = SourceFileLoader("__main__", main.__file__)
        return compile(script.source, main.__file__, "exec", dont_inherit=True)
    spec = _find_module(script.target)
    loader: Any = spec.loader
    vars(main).update(__spec__=spec, __loader__=loader, __package__=spec.parent, __file__=spec.origin)
    sys.argv[0] = spec.origin or script.target
    code: types.CodeType | None = loader.get_code(spec.name)
    if code is None:
        raise ImportError(f"The module {spec.name!r} has no Python code to run.")
    return code


def _find_module(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}. Give -m a name as for `import`, without '.py'.")
    is_package = spec.submodule_search_locations is not None
    return _find_module(f"{name}.__main__") if is_package else spec


class _MainOfEachThread(types.ModuleType):
    """Stands for `__main__` where replica threads each run the script, so that pickle finds each one's own classes."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(_main_by_thread.get(threading.get_ident()) or next(iter(_main_by_thread.values())), name)


_main_by_thread: dict[int, types.ModuleType] = {}
_lock = threading.Lock()


def _become_main(main: types.ModuleType, script: Script) -> None:
    with _lock:
        _main_by_thread[threading.get_ident()] = main
        is_first_thread = len(_main_by_thread) == 1
        # `__mp_main__` is the script's name in DataLoader workers that are new interpreters.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = (
            main if is_first_thread else _MainOfEachThread("__main__")
        )
        if not is_first_thread:
            return
        sys.argv = [script.target, *script.arguments]
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path[0] = script.import_folder
        compat.make_start_method_the_default()  # The script may choose another, which works only once.
