"""What the tests of real models share. They import their libraries late, so any environment can collect them."""

import pytest
import torch

from support.worlds import World

LANGUAGE_MODEL = "distilbert/distilgpt2"


class QuickWorld(World):
    def environment(self):
        # A few steps never repay the time that XLA spends optimising machine code.
        return {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


on_two_ranks = pytest.mark.parametrize("world", [QuickWorld("cpu", 2), QuickWorld("xla", 2)], ids=["cpu2", "xla2"])


def weights(model):
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


def assert_same_training(before, expected, actual, share=1e-3):
    """Weights barely move in a few steps, so the error is measured against how far each one moved."""
    moved = {name: (expected[name] - before[name]).norm() for name in before}
    typical = torch.stack(list(moved.values())).median()
    assert typical > 0
    errors = {name: float((actual[name] - expected[name]).norm() / max(moved[name], typical)) for name in before}
    assert {name: error for name, error in errors.items() if not error <= share} == {}
