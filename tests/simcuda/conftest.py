import pytest

import simcuda


@pytest.fixture(autouse=True)
def _needs_the_simulator():
    # On a real GPU, the mistakes that these tests make would go unnoticed or fail by chance.
    if not simcuda.is_active():
        pytest.fail("These tests need simulated GPUs. Run: python tests/simcuda pytest tests/simcuda", pytrace=False)
