"""`backward` against the plain one-device loop. Batches of 7 give every world here unequal shares."""

import gc
import math
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import devshim
from devshim._runtime import current_context

from support.one_device import Plain, assert_equals_one_device, gradients, in_both_sizes
from support.worlds import free_port, on, python, script

several = on("cpu3 xla2 cuda3")
eager = on("cpu3 cuda3")


def network(width=8, outputs=3):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs))


def batch(size=7):
    return torch.randn(size, 4), torch.randint(3, (size,))


def mean_loss(api, width):
    model = api.replicate(network(width))
    x, y = api.share(batch())
    api.backward(F.cross_entropy(model(x), y))
    return gradients(model)


def summed_loss(api, width):
    model = api.replicate(network(width))
    x, y = api.share(batch())
    api.backward(F.cross_entropy(model(x), y, reduction="sum"), "sum")
    return gradients(model)


def token_weights(api, width):
    model = api.replicate(network(width))
    x, y = batch()
    y[4:] = -100  # The last rank has no tokens, so its loss is NaN.
    x, y = api.share((x, y))
    api.backward(F.cross_entropy(model(x), y), weight=(y != -100).sum())
    return gradients(model)


def gan(api, width):
    generator, critic = api.replicate(network(width, 4)), api.replicate(network(width, 1))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (generator, critic)]
    for _ in range(2):
        real, noise = api.share((torch.randn(7, 4), torch.randn(7, 4)))
        fake = generator(noise)
        critic.zero_grad()
        api.backward(F.softplus(-critic(real)).mean())
        api.backward(F.softplus(critic(fake.detach())).mean())
        optimizers[1].step()
        generator.zero_grad()
        api.backward(F.softplus(-critic(fake)).mean())
        optimizers[0].step()
        devshim.mark_step()
    return [*generator.parameters(), *critic.parameters(), *gradients(generator, critic)]


def contrastive(api, width, reduction="mean"):
    model, temperature = api.replicate(network(width)), api.replicate(nn.Parameter(torch.tensor(0.5)))
    left, right = api.gather([model(x) for x in api.share((torch.randn(7, 4), torch.randn(7, 4)))])
    targets = torch.arange(7, device=left.device)
    api.backward(F.cross_entropy(left @ right.T / temperature, targets, reduction=reduction))
    return [*gradients(model), temperature.grad]


def summed_contrastive(api, width):
    return contrastive(api, width, "sum")


def dice(api, width):
    model = api.replicate(network(width, 1))
    x, y = api.share(batch())
    scores, labels = model(x).sigmoid()[:, 0], (y > 0).float()
    overlap, size = api.gather(((scores * labels).sum()[None], (scores + labels).sum()[None]))
    api.backward(1 - 2 * overlap.sum() / size.sum())
    return gradients(model)


def experts(api, width):
    models = api.replicate(nn.ModuleList(network(width) for _ in range(4)))
    x, y = batch()
    x, y, choices = api.share((x, y, [0, 0, 0, 0, 1, 1, 2]))  # No rank uses the last one.
    logits = torch.cat([models[choice](row[None]) for row, choice in zip(x, choices)])
    api.backward(F.cross_entropy(logits, y))
    return gradients(models)


