import pytest
import torch
from torch import nn

import devshim


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ((1, "median"), {}, ValueError, "'median'.*mean, sum, min, max, prod"),
        (({"name": "text"},), {}, TypeError, r"value\['name'\] is a str.*gather"),
        ((None,), {}, TypeError, "NoneType"),
        ((1, "sum"), {"weight": 2}, ValueError, "weighted mean"),
        ((1,), {"weight": -1}, ValueError, "not negative"),
        ((1,), {"weight": torch.ones(2)}, TypeError, r"shape \(2,\)"),
        ((1j, "max"), {}, TypeError, "complex"),
    ],
)
def test_reduce_refuses(arguments, options, kind, words):
    with pytest.raises(kind, match=words):
        devshim.reduce(*arguments, **options)


def test_a_source_outside_the_world_is_refused():
    with pytest.raises(ValueError, match=r"src is 1.*from 0 to 0"):
        devshim.broadcast(1, src=1)


def test_what_is_not_a_model_is_refused():
    with pytest.raises(TypeError, match="got a SGD"):
        devshim.reduce_gradients(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        devshim.replicate({})


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda loss: devshim.backward(loss.item()), TypeError, "loss is a float"),
        (lambda loss: devshim.backward(loss, "max"), ValueError, "'max'.*mean, sum"),
        (lambda loss: devshim.backward(loss, "sum", weight=2), ValueError, "weighted mean"),
        (lambda loss: devshim.backward(loss, weight=-1), ValueError, "not negative"),
        (lambda loss: devshim.replicate(loss), TypeError, r"torch\.nn\.Parameter"),
        (lambda loss: devshim.gather(loss, per_sample=True), TypeError, "one entry a sample"),
        (lambda loss: devshim.gather(loss, pad="0"), TypeError, "number to fill with"),
    ],
)
def test_the_calls_around_a_loss_refuse(call, kind, words):
    with pytest.raises(kind, match=words):
        call(torch.ones((), requires_grad=True))
