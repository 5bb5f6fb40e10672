"""Chooses the tests that can run here. With `--require-all`, as in CI, a missing backend or package fails instead."""

import importlib.util
import os
import re
from pathlib import Path

import pytest
import torch

import simcuda

# XLA must stay on its CPU platform here, and never ask a cloud's metadata server what it runs on.
os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")

# A few steps never repay the time that XLA spends optimising machine code.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false"
)
# Many test files import these at the top, so a whole file is skipped without them.
IMPORTED_BY_TEST_FILES = ("hypothesis", "numpy")
PACKAGES_BY_MARKER = {"xla": ["torch_xla"], "models": ["torch_xla", "timm", "transformers"], "package": ["build"]}


def is_installed(package):
    return importlib.util.find_spec(package) is not None


if is_installed("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "ci", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
    )
    settings.register_profile("deep", settings.get_profile("ci"), derandomize=False, max_examples=600)
    settings.load_profile("ci")


def pytest_addoption(parser):
    parser.addoption("--require-all", action="store_true", help="fail a test that lacks its backend or a package")
    parser.addoption("--skip-slow", action="store_true", help="leave out the tests in tests/slow_tests.txt")
    if not is_installed("pytest_timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_configure(config):
    if not is_installed("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--skip-slow"):
        lines = Path(__file__).with_name("slow_tests.txt").read_text().splitlines()
        slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
        config.hook.pytest_deselected(items=[item for item in items if slow.search(item.nodeid)])
        items[:] = [item for item in items if not slow.search(item.nodeid)]


def report_missing(config, what):
    if config.getoption("--require-all"):
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


class TestFile(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if (package := getattr(error.__cause__, "name", None)) in IMPORTED_BY_TEST_FILES:
                report_missing(self.config, package)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return TestFile.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    # On a real GPU, the mistakes that these tests look for would go unnoticed or fail by chance.
    if item.get_closest_marker("simulated") and not simcuda.is_active():
        pytest.skip("needs simulated GPUs: python tests/simcuda pytest -m cuda")
    if item.get_closest_marker("nccl") and not torch.version.cuda:
        report_missing(item.config, "a CUDA build of torch")
    for marker in item.iter_markers():
        for package in marker.args if marker.name == "needs" else PACKAGES_BY_MARKER.get(marker.name, ()):
            if not is_installed(package):
                report_missing(item.config, package)
        if marker.name == "cuda":
            check_gpus(item.config, marker.kwargs.get("gpus", 1))


def check_gpus(config, needed):
    present = torch.cuda.device_count()
    if present == 0:
        report_missing(config, "an NVIDIA GPU")
    if present < needed and simcuda.is_active():
        report_missing(config, f"{needed} simulated GPUs")
    if present < needed:  # No installation can mend this, so it is never a failure.
        pytest.skip(f"needs {needed} GPUs")


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session):
    # A backward pass on the CPU before XLA starts would break XLA's own in this process.
    uses_xla = any(item.get_closest_marker("xla") or item.get_closest_marker("models") for item in session.items)
    if uses_xla and is_installed("torch_xla"):
        import devshim.testing

        # XLA reads its flags once. This process has the defaults, under which the known differences were recorded.
        (torch.ones(1, device=devshim.testing.device("xla")) + 1).item()
        if torch.__version__ >= "2.9":  # An unknown flag ends the process, and these were tried on 2.9.
            os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)


@pytest.fixture(scope="session")
def ranks_of():
    """Gives the live ranks of a world, and starts them if need be."""
    from support.worlds import Ranks

    live = {}

    def ranks_of(world):
        if world in live and not live[world].is_open:
            live.pop(world).close()
        if world not in live:
            live[world] = Ranks(world)
        return live[world]

    yield ranks_of
    for ranks in live.values():
        ranks.close()


@pytest.fixture
def ranks(ranks_of, world):
    return ranks_of(world)
