import os

import pytest
from hypothesis import HealthCheck, settings

# XLA must stay on its CPU platform here, and never ask a cloud's metadata server what it runs on.
os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")

settings.register_profile(
    "ci", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("ci"), derandomize=False, max_examples=600)
settings.load_profile("ci")


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session):
    # A backward pass on the CPU before XLA starts would break XLA's own in this process.
    if any(item.get_closest_marker("xla") or item.get_closest_marker("models") for item in session.items):
        import devshim.testing

        devshim.testing.device("xla")
