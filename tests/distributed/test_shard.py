"""A sharded model trains as the plain loop does, or devshim says why it can't."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import devshim
from devshim._backends.sharding import is_spread, local_part

from support.sharded import (
    WIDTH,
    Block,
    LanguageModel,
    assert_close,
    gradients,
    next_token_loss,
    seeded,
    sentences,
    weights,
    whole,
)
from support.worlds import on

with_fsdp = on("cpu3 cuda3")
with_several_devices = on("cpu3 cuda3 spmd4")


def plain_backward(loss, op="mean", weight=None, sync=True):
    loss.backward()


def train(model, batches, backward, reduction):
    """Two micro-batches make a step. The summed loss is clipped at every step, and the mean at some."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    norms = []
    for index, ids in enumerate(batches):
        loss = next_token_loss(model, ids, reduction)
        if index % 2 == 0:
            model.zero_grad()
        backward(loss, reduction, sync=index % 2 == 1)
        if index % 2 == 1:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 2.0))
            optimizer.step()
    return optimizer, norms


def train_sharded(rank, reduction):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = devshim.shard(seeded(LanguageModel, seed=rank))
        optimizer, norms = train(model, devshim.loader(DataLoader(sentences(26), 7)), devshim.backward, reduction)
    devshim.mark_step()
    assert model.head.weight is model.embed.weight
    big = model.layers[0].up.weight
    spread = [is_spread(tensor) for tensor in (big, big.grad, optimizer.state[big]["exp_avg"])]
    return weights(model), [norm.item() for norm in norms], spread


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@with_fsdp
def test_training_matches_the_plain_loop(ranks, world, reduction):
    assert_matches_the_plain_loop(ranks, world, reduction)


@on("cpu1 cuda1 xla1 spmd4")
def test_training_on_one_rank_matches_the_plain_loop(ranks, world):
    assert_matches_the_plain_loop(ranks, world, "mean")


def assert_matches_the_plain_loop(ranks, world, reduction):
    model = seeded(LanguageModel)
    _, norms = train(model, sentences(26).split(7), plain_backward, reduction)
    assert max(norms) > 2.0
    for trained, sharded_norms, spread in ranks.run(train_sharded, reduction):
        assert_close(trained, model.state_dict())
        assert sharded_norms == pytest.approx([norm.item() for norm in norms], rel=1e-5)
        assert spread == [world.nprocs > 1] * 3


@on("spmd4")
def test_on_xla_one_rank_spreads_uneven_batches_over_the_devices(ranks):
    def batches(rank):
        seen = [(is_spread(ids), ids.cpu()) for ids in devshim.loader(DataLoader(sentences(10), 7))]
        model = devshim.shard(LanguageModel())
        share = devshim.to_device(devshim.split(sentences(6)))
        logits = model(share)
        on_device = devshim.split(devshim.to_device(sentences(6)), dim=1)
        return devshim.world_size(), seen, [is_spread(share), is_spread(on_device)], logits.shape

    [(world_size, seen, from_split, shape)] = ranks.run(batches)
    assert (world_size, shape) == (1, (6, 5, 11))
    assert [spread for spread, _ in seen] == from_split == [True, True]
    assert torch.equal(torch.cat([ids for _, ids in seen]), sentences(10))


@on("xla2 threads2")
def test_xla_without_the_flag_gives_the_cure(ranks):
    assert "sharded=True" in ranks.errors(devshim.BackendError, lambda rank: devshim.shard(LanguageModel()))


