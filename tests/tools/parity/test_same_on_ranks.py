"""`assert_same_on_ranks` passes a module that treats samples alike on any number of ranks, and names what doesn't."""

import pytest
import torch
from torch import nn

import devshim
from devshim.testing import assert_same_on_ranks

XLA, CUDA = pytest.param("xla", marks=pytest.mark.xla), pytest.param("cuda", marks=pytest.mark.cuda(gpus=3))


class Head(nn.Module):
    """A layer, and then a function of its output."""

    def __init__(self, finish):
        super().__init__()
        self.layer, self.unused, self.finish = nn.Linear(4, 3), nn.Linear(1, 1), finish
        self.register_buffer("last", torch.zeros(()))

    def forward(self, batch, scale=1.0):
        return self.finish(self, self.layer(batch["x"]) * scale)


def batch():
    return {"x": torch.linspace(-1, 2, 32).view(8, 4) ** 3}


def every_kind_of_output(module, y):
    everyone = devshim.gather(y)
    return {
        "rows": torch.distributions.Normal(y, 1.0),
        "mean": y.square().mean(),
        "sum": y.sin().sum(),
        "count": len(y),
        "contrastive": (everyone @ everyone.T).logsumexp(1).mean(),
        "name": "head",
    }


def remember_last(module, y):
    module.last.copy_(y.detach()[-1, 0])
    return y


@pytest.mark.parametrize("backend", ["cpu", XLA, CUDA])
def test_a_correct_module_passes_and_is_left_alone(backend):
    module, rng_state = Head(every_kind_of_output), torch.get_rng_state()
    assert_same_on_ranks(module, batch(), 2.0, backend=backend)
    assert module.layer.weight.grad is None
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda _, y: y - y.mean(0), r"in the output\. \d+ of 24 elements differ.*\n.*devshim.gather"),
        (lambda _, y: {"spread": y.std()}, r"in the output\['spread'\].*Neither the ranks' sum"),
        (lambda _, y: y + (y.mean() - y.mean().detach()), r"in the gradient of layer.weight"),
        (remember_last, r"in the buffer last"),
        (lambda _, y: nn.functional.dropout(y), r"Call .eval\(\)"),
    ],
    ids=["output", "statistic", "gradient", "buffer", "dropout"],
)
def test_it_names_what_differs(finish, message):
    with pytest.raises(AssertionError, match=f"^3 ranks differ from one rank(?s:.*){message}"):
        assert_same_on_ranks(Head(finish), batch(), backend="cpu")


def test_batch_normalisation_passes():
    assert_same_on_ranks(nn.BatchNorm1d(4), batch()["x"], backend="cpu")


def test_wrong_arguments_are_refused_before_any_launch():
    layer = nn.Bilinear(2, 2, 1)
    with pytest.raises(TypeError, match="module is a builtin_function"):
        assert_same_on_ranks(torch.sin, torch.ones(4))
    with pytest.raises(ValueError, match=r"'batch\[0\]': 4, 'batch\[1\]': 5"):
        assert_same_on_ranks(layer, torch.ones(4, 2), torch.ones(5, 2))
    with pytest.raises(ValueError, match="2 samples for 3 ranks"):
        assert_same_on_ranks(layer, torch.ones(2, 2), torch.ones(2, 2))
    with pytest.raises(ValueError, match="nprocs is 1"):
        assert_same_on_ranks(layer, torch.ones(2, 2), torch.ones(2, 2), nprocs=1)
