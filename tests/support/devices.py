"""What the tests of check() share."""

import sys

import pytest
import torch

import devshim

XLA, CUDA = pytest.param("xla", marks=pytest.mark.xla), pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(name="device", params=["cpu", XLA, CUDA])
def device_fixture(request, monkeypatch):
    monkeypatch.setenv("DEVSHIM_BACKEND", request.param)
    torch.manual_seed(0)
    # A CPU backward pass before XLA starts would otherwise break XLA's.
    with torch.autograd.set_multithreading_enabled(False):
        devshim.device()
        devshim.mark_step()
        yield devshim.device()


def on(*backends):
    return pytest.mark.parametrize("device", backends, indirect=True)


def here(offset=0):
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def gpus_with_a_context():
    """The GPUs that this process has touched. Each context takes hundreds of megabytes."""
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
