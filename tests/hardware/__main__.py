"""Runs the self-test, the benchmarks and the suite on this machine's accelerator, and prints the support table's rows.

It needs no tox, no network and no installed devshim, and ends within its time limit.
"""

import argparse
import collections
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT), str(ROOT / "tests")]  # In place of this folder.
STARTED_AT = time.monotonic()
# What is kept back from the time limit, to stop a stage and to print the rows.
RESERVE_SECONDS = 20
SUITE_MARKERS = "cuda and not simulated and not models and not package"


def run_stage(title, arguments, seconds, variables):
    """Run Python with these arguments. Return "passed", "failed", or "not reached" if time ran out."""
    print(f"\n== {title}", flush=True)
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, start_new_session=True)
    try:
        return "passed" if process.wait(max(seconds, 0)) == 0 else "failed"
    except subprocess.TimeoutExpired:
        print(f"\nOut of time for {title}.", flush=True)
        return "not reached"
    finally:
        stop(process)


def stop(process):
    """Interrupt a stage, so that pytest prints its failures, and then end all that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(RESERVE_SECONDS / 2)
        os.killpg(process.pid, signal.SIGKILL)


def describe_machine(backend):
    import torch

    devices = backend.label().partition(". ")[0]
    if backend.name == "cuda":
        devices = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{devices}, torch {torch.__version__}, Python {platform.python_version()}"


def main():
    parser = argparse.ArgumentParser(prog="python tests/hardware", description=__doc__)
    parser.add_argument("--backend", help="the default is the best hardware here")
    parser.add_argument("--seconds", type=float, default=600, help="the time limit (%(default)s)")
    parser.add_argument("-k", default="", help="run only the suite's tests that match, as in pytest")
    options = parser.parse_args()

    import devshim
    from devshim._backends import select_backend

    import simcuda
    from hardware import recorder, rows

    try:
        backend = select_backend(options.backend).backend
    except (devshim.BackendError, ValueError) as error:
        sys.exit(str(error))
    if backend.name == "cpu" and options.backend is None:
        sys.exit(f"There is no accelerator to check: devshim would use {backend.label()}.")
    is_simulated = backend.name == "cuda" and simcuda.is_active()

    def seconds_left():
        return STARTED_AT + options.seconds - RESERVE_SECONDS - time.monotonic()

    search_path = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "HF_HUB_OFFLINE": "1"}
    on_backend = variables | {"DEVSHIM_BACKEND": backend.name}
    stages = {
        "the self-test, on all devices": ["-m", "devshim", "--test"],
        "the benchmarks": ["benchmarks/accelerator.py", *(["--tiny"] if is_simulated else [])],
    }
    results = {}
    for title, arguments in stages.items():
        results[title] = collections.Counter([run_stage(title, arguments, seconds_left() / 4, on_backend)])
    if is_simulated:
        print("These GPUs are simulated, so the times say nothing about a real one.")

    if backend.name == "cuda":  # The suite has no worlds for other accelerators, and keeps XLA on its CPU platform.
        with tempfile.NamedTemporaryFile("r") as outcomes:
            plugin = ["-p", "hardware.recorder", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
            arguments = ["-m", "pytest", "-q", "--tb=short", "-rfEs", *plugin, "-m", SUITE_MARKERS, "-k", options.k]
            variables[recorder.FILE_VARIABLE] = outcomes.name
            variables["PYTHONPATH"] += os.pathsep + str(ROOT / "tests")
            suite_outcome = run_stage("the suite", arguments, seconds_left(), variables)
            by_form = rows.read_outcomes(outcomes)
        if suite_outcome != "passed" and not any(counts[suite_outcome] for counts in by_form.values()):
            by_form["one GPU"][suite_outcome] += 1  # pytest itself broke, or never got to the tests.
        results |= {f"the suite, on {form}": counts for form, counts in by_form.items()}

    machine = describe_machine(backend)
    print(f"\n{rows.HEADER}")
    for form, counts in results.items():
        print(rows.row(backend.name, form, counts, is_simulated, machine))
    print(f"\nThis took {time.monotonic() - STARTED_AT:.0f} s.")
    sys.exit(1 if any(counts["failed"] or counts["not reached"] for counts in results.values()) else 0)


if __name__ == "__main__":
    main()
