"""Runs a script once for each rank, as __main__. Under torchrun or srun, it joins that job instead."""

import argparse
import sys
import traceback

from .._launch import Script, join_job_step, run_script, spawn
from .._runtime import current_context
from .._runtime.control import DEFAULT_TIMEOUT
from .._utils.frames import is_devshim_file

INTERRUPTED_EXIT_CODE = 130


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "devshim run", "%(prog)s [options] (script.py | -m module) [args ...]", __doc__, allow_abbrev=False
    )
    parser.add_argument("--nprocs", type=int, metavar="N", help="the number of ranks (default: one for each device)")
    parser.add_argument("--backend", metavar="B", help="cpu, cuda, xla, ... (default: the best hardware here)")
    parser.add_argument("--sharded", action="store_true", help="for a script that calls devshim.shard()")
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long a rank may wait for the others in one call (default: %(default)g)",
    )
    add_script_arguments(parser)
    options = parser.parse_args(arguments)
    script = find_script(parser, options)
    # An exception may be of a class from a module next to the script, which this process must then import.
    sys.path.append(script.import_folder)
    try:
        if not current_context().was_launched:
            join_job_step()
        _say_if_nprocs_is_ignored(options.nprocs)
        spawn(
            run_script,
            (script,),
            nprocs=options.nprocs,
            backend=options.backend,
            timeout=options.timeout,
            sharded=options.sharded,
        )
    except KeyboardInterrupt:
        print("devshim: interrupted", file=sys.stderr)
        return INTERRUPTED_EXIT_CODE
    except Exception as error:
        print_error(error)
        return 1
    return 0


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `(script.py | -m module) [args ...]`. All that follows the script's name is the script's own."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script.py", help="the script and its arguments")


def find_script(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Script:
    """Return the script that `add_script_arguments` read, or exit with a usage error."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a script, or a module with -m")
    try:
        return Script.find(command[0], command[1:], is_module=options.is_module)
    except ValueError as error:
        parser.error(str(error))


def print_error(error: BaseException) -> None:
    """Print an exception as Python would, but without devshim's own frames."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not is_devshim_file(frame.filename)]
        link = link.__cause__ or link.__context__
    print("".join(report.format()), end="", file=sys.stderr, flush=True)


def _say_if_nprocs_is_ignored(nprocs: int | None) -> None:
    context = current_context()
    numbers_in_use = (None, context.world_size, context.rank_info.local_world_size)
    if context.was_launched and context.rank == 0 and nprocs not in numbers_in_use:
        print(f"devshim: --nprocs {nprocs} is ignored, since torchrun or srun has started the ranks", file=sys.stderr)
