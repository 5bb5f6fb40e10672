"""Batch normalisation on several ranks, against plain batch normalisation of the whole batch."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import devshim
from devshim._runtime import current_context

from support.one_device import Plain, assert_equals_one_device, gradients, in_both_sizes
from support.worlds import on, python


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
        norm = api.replicate(layer(2))
        results = []
        for _ in range(2):
            x, target = api.share((torch.randn(shape) * 2 + 1, torch.randn(shape)))
            output = norm(x.requires_grad_())
            api.backward(F.mse_loss(output, target))
            results += api.gather([output.detach(), x.grad])
        return [*results, api.gather(norm.eval()(x)), *everything(norm)]

    assert_equals_one_device(ranks, case)


@on("cpu3 cuda3")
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
        model = api.replicate(nn.Sequential(nn.Linear(4, 4), make()))
        for _ in range(2):
            api.backward(model(api.share(torch.randn(7, 4))).sin().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)


@on("cpu3 cuda3")
def test_values_far_from_zero_and_a_rank_without_samples(ranks, world):
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(0)) + 1000

    def work(rank):
        norm = devshim.replicate(nn.BatchNorm1d(3))
        return devshim.gather(norm(devshim.to_device(x.tensor_split([0, 4])[rank]))).detach().cpu()

    expected = nn.BatchNorm1d(3).double()(x.double()).float()
    tolerance = 2e-4 if world.backend == "cuda" else 1e-5  # torch's kernels subtract a mean in float32.
    torch.testing.assert_close(ranks.run(work)[0], expected, atol=tolerance, rtol=0)


@in_both_sizes("cpu3 xla2 cuda3")
@pytest.mark.parametrize("how", ["plainly", "gradient penalty", "checkpoint", "reentrant checkpoint"])
def test_in_a_model(ranks, width, how):
    def case(api):
        model = api.replicate(network(width))
        x = api.share(torch.randn(7, 4)).requires_grad_()
        output = checkpoint(model, x, use_reentrant="reentrant" in how) if "checkpoint" in how else model(x)
        if how == "gradient penalty":
            (output,) = torch.autograd.grad(output.sin().sum() / width, x, create_graph=True)
        api.backward(output.square().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)


@on("cpu3")
def test_an_old_ddp_wrapper_that_only_one_rank_still_holds_changes_nothing(ranks):
    def case(api):
        held = [nn.Linear(2, 2)]
        if api is not Plain:
            held = [nn.parallel.DistributedDataParallel(devshim.to_device(held[0]))]
        if not devshim.is_main():
            held.clear()
        gc.collect()
        model = api.replicate(network())
        x = api.share(torch.randn(7, 4)).requires_grad_()
        api.backward(checkpoint(model, x, use_reentrant=True).square().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_a_subclass_keeps_its_forward_and_a_model_can_be_compiled(ranks):
    class NormAndRelu(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    def case(api):
        model = api.replicate(nn.Sequential(nn.Linear(4, 4), NormAndRelu(4), nn.Linear(4, 1)))
        forward = model if api is Plain else torch.compile(model, backend="aot_eager")
        api.backward(forward(api.share(torch.randn(7, 4))).square().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_the_model_keeps_its_keys_and_its_copies_are_independent(ranks):
    def work(rank):
        model = devshim.replicate(network())
        clone = copy.deepcopy(model)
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
        norms = devshim.replicate(nn.ModuleList([nn.BatchNorm1d(2), nn.BatchNorm1d(2)]))
        norms[rank](torch.randn(3, 2))

    assert "the batch normalisation ModuleList.1" in ranks.errors(devshim.MismatchError, work)


def deep_network(num_layers):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(num_layers)))


@on("cpu2 cuda2")
def test_a_steady_step_has_no_agreement_for_each_layer(ranks):
    def work(rank, num_layers):
        model = devshim.replicate(deep_network(num_layers))
        channel, communicator = current_context().channel, current_context().communicator
        for _ in range(3):
            with (
                mock.patch.object(channel, "exchange", wraps=channel.exchange) as exchange,
                mock.patch.object(communicator, "_start", wraps=communicator._start) as collective,
            ):
                devshim.backward(model(devshim.to_device(torch.randn(3, 4))).mean())
        return exchange.call_count, collective.call_count

    (few_agreements, few_collectives), (agreements, collectives) = (ranks.run(work, count)[0] for count in (2, 10))
    assert agreements == few_agreements
    assert collectives - few_collectives == 2 * 8 and few_collectives <= 2 * 2 + 1


@on("cpu3 cuda3")
def test_layers_that_all_ranks_leave_out_or_repeat(ranks):
    def case(api):
        model = api.replicate(deep_network(4))
        for order in ([0, 1, 2, 3], [0, 1, 2, 3], [0, 2, 3], [0, 1], [3, 3, 0, 1, 2], [0, 1, 2, 3]):
            x = api.share(torch.randn(7, 4))
            for index in order:
                x = model[index](x)
            api.backward(x.square().mean())
        return everything(model)

    assert_equals_one_device(ranks, case, tolerance=1e-4)


@on("cpu2 xla2 cuda2")
@pytest.mark.parametrize("order", [[0, 2], [0, 1], [0, 1, 2, 0], []], ids=str)
def test_a_rank_that_leaves_the_learned_order_gets_an_error(ranks, order):
    def work(rank):
        model = devshim.replicate(deep_network(3))
        for step in range(3):
            x = devshim.to_device(torch.randn(3, 4))
            for index in order if (step, rank) == (2, 1) else range(3):
                x = model[index](x)
            devshim.barrier()

    assert "sync_batchnorm=False" in ranks.errors(devshim.MismatchError, work)


@on("cpu2")
def test_the_models_pickle_opens_without_devshim(ranks, tmp_path):
    def work(rank):
        model = devshim.replicate(network())
        torch.save(model, tmp_path / f"{rank}.pt")

    ranks.run(work)
    program = f"""import sys, torch; sys.modules["devshim"] = None
