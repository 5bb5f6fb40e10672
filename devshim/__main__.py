"""Says what devshim finds on this machine. With --test, it also runs a short check on every device."""

import argparse
import importlib.metadata
import platform
import sys

from . import DevshimError, __version__, _backends, _selftest


def main() -> int:
    parser = argparse.ArgumentParser("python -m devshim", description=__doc__)
    parser.add_argument("--test", action="store_true", help="launch, reduce, train, save and resume")
    parser.add_argument("--backend", help="the backend to test (default: the one that devshim chooses)")
    parser.add_argument("--nprocs", type=int, help="the number of ranks to test (default: one a device)")
    options = parser.parse_args()

    print(f"devshim {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    for package in ("torch", "torch_xla", "libtpu", "torch_tpu"):
        for installed in importlib.metadata.distributions(name=package):
            print(package, installed.version)
    for name, finding in _backends.survey().items():
        print(f"  {name}: {finding}")
    try:
        backend, reason = _backends.choose(options.backend)
        backend.plan(options.nprocs)
    except (DevshimError, ValueError) as error:
        print(f"devshim can't run: {error}")
        return 1
    print(f"devshim chooses {backend.name}, because {reason}.")
    return int(options.test and not _selftest.passes(backend.name, options.nprocs))


if __name__ == "__main__":
    sys.exit(main())
