"""Runs one description of a step both as plain PyTorch on the whole batch, and through devshim on the ranks."""

import contextlib
import os

import pytest
import torch
from torch.overrides import TorchFunctionMode

import devshim

from support.recorded import recorded_warnings
from support.worlds import worlds


class Plain:
    """The calls that a case makes, as one device without devshim has them."""

    @staticmethod
    def replicate(model, **_):
        return model

    @staticmethod
    def share(value):
        return value

    gather = share

    @staticmethod
    def backward(loss, op=None, *, weight=None, sync=True, **kwargs):
        loss.backward(**kwargs)


class Ranked:
    replicate = staticmethod(devshim.replicate)
    gather = staticmethod(devshim.gather)
    backward = staticmethod(devshim.backward)

    @staticmethod
    def share(value):
        return devshim.to_device(devshim.split(value))


class _OwnGenerator(TorchFunctionMode):
    """Replica threads share torch's generator, so each makes its draws from one of its own."""

    def __init__(self):
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function.__name__ in ("rand", "randn", "randint", "uniform_", "normal_", "kaiming_uniform_"):
            kwargs = (kwargs or {}) | {"generator": self._generator}
        return function(*args, **(kwargs or {}))


def gradients(*models):
    return [parameter.grad for model in models for parameter in model.parameters()]


def _on_cpu(tensors):
    return [None if tensor is None else tensor.detach().cpu() for tensor in tensors]


def assert_equals_one_device(ranks, case, *args, tolerance=1e-5):
    """`case(api, *args)` returns a list of tensors and Nones. A correct program gets no warning."""

    def work(_):
        torch.manual_seed(0)
        is_thread = "CPU_NUM_DEVICES" in os.environ
        with recorded_warnings() as messages, _OwnGenerator() if is_thread else contextlib.nullcontext():
            results = _on_cpu(case(Ranked, *args))
        return results, messages

    torch.manual_seed(0)
    expected = _on_cpu(case(Plain, *args))
    outcomes = ranks.run(work)
    for results, messages in outcomes:
        assert messages == []
        torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(results, outcomes[0][0], rtol=0, atol=0)


def in_both_sizes(names):
    """Like `on`, with a `width` too.

    A small model travels inline on the CPU. A large one has buckets, and a gradient that is reduced in place. XLA
    compiles slowly and reduces nothing in place, so it gets only the small one.
    """
    params = [
        pytest.param(*world.values, width, id=f"{world.id}-{width}", marks=world.marks)
        for world in worlds(names)
        for width in ((8,) if world.values[0].backend == "xla" else (8, 768))
    ]
    return pytest.mark.parametrize(("world", "width"), params)
