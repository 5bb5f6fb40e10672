"""What the tests of real models share. They import timm and transformers late, so that any environment collects them."""

import pytest
import torch
from worlds import World

LANGUAGE_MODEL = "distilbert/distilgpt2"

on_two_ranks = pytest.mark.parametrize("world", [World("cpu", 2), World("xla", 2)], ids=["cpu2", "xla2"])


def weights(model):
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


def assert_same_training(before, expected, actual, share=1e-3):
    """Weights barely move in a few steps, so the error is measured against how far each one moved."""
    moved = {name: (expected[name] - before[name]).norm() for name in before}
    typical = torch.stack(list(moved.values())).median()
    assert typical > 0
    for name in before:
        assert (actual[name] - expected[name]).norm() <= share * max(moved[name], typical), name
