"""Says what devshim finds on this machine. With --test, it also runs a short check on every device."""

import argparse
import importlib.metadata
import platform

import devshim

from .._backends import describe_backends, select_backend
from . import self_test

_SUBCOMMANDS = """subcommands, each with a --help of its own:
  migrate   port scripts and notebooks to devshim
  verify    check that a ported script gives the same answer on several ranks
  run       run a script once for each rank"""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "devshim", description=__doc__, epilog=_SUBCOMMANDS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--test", action="store_true", help="launch, reduce, train, save and resume")
    parser.add_argument("--backend", help="the backend to test (default: the one that devshim chooses)")
    parser.add_argument("--nprocs", type=int, help="the number of ranks to test (default: one a device)")
    options = parser.parse_args(arguments)

    _print_machine()
    try:
        backend, reason = select_backend(options.backend)
        backend.plan_launch(options.nprocs)
    except (devshim.DevshimError, ValueError) as error:
        print(f"devshim can't run: {error}")
        return 1
    print(f"devshim chooses {backend.name}, because {reason.value}.")
    if options.test and not self_test.run(backend.name, options.nprocs):
        return 1
    return 0


def _print_machine() -> None:
    system = f"{platform.system()} {platform.machine()}"
    print(f"devshim {devshim.__version__}, Python {platform.python_version()}, {system}")
    for package in ("torch", "torch_xla", "libtpu", "torch_tpu"):
        for distribution in importlib.metadata.distributions(name=package):
            print(package, distribution.version)
    for name, description in describe_backends().items():
        print(f"  {name}: {description}")
