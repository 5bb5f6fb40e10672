"""What fails with torch_xla alone, and works once devshim has started XLA."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import devshim
import devshim.testing

from support.worlds import on

both_forms = pytest.mark.parametrize("reentrant", [False, True])


def gradients(model, inputs, call=None):
    inputs = inputs.detach().requires_grad_()
    model.zero_grad()
    outputs = (call or model)(inputs)
    outputs.sin().sum().backward()
    return [outputs, inputs.grad, *(parameter.grad for parameter in model.parameters())]


@on("xla1 threads2")
@both_forms
def test_a_checkpoint_repeats_its_dropout_and_leaves_later_draws_alone(ranks, reentrant):
    def work(_):
        import torch_xla.core.xla_model as xm

        model = devshim.to_device(nn.Sequential(nn.Linear(4, 32), nn.Dropout(), nn.Tanh(), nn.Linear(32, 2)))
        inputs = devshim.to_device(torch.randn(5, 4))
        results = []
        for call in (model, functools.partial(checkpoint, model, use_reentrant=reentrant)):
            xm.set_rng_state(7)
            results.append([*gradients(model, nn.functional.dropout(inputs), call), torch.rand_like(inputs)])
            devshim.mark_step()
        return devshim.to_device(results, "cpu")

    for plain, checkpointed in ranks.run(work):
        torch.testing.assert_close(checkpointed, plain)


@on("xla1")
@both_forms
def test_a_checkpoint_recomputes_behind_a_barrier_in_a_steady_graph(ranks, reentrant):
    def work(_):
        import torch_xla
        from torch_xla.debug import metrics

        model = devshim.to_device(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()))
        for step in range(4):
            if step == 2:
                metrics.clear_counters()
            inputs = devshim.to_device(torch.randn(5, 4))
            results = gradients(model, inputs, functools.partial(checkpoint, model, use_reentrant=reentrant))
            graph = torch_xla._XLAC._get_xla_tensors_hlo(results)
            devshim.mark_step()
        return graph.count(" opt-barrier("), graph.count(" tanh("), metrics.counter_value("UncachedCompile")

    assert ranks.run(work) == [(1, 2, None)]


@on("xla1")
@pytest.mark.models
def test_transformers_switch_for_checkpointing(ranks):
    def work(_):
        import transformers

        config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
        model = devshim.to_device(transformers.GPT2LMHeadModel(config))
        tokens = devshim.to_device(torch.randint(16, (2, 5)))
        results = []
        for prepare in (model.train, model.gradient_checkpointing_enable):
            prepare()
            devshim.seed(0)
            model.zero_grad()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            results.append(devshim.to_device([parameter.grad for parameter in model.parameters()], "cpu"))
        return results

    plain, checkpointed = ranks.run(work)[0]
    torch.testing.assert_close(checkpointed, plain)


@on("xla1")
@pytest.mark.parametrize(
    ("layer", "shape", "training"),
    [
        (nn.BatchNorm1d(3), (4, 3), False),
        (nn.BatchNorm2d(3, affine=False), (4, 3, 2, 2), False),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (4, 3, 2), False),
        (nn.BatchNorm1d(3, track_running_stats=False), (4, 3), False),
        (nn.BatchNorm2d(3), (4, 3, 2, 2), True),
        (nn.BatchNorm1d(3, momentum=None), (2, 3), True),
        (nn.InstanceNorm1d(3, track_running_stats=True), (4, 3, 5), True),
    ],
    ids=["frozen", "no weights", "instance norm", "no statistics", "training", "cumulative", "instance norm training"],
)
def test_batch_normalisation_has_the_cpus_gradients_and_statistics(ranks, layer, shape, training):
    def work(_, layer):
        results = gradients(devshim.to_device(layer), devshim.to_device(inputs))
        return devshim.to_device([*results, *layer.buffers()], "cpu")

    torch.manual_seed(0)
    layer = copy.deepcopy(layer)
    layer(3 * torch.randn(shape) + 1)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    inputs = torch.randn(shape)
    actual = ranks.run(work, layer.train(training))[0]
    torch.testing.assert_close(actual, [*gradients(layer, inputs), *layer.buffers()], rtol=1e-4, atol=1e-5)


@on("xla1")
def test_torch_compile_with_its_default_backend(ranks):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    inputs = torch.linspace(-1, 1, 6).view(2, 3)

    def work(_):
        moved = devshim.to_device(model)
        return devshim.to_device(gradients(moved, devshim.to_device(inputs), torch.compile(moved)), "cpu")

    torch.testing.assert_close(ranks.run(work)[0], gradients(model, inputs))


@pytest.mark.xla
def test_inference_mode_gives_the_cure_with_no_launcher_and_still_works_on_the_cpu():
    with torch.inference_mode():
        assert nn.Linear(2, 2)(torch.ones(3, 2)).is_inference()
    device = devshim.testing.device("xla")
    model = nn.Linear(2, 2).to(device)
    with pytest.raises(RuntimeError, match=r"Use torch\.no_grad\(\)"), torch.inference_mode():
        model(torch.ones(3, 2, device=device))


@on("xla1")
def test_a_slice_may_begin_or_end_before_the_start(ranks):
    def slices(x):
        x = x.requires_grad_()
        parts = [x[:, part] for part in (slice(-8, None), slice(None, -8), slice(-8, -1), slice(-8, 9, 2), slice(1, 2))]
        changed = x.detach().clone()
        changed[:, -8:-1] += 1
        return parts, torch.autograd.grad(sum(part.square().sum() for part in parts), x), changed

    x = torch.arange(6.0).view(2, 3)
    on_xla = ranks.run(lambda _: devshim.to_device(slices(devshim.to_device(x)), "cpu"))[0]
    torch.testing.assert_close(on_xla, slices(x))


@on("xla1")
def test_autocast_converts_mixed_dtypes_as_on_the_cpu(ranks):
    def run(x):
        x = x.requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16):
            attended = nn.functional.scaled_dot_product_attention(x, x, x.bfloat16(), is_causal=True)
            results = attended, torch.linalg.vecdot(x, x.bfloat16()), nn.functional.huber_loss(x.bfloat16(), 2 * x)
        return results, torch.autograd.grad(attended.sum(), x)

    x = torch.linspace(-1, 1, 24).view(1, 2, 3, 4)
    on_xla = ranks.run(lambda _: devshim.to_device(run(devshim.to_device(x)), "cpu"))[0]
    torch.testing.assert_close(on_xla, run(x), rtol=0.03, atol=0.03)