class Mixture(nn.Module):
    """Each sample chooses an expert, and nothing chooses the last one."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def forward(self, x, choices):
        return torch.stack([self.experts[choice](row) for row, choice in zip(x, choices)])


ROWS, CHOICES = torch.arange(6.0).view(3, 2), [0, 1, 1]


def mixture_gradients(rank, blocks):
    model = devshim.shard(seeded(Mixture), blocks=blocks)
    devshim.backward(model(devshim.to_device(ROWS[rank : rank + 1]), [CHOICES[rank]]).square().mean(), weight=1)
    return gradients(model)


@with_fsdp
def test_parameters_that_only_some_ranks_use_get_the_whole_batchs_gradient(ranks):
    model = seeded(Mixture)
    model(ROWS, CHOICES).square().mean().backward()
    assert model.experts[2].weight.grad is None
    for actual in ranks.run(mixture_gradients, ()):
        assert_close(actual, gradients(model))


@with_fsdp
def test_blocks_that_only_some_ranks_run_are_an_error_with_the_cure(ranks):
    message = ranks.errors(devshim.MismatchError, mixture_gradients, None)
    assert "experts.0" in message and "experts.1" in message and "blocks=" in message


@on("cpu3")
def test_a_loss_that_skips_a_block_on_one_rank_is_an_error(ranks):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))

        def forward(self, x):
            return [head(x) for head in self.heads]

    def step(rank):
        devshim.backward(devshim.shard(TwoHeads())(ROWS)[rank % 2].mean(), weight=1)

    assert "the loss depends on heads." in ranks.errors(devshim.MismatchError, step)


@on("cpu3")
def test_running_the_model_on_one_rank_is_an_error(ranks):
    def evaluate(rank, context):
        model = devshim.shard(LanguageModel())
        if rank == 0 or context is devshim.solo:
            with context():
                model(sentences(2))
        devshim.barrier()

    assert "sharded module LanguageModel" in ranks.errors(devshim.MismatchError, evaluate, contextlib.nullcontext)
    assert "inside solo()" in ranks.errors(devshim.DevshimError, evaluate, devshim.solo)


@with_several_devices
def test_a_number_read_from_a_sharded_tensor_is_the_whole_tensors(ranks):
    def read(model):
        weight = model.embed.weight
        return [weight.norm().item(), float(weight.detach().sum()), float(f"{weight.abs().max():.6f}")]

    for numbers in ranks.run(lambda rank: read(devshim.shard(seeded(LanguageModel)))):
        assert numbers == pytest.approx(read(seeded(LanguageModel)), rel=1e-5)


@on("cpu3")
def test_reading_such_a_number_on_one_rank_is_an_error(ranks):
    def read(rank):
        norm = devshim.shard(LanguageModel()).embed.weight.norm()
        if devshim.is_main():
            norm.item()
        devshim.barrier()

    assert "Call .item() on every rank" in ranks.errors(devshim.MismatchError, read)


@with_fsdp
def test_a_rank_with_weight_0_adds_nothing_even_if_its_loss_is_nan(ranks):
    def step(rank):
        model = devshim.shard(seeded(LanguageModel))
        ids = devshim.to_device(sentences(3)[rank : rank + 1])
        devshim.backward(next_token_loss(model, ids) * (torch.nan if rank == 2 else 1), weight=0 if rank == 2 else 4)
        return gradients(model)

    model = seeded(LanguageModel)
    next_token_loss(model, sentences(3)[:2]).backward()
    for actual in ranks.run(step):
        assert_close(actual, gradients(model))


@with_fsdp
def test_a_loop_that_loads_whole_weights_evaluates_first_and_logs_the_norm(ranks):
    expected = seeded(LanguageModel, seed=1)

    def step(rank):
        model = devshim.shard(LanguageModel())
        model.load_state_dict(expected.state_dict())
        ids = devshim.to_device(devshim.split(sentences(7)))
        with torch.inference_mode():
            model(ids)
        devshim.backward(next_token_loss(model, ids))
        norm = devshim.reduce({"norm": nn.utils.clip_grad_norm_(model.parameters(), 100.0)})["norm"]
        return gradients(model), norm.cpu()

    results = ranks.run(step)
    next_token_loss(expected, sentences(7)).backward()
    for actual in results:
        assert_close(actual, (gradients(expected), nn.utils.clip_grad_norm_(expected.parameters(), 100.0)))


@on("cpu3")
def test_torchs_own_backward_is_refused_on_equal_shares_too(ranks):
    def steps(rank):
        model = devshim.shard(LanguageModel())
        for ids in devshim.loader(DataLoader(sentences(6), 6)):
            next_token_loss(model, ids).backward()

    message = ranks.errors(devshim.DevshimError, steps)
    assert "mean over tokens" in message and "devshim.backward(loss)" in message


@on("cpu3 spmd4")
def test_assigning_to_a_sharded_parameters_data_works_or_is_refused(ranks, world, tmp_path):
    def halve(rank, assign):
        model = nn.Linear(4, 4, bias=False)
        nn.init.ones_(model.weight)
        weight = devshim.shard(model).weight
        if assign:
            weight.data = weight.data * 0.5
        else:
            weight.data *= 0.5
        devshim.save(model, tmp_path / "model.pt")
        return devshim.load(tmp_path / "model.pt")["weight"].unique().tolist()

    assert ranks.run(halve, False) == [[0.5]] * ranks.size
    if world.spmd_devices:
        assert ranks.run(halve, True) == [[0.5]]
    else:
        assert "data.copy_(value)" in ranks.errors(devshim.DevshimError, halve, True)


class Awkward(nn.Module):
    """A block that runs twice, tied and frozen blocks, a view that is changed in place, and recomputation."""

    def __init__(self):
        super().__init__()
        twice = Block()
        self.layers = nn.ModuleList([twice, Block().requires_grad_(False), twice, Block(), Block()])
        self.layers[4].up.weight = self.layers[3].up.weight
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 5), nn.ReLU(inplace=True), nn.Linear(5, 2))
        self.mlp[0].weight = nn.Parameter(torch.randn(WIDTH, 5).T)
        self.mlp[0].bias.no_weight_decay = True

    def forward(self, x):
        x = checkpoint(self.layers[0], x, use_reentrant=False)
        for layer in self.layers[1:]:
            x = layer(x)
        return self.mlp(x)


@with_several_devices
def test_an_awkward_model(ranks):
    x = torch.linspace(-1, 1, 7 * 2 * WIDTH).view(7, 2, WIDTH)

    def step(rank):
        model = devshim.shard(seeded(Awkward, seed=rank))
        assert model.layers[4].up.weight is model.layers[3].up.weight and model.mlp[0].bias.no_weight_decay
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            devshim.backward(model(devshim.to_device(devshim.split(x))).square().mean())
        return gradients(model)

    model = seeded(Awkward)
    model(x).square().mean().backward()
    for actual in ranks.run(step):
        assert_close(actual, gradients(model))


@with_several_devices
def test_buffers_start_as_rank_0s_and_stay_equal(ranks):
    x = torch.arange(12.0).view(6, 2)

    def step(rank):
        model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 4), nn.Linear(4, 4))
        model.register_buffer("constant", torch.tensor([rank + 5]))
        devshim.shard(model)
        devshim.backward(model(devshim.to_device(devshim.split(x))).mean())
        return whole(model.constant), whole(model[0].running_mean)

    for constant, running_mean in ranks.run(step):
        assert constant.tolist() == [5]
        assert_close(running_mean, 0.1 * x.mean(0))


def normalized():
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))


@with_fsdp
def test_synchronised_layers_gathered_losses_and_a_replicated_parameter_beside_the_model(ranks):
    x = torch.linspace(-1, 1, 8).view(4, 2).exp()

    def contrastive_loss(features, temperature):
        return (features @ features.T * temperature).log_softmax(1).diagonal().neg().mean()

    def step(rank):
        model = devshim.shard(seeded(normalized), sync_batchnorm=True)
        temperature = devshim.replicate(nn.Parameter(torch.tensor(2.0)))
        features = model(devshim.to_device(devshim.split(x)))
        devshim.backward(contrastive_loss(devshim.gather(features), temperature))
        return gradients(model), weights(model), whole(temperature.grad)

    model, temperature = seeded(normalized), nn.Parameter(torch.tensor(2.0))
    contrastive_loss(model(x), temperature).backward()
    for actual in ranks.run(step):
        assert_close(actual, (gradients(model), model.state_dict(), temperature.grad))


@with_fsdp
def test_two_models_in_one_loss_with_a_rank_that_has_no_samples(ranks):
    x = torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH)

    def two_losses(generator, critic, x, backward):
        backward(critic(generator(x).detach()).square().mean())
        backward(critic(generator(x)).mean())
        return gradients(generator), gradients(critic)

    def step(rank):
        generator, critic = (devshim.shard(seeded(Block, seed)) for seed in (0, 1))
        return two_losses(generator, critic, devshim.to_device(devshim.split(x)), devshim.backward)

    for actual in ranks.run(step):
        assert_close(actual, two_losses(seeded(Block, 0), seeded(Block, 1), x, plain_backward))


@on("cpu1 cpu3 cuda3 spmd4")
def test_a_meta_model_gets_the_values_of_one_built_on_the_cpu(ranks):
    def build(rank):
        with torch.device("meta"):
            model = LanguageModel()
        torch.manual_seed(rank)
        devshim.shard(model)
        assert model.head.weight is model.embed.weight
        return weights(model), whole(model(devshim.to_device(sentences(4))))

    model = seeded(LanguageModel)
    for actual, logits in ranks.run(build):
        torch.testing.assert_close(actual, model.state_dict(), rtol=0, atol=0)
        assert_close(logits, model(sentences(4)).detach())


@with_several_devices
def test_only_one_block_of_a_meta_model_is_whole_at_a_time(ranks):
    def build(rank):
        whole_blocks = []

        class Watched(Block):
            def reset_parameters(self):
                held = [layer.up.weight for layer in model if not layer.up.weight.is_meta]
                whole_blocks.append(sum(not is_spread(weight) for weight in held))

        with torch.device("meta"):
            model = nn.Sequential(*(Watched() for _ in range(3)))
        devshim.shard(model)
        return whole_blocks, local_part(model[0].up.weight).device.type

    whole_blocks, device_type = ranks.run(build)[0]
    assert whole_blocks == [1, 1, 1]
    assert device_type != "meta"


class Positioned(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), Block())
        self.position = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("order", torch.arange(WIDTH))


@on("cpu1 cpu3 spmd4")
def test_a_meta_tensor_that_nothing_filled_is_an_error_until_it_is_loaded(ranks, tmp_path):
    expected = seeded(Positioned)
    torch.save(expected.state_dict(), tmp_path / "weights.pt")

    def build(rank):
        with torch.device("meta"):
            model = Positioned()
        devshim.shard(model)
        x = devshim.to_device(torch.ones(2, WIDTH))
        with pytest.raises(devshim.DevshimError, match=r"nothing has given values to order, position\. Call"):
            model(x)
        devshim.load(tmp_path / "weights.pt", into=model)
        model(x)
        return weights(model)

    for actual in ranks.run(build):
        torch.testing.assert_close(actual, expected.state_dict(), rtol=0, atol=0)


@on("cpu3")
def test_what_fsdp_cannot_do_is_refused_with_the_cure(ranks):
    def refusals(rank):
        scaled = Block()
        scaled.scale = nn.Parameter(torch.tensor(1.0))
        for model, message in [
            (scaled, r"scale has no dimensions.*\(1,\)"),
            (nn.Embedding(4, 4, sparse=True), "sparse=False"),
            (nn.ModuleDict({"a": Block()}), "has no forward"),
            (devshim.shard(Block()), "sharded already"),
            (devshim.replicate(Block()), "call only shard"),
        ]:
            with pytest.raises(ValueError, match=message):
                devshim.shard(model)
        with pytest.raises(devshim.MismatchError, match="weight"):
            devshim.shard(nn.Linear(2, 2 + rank))
        model = devshim.shard(Block())
        with pytest.raises(devshim.DevshimError, match=r"outside the forward pass.*weight_decay"):
            devshim.backward(model(torch.ones(WIDTH)).sum() + model.up.weight.square().sum(), weight=1)
        x = torch.ones(WIDTH, requires_grad=True)
        with pytest.raises(devshim.DevshimError, match=r"create_graph=True.*replicate"):
            torch.autograd.grad(devshim.shard(Block())(x).sum(), x, create_graph=True)
        model = Block()
        optimizer = torch.optim.SGD(model.parameters())
        devshim.shard(model)
        with pytest.raises(devshim.DevshimError, match=r"Create the optimizer after shard\(\)"):
            optimizer.step()

    ranks.run(refusals)


@with_several_devices
def test_check_finds_nothing_in_a_healthy_loop_and_names_a_bad_index(ranks):
    def checked(rank):
        model = devshim.shard(seeded(LanguageModel))
        with devshim.check() as report:
            train(model, devshim.loader(DataLoader(sentences(28), 7)), devshim.backward, "mean")
        with pytest.raises(devshim.BadIndexError, match=r"embed.*\b11\b"), devshim.check():
            model(devshim.to_device(torch.tensor([[0, 11]])))
        return report.steps, report.findings

    assert ranks.run(checked) == [(4, [])] * ranks.size