model = torch.load({str(tmp_path / "0.pt")!r}, weights_only=False)
print(model(torch.randn(2, 4)).shape, model[1].num_batches_tracked.item())"""
    result = python("-c", program)
    assert result.stdout == "torch.Size([2, 8]) 1\n", result.stderr


@on("cpu2")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_the_model_can_be_scripted_but_its_script_does_not_train_in_silence(ranks):
    def export(rank):
        model, x = devshim.replicate(network()).eval(), torch.randn(2, 4)
        return [torch.allclose(each(x), model(x)) for each in (torch.jit.script(model), torch.jit.trace(model, x))]

    assert ranks.run(export) == [[True, True]] * 2
    for build in (
        lambda: torch.jit.script(devshim.replicate(network())),
        lambda: devshim.replicate(torch.jit.script(network())),
    ):
        message = ranks.errors(
            devshim.DevshimError, lambda _, build=build: devshim.backward(build()(torch.randn(2, 4)).mean())
        )
        assert ".1." in message and "sync_batchnorm=False" in message


@on("cpu2")
def test_it_can_be_turned_off(ranks):
    def work(rank):
        norm = devshim.replicate(devshim.replicate(nn.BatchNorm1d(1, eps=1e-12)), sync_batchnorm=False)
        return norm(torch.tensor([[0.0], [2.0]]) + 10 * rank).flatten().tolist()

    assert ranks.run(work) == [[-1, 1]] * 2


@on("cpu2")
def test_samples_that_rank_0_draws_alone_leave_the_statistics_equal(ranks):
    def case(api):
        model = api.replicate(network())
        for _ in range(3):
            fixed = torch.randn(3, 4)
            if api is Plain or devshim.is_main():
                with devshim.solo(), torch.no_grad():
                    model(fixed)
            api.backward(model(api.share(torch.randn(7, 4))).square().mean())
        return everything(model)

    assert_equals_one_device(ranks, case)
