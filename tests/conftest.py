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


@pytest.fixture(scope="session")
def ranks_of():
    """Gives the live ranks of a world, and starts them if need be."""
    from worlds import Ranks

    live = {}

    def ranks_of(world):
        if world in live and not live[world].is_open:
            live.pop(world).close()
        return live.get(world) or live.setdefault(world, Ranks(world))

    yield ranks_of
    for ranks in live.values():
        ranks.close()


@pytest.fixture
def ranks(ranks_of, world):
    return ranks_of(world)
