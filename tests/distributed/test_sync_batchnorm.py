"""`replicate(sync_batchnorm=True)` against plain batch normalisation of the whole batch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import devshim

from support.one_device import Plain, assert_equals_one_device, gradients, in_both_sizes
from support.worlds import on


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, width))


def everything(model):
    return [*gradients(model), *model.buffers()]


@on("cpu1 cpu3 xla2 cuda3")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d, (3, 2)),  # Some ranks have one sample, which plain PyTorch would refuse.
        (nn.BatchNorm1d, (7, 2, 3)),
        (nn.BatchNorm2d, (4, 2, 3, 3)),
        (nn.BatchNorm3d, (7, 2, 2, 2, 2)),
    ],
)
def test_each_number_of_dimensions(ranks, layer, shape):
    def case(api):
        norm = api.replicate(layer(2), sync_batchnorm=True)
        results = []
        for _ in range(2):
            x, target = api.share((torch.randn(shape) * 2 + 1, torch.randn(shape)))
            output = norm(x.requires_grad_())
            api.backward(F.mse_loss(output, target))
            results += api.gather([output.detach(), x.grad])
        return [*results, api.gather(norm.eval()(x)), *everything(norm)]

    assert_equals_one_device(ranks, case)


@on("cpu3")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4, momentum=None),
        lambda: nn.BatchNorm1d(4, affine=False),
        lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
        lambda: nn.SyncBatchNorm(4),
    ],
)
def test_the_layers_options(ranks, make):
    def case(api):
        model = api.replicate(nn.Sequential(nn.Linear(4, 4), make()), sync_batchnorm=True)
        for _ in range(2):
            api.backward(model(api.share(torch.randn(7, 4))).sin().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)


@on("cpu3")
def test_values_far_from_zero_and_a_rank_without_samples(ranks):
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(0)) + 1000

    def work(rank):
        norm = devshim.replicate(nn.BatchNorm1d(3), sync_batchnorm=True)
        return devshim.gather(norm(x.tensor_split([4, 4])[rank])).detach()

    torch.testing.assert_close(ranks.run(work)[0], nn.BatchNorm1d(3).double()(x.double()).float(), atol=1e-5, rtol=0)


@in_both_sizes("cpu3 xla2 cuda3")
@pytest.mark.parametrize("how", ["plainly", "gradient penalty", "checkpoint", "reentrant checkpoint"])
def test_in_a_model(ranks, width, how):
    def case(api):
        model = api.replicate(network(width), sync_batchnorm=True)
        x = api.share(torch.randn(7, 4)).requires_grad_()
        output = checkpoint(model, x, use_reentrant="reentrant" in how) if "checkpoint" in how else model(x)
        if how == "gradient penalty":
            (output,) = torch.autograd.grad(output.sin().sum() / width, x, create_graph=True)
        api.backward(output.square().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_a_subclass_keeps_its_forward_and_a_model_can_be_compiled(ranks):
    class NormAndRelu(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    def case(api):
        model = api.replicate(nn.Sequential(nn.Linear(4, 4), NormAndRelu(4), nn.Linear(4, 1)), sync_batchnorm=True)
        forward = model if api is Plain else torch.compile(model, backend="aot_eager")
        api.backward(forward(api.share(torch.randn(7, 4))).square().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_the_model_keeps_its_keys_and_its_copies_are_independent(ranks):
    def work(rank):
        model = devshim.replicate(network(), sync_batchnorm=True)
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            clone(torch.randn(1, 4))
            assert (model[1].num_batches_tracked, clone[1].num_batches_tracked) == (0, 1)
        if rank == 0:  # Neither of these needs the other rank.
            with devshim.solo():
                model(torch.randn(2, 4))
            model.eval()(torch.randn(2, 4))
        return list(model.state_dict())

    assert ranks.run(work) == [list(network().state_dict())] * 2


@on("cpu2")
def test_ranks_in_different_layers_get_an_error(ranks):
    def work(rank):
        norms = devshim.replicate(nn.ModuleList([nn.BatchNorm1d(2), nn.BatchNorm1d(2)]), sync_batchnorm=True)
        norms[rank](torch.randn(3, 2))

    assert "the batch normalisation ModuleList.1" in ranks.errors(devshim.MismatchError, work)