def gradient_penalty(api, width):
    critic = api.replicate(network(width, 1))
    x = api.share(torch.randn(7, 4)).requires_grad_()
    (slopes,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    api.backward((slopes.norm(dim=1) - 1).square().mean())
    return gradients(critic)


def input_gradient(api, width):
    model = api.replicate(network(width))
    x, y = api.share(batch())
    api.backward(F.cross_entropy(model(x.requires_grad_()), y))
    return [api.gather(x.grad), *gradients(model)]


@in_both_sizes("cpu1 cpu3 xla1 xla2 cuda1 cuda3")
@pytest.mark.parametrize("case", [mean_loss, summed_loss, token_weights])
def test_losses(ranks, case, width):
    assert_equals_one_device(ranks, case, width)


@in_both_sizes("cpu3 xla2 cuda3")
@pytest.mark.parametrize(
    "case", [gan, contrastive, summed_contrastive, dice, experts, gradient_penalty, input_gradient]
)
def test_other_loops(ranks, case, width):
    assert_equals_one_device(ranks, case, width)


@on("xla2 threads2")
def test_a_model_in_several_buckets_on_xla(ranks):
    """Replica threads use XLA's own collectives, as a TPU does."""

    def case(api):
        model = nn.Sequential(nn.Linear(4, 1100), nn.BatchNorm1d(1100), nn.Linear(1100, 1100), nn.Linear(1100, 3))
        api.replicate(model)
        x, y = api.share((torch.randn(7, 4), torch.tensor([0, 1, 2, 0, -100, -100, -100])))
        api.backward(model(x).square().mean(), sync=False)
        api.backward(F.cross_entropy(model[2:](model[0](x)), y))
        return [*gradients(model), *model.buffers()]

    assert_equals_one_device(ranks, case)


@on("cpu8")
@pytest.mark.parametrize("width", [8, 256])
def test_a_world_that_agrees_through_rank_0(ranks, width):
    def case(api):
        model = api.replicate(network(width))
        x, y = api.share(batch(11))
        api.backward(F.cross_entropy(model(x), y))
        return gradients(model)

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu3 xla2 cuda3")
def test_a_rank_with_weight_0_adds_nothing_not_even_nan(ranks, width):
    num_kept = 7 - 7 // ranks.size

    def case(api):
        model = api.replicate(network(width))
        x, y = api.share(batch())
        if api is Plain:
            api.backward(F.cross_entropy(model(x[:num_kept]), y[:num_kept]))
        elif devshim.rank() < devshim.world_size() - 1:
            api.backward(F.cross_entropy(model(x), y))
        else:
            api.backward(F.cross_entropy(model(x * math.nan), y), weight=0)
        return gradients(model)

    assert_equals_one_device(ranks, case)


@on("cpu1 cpu3 xla1 cuda1 cuda3")
@pytest.mark.parametrize("on_device", [False, True])
def test_gradients_are_zero_if_all_weights_are(ranks, on_device):
    def work(_):
        model = devshim.replicate(nn.Linear(1, 1))
        weight = devshim.to_device(torch.tensor(0)) if on_device else 0
        devshim.backward(model(devshim.to_device(torch.tensor([math.nan]))).square().mean(), weight=weight)
        return [grad.item() for grad in gradients(model)]

    assert ranks.run(work) == [[0, 0]] * ranks.size


@in_both_sizes("cpu3 xla2 cuda3")
@pytest.mark.parametrize("sizes", [(7, 7, 7), (7, 4, 5)])
@pytest.mark.parametrize("puts_off", ["none", "all but the last", "the middle"])
def test_accumulation(ranks, width, sizes, puts_off):
    syncs = {"none": [True] * 3, "all but the last": [False, False, True], "the middle": [True, False, True]}[puts_off]

    def case(api):
        model, first_only = api.replicate(network(width)), api.replicate(nn.Linear(4, 3))
        for position, (size, sync) in enumerate(zip(sizes, syncs)):
            x, y = api.share(batch(size))
            logits = model(x) + (first_only(x) if position == 0 else 0)
            api.backward(F.cross_entropy(logits, y) * size / sum(sizes), sync=sync)
        return gradients(model, first_only)

    assert_equals_one_device(ranks, case)


@several
def test_putting_off_gradients_that_only_some_ranks_have(ranks):
    def case(api):
        models = api.replicate(nn.ModuleList(network() for _ in range(2)))
        for sync, choices in [(True, [0] * 6 + [1]), (False, [0] * 6 + [1]), (True, [0] * 7)]:
            x, y, choices = api.share((*batch(), choices))
            logits = torch.cat([models[choice](row[None]) for row, choice in zip(x, choices)])
            api.backward(F.cross_entropy(logits, y), sync=sync)
        return gradients(models)

    assert_equals_one_device(ranks, case)


@on("cpu3")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_clears_what_was_put_off(ranks, set_to_none):
    def case(api):
        model = api.replicate(network())
        for sync in (False, True):
            model.zero_grad(set_to_none)
            x, y = api.share(batch())
            api.backward(F.cross_entropy(model(x), y), sync=sync)
        return gradients(model)

    assert_equals_one_device(ranks, case)


@eager
@pytest.mark.parametrize("sync", [True, False])
def test_sparse_embeddings(ranks, sync):
    def case(api):
        table, head = api.replicate(nn.Embedding(9, 4, sparse=True)), api.replicate(network())
        for is_last in (False, True):
            ids, y = api.share((torch.randint(5, (7,)), batch()[1]))
            api.backward(F.cross_entropy(head(table(ids)), y), sync=sync or is_last)
        assert table.weight.grad.is_sparse
        return [table.weight.grad.to_dense(), *gradients(head)]

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu3 xla2 cuda3")
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpointing(ranks, width, use_reentrant):
    def case(api):
        model = api.replicate(network(width))
        x, y = api.share(batch())
        hidden = model[2](model[:2](x))  # This layer is used inside the checkpoint too.
        api.backward(F.cross_entropy(checkpoint(model[2:], hidden, use_reentrant=use_reentrant), y))
        return gradients(model)

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu2")
def test_a_compiled_model(ranks, width):
    def case(api):
        model = api.replicate(network(width))
        x, y = api.share(batch())
        api.backward(F.cross_entropy((model if api is Plain else torch.compile(model, backend="aot_eager"))(x), y))
        return gradients(model)

    assert_equals_one_device(ranks, case)


@eager
def test_a_grad_scaler_skips_the_step_that_overflowed_on_one_rank(ranks):
    def case(api):
        model = api.replicate(network())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(model[0].weight.device.type, init_scale=8)
        for step in range(3):
            boost = torch.ones(7)
            boost[-1] = math.inf if step == 1 else 1
            x, y, boost = api.share((*batch(), boost))
            optimizer.zero_grad()
            api.backward(scaler.scale((F.cross_entropy(model(x), y, reduction="none") * boost).mean()))
            scaler.step(optimizer)
            scaler.update()
        return [*model.parameters(), torch.tensor(scaler.get_scale())]

    assert_equals_one_device(ranks, case)


@several
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_gradients_with_a_graph_can_be_differentiated_again(ranks):
    def case(api):
        model = api.replicate(network())
        x, y = api.share(batch())
        api.backward(F.cross_entropy(model(x), y), create_graph=True)
        penalty = sum(grad.square().sum() for grad in gradients(model))
        model.zero_grad()
        api.backward(penalty)
        return gradients(model)

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu3")
def test_retain_graph_and_inputs(ranks, width):
    def case(api):
        model = api.replicate(network(width))
        x, y = api.share(batch())
        loss = F.cross_entropy(model(x), y)
        api.backward(loss, retain_graph=True, inputs=list(model[2].parameters()))
        api.backward(loss, inputs=model[2].weight)
        return gradients(model)

    assert_equals_one_device(ranks, case)


@eager
def test_large_gradients_that_share_their_memory(ranks):
    def case(api):
        first, second = api.replicate([nn.Parameter(torch.zeros(800 * 800)) for _ in range(2)])
        x = api.share(torch.randn(7, 800))
        api.backward((x @ (first.view(800, 800) + second.view(800, 800))).mean())
        return [first.grad, second.grad]

    assert_equals_one_device(ranks, case)


@eager
@pytest.mark.parametrize("size", [6, 1100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_other_dtypes_and_memory_formats(ranks, dtype, size):
    def case(api):
        plain = api.replicate(nn.Parameter(torch.zeros(size, size, dtype=dtype)))
        transposed = api.replicate(nn.Parameter(torch.zeros(size, size, dtype=dtype).T))
        x = api.share(torch.randint(4, (7, size))).to(dtype)
        api.backward((x[:, :1] * plain[0] + x * transposed[1]).sum().real, "sum")
        assert transposed.grad.stride() == transposed.stride()
        return [plain.grad, transposed.grad]

    assert_equals_one_device(ranks, case)


@on("cpu3 xla2")
def test_a_parameter_with_no_elements(ranks):
    def case(api):
        empty, weight = api.replicate([nn.Parameter(torch.zeros(0, 4)), nn.Parameter(torch.ones(1, 4))])
        api.backward((api.share(torch.randn(7, 4)) @ torch.cat([empty, weight]).T).mean())
        return [empty.grad, weight.grad]

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_a_sparse_gradient_that_is_added_to_a_dense_one_that_was_put_off(ranks):
    def case(api):
        table, model = api.replicate(nn.Embedding(9, 4, sparse=True)), api.replicate(network(1100))
        x, ids = api.share((torch.randn(7, 4), torch.randint(9, (7,))))
        api.backward((x @ table.weight.T).mean(), sync=False)
        api.backward(model(table(ids)).mean())
        return gradients(table, model)

    assert_equals_one_device(ranks, case)


@on("cpu3")
def test_a_custom_function_that_gives_no_gradient(ranks):
    class Ignore(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, ignored):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    def case(api):
        model, ignored = api.replicate(network()), api.replicate(nn.Parameter(torch.ones(1)))
        x, y = api.share(batch())
        api.backward(F.cross_entropy(Ignore.apply(model(x), ignored), y))
        return [ignored.grad, *gradients(model)]

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu3")
def test_a_rank_whose_loss_is_a_constant(ranks, width):
    def case(api):
        model = api.replicate(network(width))
        x, y, is_labelled = api.share((*batch(), torch.arange(7) < 4))
        loss = F.cross_entropy(model(x[is_labelled]), y[is_labelled]) if is_labelled.any() else torch.zeros(())
        api.backward(loss, weight=is_labelled.sum())
        return gradients(model)

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu3 cuda3")
@pytest.mark.parametrize("is_replicated", [True, False])
def test_a_ddp_model_is_not_reduced_twice(ranks, width, is_replicated):
    def case(api):
        head = api.replicate(nn.Linear(3, 3))
        model = api.replicate(network(width)) if is_replicated else network(width).to(head.weight.device)
        wrapper = model if api is Plain else nn.parallel.DistributedDataParallel(model)
        x, y = api.share(batch())
        api.backward(F.cross_entropy(head(wrapper(x.requires_grad_())), y))
        return [api.gather(x.grad), *gradients(model, head)]

    assert_equals_one_device(ranks, case)


def test_a_ddp_wrapper_that_is_older_than_devshims_first_call_is_exact_or_refused(tmp_path):
    text = f"""
        import copy, pytest, torch, torch.distributed as dist, devshim
        from torch import nn

        def main(rank):
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            plain = nn.Sequential(nn.Linear(4, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 1))
            options = [{{}}, {{}}, dict(gradient_as_bucket_view=True), dict(find_unused_parameters=True)]
            models = [nn.parallel.DistributedDataParallel(copy.deepcopy(plain), **each) for each in options]
            devshim.backward(models[0](devshim.split(batches[0])).mean())
            with pytest.raises(devshim.DevshimError, match="DDP wrapper"):
                torch.optim.SGD(models[0].parameters()).step()

            for x in batches:
                plain(x).mean().backward()
            for model in models:
                devshim.replicate(model if model is models[0] else model.module).zero_grad()
                for x in batches:
                    devshim.backward(model(devshim.split(x)).mean())
                for parameter, expected in zip(model.parameters(), plain.parameters()):
                    torch.testing.assert_close(parameter.grad, expected.grad)
                torch.optim.SGD(model.parameters()).step()

        batches = torch.randn(3, 7, 4)
        torch.optim.SGD([torch.ones(1)])  # Its slow imports happen once.
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    result = python(script(tmp_path, text), env={"GLOO_SOCKET_IFNAME": "lo", "DEVSHIM_BACKEND": "cpu"})
    assert result.returncode == 0, result.stderr


@on("cpu3")
def test_parameters_that_were_replaced_or_converted_after_replicate(ranks):
    def case(api):
        model = api.replicate(network())
        model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()}, assign=True)
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.double()
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        x, y = api.share(batch())
        api.backward(F.cross_entropy(model(x.double()), y))
        return gradients(model)

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu3")
def test_zero_grad_frees_the_gradients_at_once(ranks, width):
    def work(_):
        model = devshim.replicate(network(width))
        gc.disable()
        try:
            devshim.backward(model(torch.ones(2, 4)).mean())
            storage = weakref.ref(model[2].weight.grad.untyped_storage())
            model.zero_grad()
            return storage() is None
        finally:
            gc.enable()

    assert ranks.run(work) == [True] * 3


@on("cpu3")
def test_a_rank_with_weight_0_still_passes_on_gradients_from_gather(ranks):
    def case(api):
        model = api.replicate(network())
        features = api.gather(model(api.share(torch.randn(7, 4))))
        is_idle = api is not Plain and devshim.rank() == 1
        api.backward((features @ features.T * (math.nan if is_idle else 1)).mean(), weight=0 if is_idle else None)
        return gradients(model)

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_many_buckets_of_half_precision(ranks):
    def case(api):
        parameters = api.replicate([nn.Parameter(torch.zeros(900_000, dtype=torch.bfloat16)) for _ in range(20)])
        x = api.share(torch.arange(7.0, dtype=torch.bfloat16))
        api.backward(sum((x * parameter[index]).sum() for index, parameter in enumerate(parameters)), "sum")
        return [parameter.grad[:20] for parameter in parameters]

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_an_all_reduce_starts_before_the_backward_pass_is_over(ranks):
    def work(_):
        model = devshim.replicate(network(1100))
        communicator = current_context().communicator
        started_before_first_layer = []
        with mock.patch.object(communicator, "start_sum", wraps=communicator.start_sum) as start_sum:
            hidden = model[0](torch.ones(2, 4))
            hidden.register_hook(lambda _: started_before_first_layer.append(start_sum.call_count))
            devshim.backward(model[1:](hidden).mean(), weight=1)
        return started_before_first_layer

    assert ranks.run(work) == [[1], [1]]


@on("cpu3")
def test_the_default_weight_follows_a_loader_around_an_evaluation(ranks):
    def case(api):
        model = api.replicate(network())
        load = (lambda data: data) if api is Plain else devshim.loader
        held_out = load(DataLoader(torch.randn(9, 4), 3))
        for x, y in load(DataLoader(TensorDataset(*batch(11)), 7)):
            loss = F.cross_entropy(model(x), y)
            with torch.no_grad():
                list(map(model, held_out))
            api.backward(loss)
        return gradients(model)

    assert_equals_one_device(ranks, case)


@on("cpu3 xla2")
def test_a_second_pass_uses_the_buffer_that_this_ranks_forward_pass_used(ranks):
    size = ranks.size

    def case(api):
        model = api.replicate(nn.Linear(4, 4))
        model.register_buffer("noise", torch.zeros_like(model.bias.data))
        x = api.share(torch.randn(6, 4))
        if api is Plain:
            noise_by_sample = torch.arange(size).repeat_interleave(6 // size)[:, None] + 1
        else:
            noise_by_sample = model.noise.fill_(devshim.rank() + 1)
        loss = (model(x) * noise_by_sample).mean()
        api.backward(loss, retain_graph=True)
        api.backward(loss)
        return gradients(model)

    assert_equals_one_device(ranks, case)


@on("cpu3")
def test_inputs_of_any_form_and_a_call_under_no_grad(ranks):
    def case(api):
        model = api.replicate(network())
        x, y = api.share(batch())
        loss = F.cross_entropy(model(x), y)
        api.backward(loss, retain_graph=True, inputs=model[0].parameters())
        with torch.no_grad():
            api.backward(loss, inputs=[torch.autograd.graph.get_gradient_edge(model[2].weight)])
        return gradients(model)

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_a_failed_pass_keeps_what_was_put_off(ranks):
    def fail(_):
        raise MemoryError

    def case(api):
        model = api.replicate(network(1100))
        x = api.share(torch.randn(7, 4))
        api.backward(model(x).mean(), sync=False)
        hidden = model[0](x)
        hidden.register_hook(fail)
        with pytest.raises(MemoryError):
            api.backward(model[1:](hidden).mean(), weight=len(x))
        api.backward(model(x).square().mean())
        return gradients(model)

    assert_equals_one_device(ranks, case)


@on("cpu2")
def test_a_custom_function_with_a_collective_of_its_own(ranks):
    class Communicate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_distributed):
            ctx.is_distributed = is_distributed
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if ctx.is_distributed:
                torch.distributed.all_reduce(torch.ones(3))
            return grad, None

    def case(api):
        model = api.replicate(network(1100))
        hidden = Communicate.apply(model[0](api.share(torch.randn(7, 4))), api is not Plain)
        if api is not Plain and devshim.rank() == 1:
            time.sleep(0.2)  # Rank 0's answer comes late, and this rank's at once.
        api.backward(model[1:](hidden).mean())
        return gradients(model)

    assert_equals_one_device(ranks, case)


@in_both_sizes("cpu3")
def test_a_parameter_that_was_pruned_or_reparametrized_after_replicate(ranks, width):
    def case(api):
        model = api.replicate(network(width))
        prune.l1_unstructured(model[0], "weight", 0.5)
        parametrize.register_parametrization(model[2], "weight", nn.Tanh())
        x, y = api.share(batch())
        api.backward(F.cross_entropy(model(x), y))
        return gradients(model)

    assert_equals_one_device(ranks, case)


def trained(api, models, loss_of, before_step=lambda step: None):
    parameters = [parameter for model in models for parameter in model.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for step in range(3):
        before_step(step)
        optimizer.zero_grad(set_to_none=step != 1)
        api.backward(loss_of(*api.share(batch())))
        optimizer.step()
    return parameters


def distillation(api):
    student, teacher = api.replicate(network()), network()
    teacher = teacher if api is Plain else devshim.to_device(teacher)  # It needs a gradient, but nothing steps it.
    return trained(
        api, [student], lambda x, _: F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean")
    )


def unfreezing(api):
    model = network()
    model[0].requires_grad_(False)
    api.replicate(model)
    return trained(
        api,
        [model],
        lambda x, y: F.cross_entropy(model(x), y),
        lambda step: model.requires_grad_(step > 0) if step else None,
    )


def meta_learning(api):
    model = api.replicate(nn.Linear(4, 3))

    def loss_of(x, y):
        losses = []
        for task_x, task_y in zip(x[:, None], y[:, None]):
            inner = torch.autograd.grad(F.cross_entropy(model(task_x), task_y), model.weight, create_graph=True)
            losses.append(F.cross_entropy(F.linear(task_x.flip(1), model.weight - 0.1 * inner[0], model.bias), task_y))
        return torch.stack(losses).mean()

    return trained(api, [model], loss_of)


def adversarial_examples(api):
    model = api.replicate(network())

    def loss_of(x, y):
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.zero_grad(set_to_none=False)
        return F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y)

    return trained(api, [model], loss_of)


def hand_made_all_reduce(api):
    model = api.replicate(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        x, y = api.share(batch())
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y, reduction="sum") / 7).backward()
        for grad in [] if api is Plain else gradients(model):
            torch.distributed.all_reduce(grad)
        optimizer.step()
    return list(model.parameters())


def reducing_afterwards(api):
    model = api.replicate(network())
    x, y = api.share(batch())
    F.cross_entropy(model(x), y).backward()
    if api is not Plain:
        devshim.reduce_gradients(model)
    return gradients(model)


@eager
@pytest.mark.parametrize(
    "case", [distillation, unfreezing, meta_learning, adversarial_examples, hand_made_all_reduce, reducing_afterwards]
)
def test_correct_programs_are_not_refused(ranks, case):
    assert_equals_one_device(ranks, case)


def read_ahead(api, model):
    data = DataLoader(TensorDataset(*batch(11)), 7)
    for x, y in list(data if api is Plain else devshim.loader(data)):
        api.backward(F.cross_entropy(model(x), y))


def a_second_split(api, model):
    x, y = api.share(batch(7))
    other_x, other_y = api.share(batch(5))
    api.backward(F.cross_entropy(model(x), y) + F.cross_entropy(model(other_x), other_y))


def time_major(api, model):
    x = torch.randn(5, 7, 4)
    own = [x] if api is Plain else devshim.loader([x.tensor_split([4, 6], 1)[devshim.rank()]], shard=False)
    for x in own:
        api.backward(model(x).square().mean())


def prefetched_by_a_thread(api, model):
    data = DataLoader(TensorDataset(*batch(35)), 7)
    batches = iter(data if api is Plain else devshim.loader(data))
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(next, batches).result()
        ahead = [first, *(thread.submit(next, batches).result() for _ in range(0 if api is Plain else devshim.rank()))]
        for _ in range(3):
            x, y = ahead.pop(0) if ahead else thread.submit(next, batches).result()
            api.backward(F.cross_entropy(model(x), y), weight=len(x))


@on("cpu3")
@pytest.mark.parametrize("loop", [read_ahead, a_second_split, time_major, prefetched_by_a_thread])
def test_the_loss_need_not_be_the_latest_batchs(ranks, loop):
    def case(api):
        model = api.replicate(network())
        loop(api, model)
        return gradients(model)

    assert_equals_one_device(ranks, case)
