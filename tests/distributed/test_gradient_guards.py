"""What would leave the replicas different is refused, with its cause and its cure."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import devshim

from support.recorded import recorded_warnings
from support.worlds import World, on, pairs


def own_data(*shape):
    return devshim.to_device(torch.arange(math.prod(shape)).view(shape) + 10.0 * devshim.rank())


def train(model, extra_parameters=(), steps=4, after_step=lambda optimizer, loss: None, backward=devshim.backward):
    optimizer = torch.optim.SGD([*model.parameters(), *extra_parameters], lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = math.prod(extra_parameters, start=model(own_data(2, 2))).square().mean()
        backward(loss)
        optimizer.step()
        devshim.mark_step()
        after_step(optimizer, loss)


def error_of(ranks, program):
    def work(rank):
        devshim.seed(0)
        gc.collect()  # An earlier test's optimizer may have learning rates that differ.
        program()

    return ranks.errors(devshim.DevshimError, work)


def initialised_after_replicate():
    model = devshim.replicate(nn.Linear(2, 1))
    nn.init.constant_(model.bias, devshim.rank())
    train(model, steps=1)


def moved_but_not_replicated():
    net = devshim.to_device(nn.Linear(2, 1))
    train(net)


def moved_and_reduced_by_hand():
    net = devshim.to_device(nn.Linear(2, 1))
    train(net, steps=8, backward=lambda loss: (loss.backward(), devshim.reduce_gradients(net)))


def descend_by_hand(parameters, loss_of, steps=2):
    for _ in range(steps):
        devshim.backward(loss_of())
        for parameter in parameters:
            parameter.data.sub_(1e-3 * parameter.grad)
            parameter.grad = None


def updated_by_hand_but_not_replicated():
    devshim.replicate(nn.Identity())  # This world has trained before, and a new model brings the next check nearer.
    net = devshim.to_device(nn.Linear(2, 1))
    descend_by_hand(list(net.parameters()), lambda: net(own_data(2, 2)).square().mean())


def loose_temperature():
    temperature = nn.Parameter(devshim.to_device(torch.ones(())))
    train(devshim.replicate(nn.Linear(2, 1)), [temperature])


def scheduler_on_one_ranks_metric():
    def after_step(optimizer, loss):
        optimizer.param_groups[0]["lr"] = 5e-4 if devshim.rank() else 1e-3

    train(devshim.replicate(nn.Linear(2, 1)), after_step=after_step)


def noise_on_the_weights():
    model = devshim.replicate(nn.Linear(2, 1))
    train(model, after_step=lambda *_: model.weight.data.add_(torch.randn_like(model.weight)))


def summed_loss():
    devshim.backward(F.mse_loss(devshim.replicate(nn.Linear(2, 2))(own_data(2, 2)), own_data(2, 2), reduction="sum"))


def summed_after_each_micro_batch():
    model = devshim.replicate(nn.Linear(2, 1))
    for _ in range(2):
        model(own_data(2, 2)).sum().backward()
        devshim.reduce_gradients(model, "sum")


def batches_read_ahead_for_a_loss_that_is_not_read():
    model = devshim.replicate(nn.Linear(2, 1))
    for x in list(devshim.loader(DataLoader(torch.ones(7, 2), 4))):
        devshim.backward(model(x).mean(), "mean")


def plain_backward_in_a_later_phase():
    model = devshim.replicate(nn.Linear(2, 1))
    calls = iter([devshim.backward] * 5 + [torch.Tensor.backward])
    train(model, steps=6, backward=lambda loss: next(calls)(loss))


def plain_backward_after_the_reduction():
    model = devshim.replicate(nn.Linear(2, 1))
    train(model, backward=lambda loss: (devshim.backward(loss, retain_graph=True), loss.backward()))


def plain_backward_before_the_reduction():
    model = devshim.replicate(nn.Linear(2, 1))
    train(model, backward=lambda loss: (loss.backward(retain_graph=True), devshim.backward(loss)))


def plain_backward_between_micro_batches():
    model = devshim.replicate(nn.Linear(2, 1))
    devshim.backward(model(own_data(2, 2)).mean(), sync=False)
    model(own_data(2, 2)).mean().backward()
    devshim.backward(model(own_data(2, 2)).mean())


def gradients_set_by_hand_in_a_later_phase():
    model = devshim.replicate(nn.Linear(2, 1))

    def by_hand(loss):
        (model.weight.grad,) = torch.autograd.grad(loss, model.weight)

    calls = iter([devshim.backward] * 2 + [by_hand])
    train(model, steps=3, backward=lambda loss: next(calls)(loss))


def learning_rates_beside_a_teacher():
    model, teacher = devshim.replicate(nn.Linear(2, 1)), devshim.to_device(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3 * (1 + devshim.rank()))
    for _ in range(2):
        devshim.backward(F.mse_loss(model(own_data(2, 2)), teacher(own_data(2, 2))))
        optimizer.step()


def embedding_with_max_norm():
    table = devshim.replicate(nn.Embedding(30, 2, max_norm=1.0))
    devshim.backward(table(own_data(2).long()).mean())


def own_rows_of_gathered_logits_from_a_head_of_zeros(op=None):
    head = nn.Linear(2, 1)
    nn.init.zeros_(head.weight)
    rows = devshim.gather(devshim.replicate(head)(own_data(2, 2)))
    devshim.backward(rows.chunk(2)[devshim.rank()].sum(), op)
    return head.weight.grad.tolist()


def unequal_shares_weighted_after_batch_normalisation():
    model = devshim.replicate(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    model(devshim.to_device(devshim.split(torch.eye(3, 2)))).square().mean().backward()
    devshim.reduce_gradients(model)


def gathered_loss_with_sum():
    devshim.backward(devshim.gather(devshim.replicate(nn.Linear(2, 1))(own_data(2, 2))).sum(), "sum")


@on("cpu2 cuda2")
@pytest.mark.parametrize(
    ("program", "phrases"),
    [
        (initialised_after_replicate, ["Linear.bias", "initialised or loaded after replicate()"]),
        (moved_but_not_replicated, ["model.", "never went through devshim.replicate()"]),
        (moved_and_reduced_by_hand, ["net.", "never went through devshim.replicate()"]),
        (updated_by_hand_but_not_replicated, ["The ranks have updated", "never went through devshim.replicate()"]),
        (loose_temperature, ["temperature", "never went through devshim.replicate()"]),
        (scheduler_on_one_ranks_metric, ["SGD's learning rate is 0.001 on rank 0 and 0.0005 on rank 1"]),
        (learning_rates_beside_a_teacher, ["SGD's learning rate is 0.001 on rank 0 and 0.002 on rank 1"]),
        (noise_on_the_weights, ["Linear.weight", "one rank's data or random numbers"]),
        (summed_loss, ['backward(loss, "sum")']),
        (summed_after_each_micro_batch, ["only after the last micro-batch"]),
        (batches_read_ahead_for_a_loss_that_is_not_read, ["2 of 3 and 2 of 4", "weight=len(x)"]),
        (plain_backward_in_a_later_phase, ["SGD.step()", "Linear.weight", "never reduced"]),
        (plain_backward_after_the_reduction, ["SGD.step()", "never reduced"]),
        (plain_backward_before_the_reduction, ["backward()", "never reduced"]),
        (plain_backward_between_micro_batches, ["never reduced"]),
        (gradients_set_by_hand_in_a_later_phase, ["Linear.weight", "reduce_gradients(model)"]),
        (embedding_with_max_norm, ["Embedding.weight has max_norm", "renorm_"]),
        (own_rows_of_gathered_logits_from_a_head_of_zeros, ['backward(loss, "sum")']),
        (unequal_shares_weighted_after_batch_normalisation, ["has mixed", "devshim.backward(loss)"]),
        (gathered_loss_with_sum, ['Leave out "sum"']),
    ],
)
def test_an_error_names_the_fault(ranks, program, phrases):
    message = error_of(ranks, program)
    assert all(phrase in message for phrase in phrases), message


@on("cpu2")
def test_sum_adds_the_ranks_gradients_although_their_losses_are_equal(ranks):
    rows = [[0, 1], [2, 3], [10, 11], [12, 13]]
    expected = [[sum(column) for column in zip(*rows)]]
    assert ranks.run(lambda _: own_rows_of_gathered_logits_from_a_head_of_zeros("sum")) == [expected] * 2


@on("cpu2")
def test_a_sharded_model_does_not_hide_a_parameter_that_was_never_replicated(ranks):
    def program():
        temperature = nn.Parameter(devshim.to_device(torch.ones(())))
        devshim.backward((devshim.shard(nn.Linear(2, 2))(own_data(2, 2)) * temperature).mean())
        torch.optim.SGD([temperature]).step()

    assert "temperature" in error_of(ranks, program)


@on("xla2")
@pytest.mark.parametrize("program", [noise_on_the_weights, plain_backward_after_the_reduction])
def test_on_a_lazy_device(ranks, program):
    assert "Linear.weight" in error_of(ranks, program)


@on("cpu2")
def test_correct_programs_hear_nothing(ranks):
    def work(rank):
        gc.collect()
        model = devshim.replicate(nn.Linear(2, 1))
        temperature = devshim.replicate(nn.Parameter(torch.rand(())))
        private = nn.Linear(2, 1)
        with recorded_warnings() as messages:
            if devshim.is_main():
                with devshim.solo():
                    train(devshim.replicate(nn.Linear(2, 1)))
                train(private, backward=torch.Tensor.backward)
            train(model, [temperature], steps=5)
            devshim.backward(torch.stack([model(own_data(2, 2)).mean()] * 2).sum())
            devshim.backward(devshim.gather(model(own_data(2, 2))).sum())
            devshim.backward(model.weight.square().sum())
            devshim.backward((model(own_data(2, 2)) / 2).sum(), "mean")
            for clear in (lambda grad: grad.zero_(), lambda grad: grad.data.zero_()) * 2:
                for parameter in model.parameters():
                    clear(parameter.grad)
                model(own_data(2, 2)).sum().backward()
                devshim.reduce_gradients(model, "sum")
        return messages

    assert ranks.run(work) == [[], []]


@on("cpu2")
def test_what_is_rightly_updated_by_hand_is_not_refused(ranks):
    def work(rank):
        student, teacher = devshim.replicate(nn.Linear(2, 1)), nn.Linear(2, 1)
        noise = torch.zeros(2, 2, requires_grad=True)  # Each rank's is for its own samples.
        descend_by_hand([noise], lambda: teacher(own_data(2, 2) + noise).square().mean(), steps=4)

        devshim.replicate(student)
        for _ in range(4):
            descend_by_hand([student.weight], lambda: F.mse_loss(student(own_data(2, 2)), teacher(own_data(2, 2))), 1)
            teacher.weight.data.lerp_(student.weight.data, 0.1)

    ranks.run(work)


def test_a_program_that_never_calls_replicate_is_refused_at_its_first_step():
    with pytest.raises(devshim.DevshimError, match=r"SGD is about to step.*never went through devshim\.replicate"):
        World("cpu", 2).spawn(lambda _: train(nn.Linear(2, 1), steps=1))


def test_one_rank_refuses_nothing():
    x = torch.ones(2, requires_grad=True)
    with recorded_warnings() as messages:
        devshim.backward(x.sum())
        devshim.backward(x.mean().sqrt())
    assert (x.grad.tolist(), messages) == ([1.25, 1.25], [])


@on("cpu2")
def test_an_unrelated_ddp_model_does_not_hide_unreduced_gradients(ranks):
    def program():
        unrelated = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        train(devshim.replicate(nn.Linear(2, 1)), backward=torch.Tensor.backward)
        del unrelated

    assert "never reduced" in error_of(ranks, program)


@pairs
@pytest.mark.parametrize("call", ["backward", "reduce_gradients"])
def test_a_rank_that_skips_a_step_is_an_error_at_once(ranks, call):
    def work(rank):
        model = devshim.replicate(nn.Linear(2, 1))
        for step, x in enumerate(devshim.loader(DataLoader(torch.ones(8, 2), 2))):
            if (step, rank) == (1, 1):
                continue
            if call == "backward":
                devshim.backward(model(x).mean())
            else:
                model(x).mean().backward()
                devshim.reduce_gradients(model)

    message = ranks.errors(devshim.MismatchError, work)
    assert all(phrase in message for phrase in ("batch 1 of", "batch 2 of", "weight=0"))


@on("cpu2")
def test_a_step_on_gradients_that_were_put_off_is_an_error(ranks):
    def work(_):
        train(devshim.replicate(nn.Linear(2, 1)), backward=lambda loss: devshim.backward(loss, sync=False))

    assert "Leave out sync=False" in ranks.errors(devshim.DevshimError, work)


@on("cpu2")
def test_a_gather_that_one_ranks_loss_leaves_out_is_an_error(ranks):
    def work(rank):
        output = devshim.replicate(nn.Linear(2, 1))(own_data(2, 2))
        devshim.backward([output, devshim.gather(output)][rank].mean())

    assert "the loss depends on 1 gathers" in ranks.errors(devshim.MismatchError, work)


def fail_in_backward(width, failing_ranks):
    def fail(_):
        raise MemoryError("no room")

    model = devshim.replicate(nn.Sequential(nn.Linear(2, width), nn.Linear(width, width), nn.Linear(width, width)))
    hidden = model[:2](own_data(2, 2))
    if devshim.rank() in failing_ranks:
        hidden.register_hook(fail)
    try:
        devshim.backward(model[2](hidden).mean())
    except MemoryError:
        assert all(parameter.grad is None for parameter in model.parameters())
    return devshim.reduce(1, "sum")


@on("cpu2 cuda2")
@pytest.mark.parametrize("width", [2, 768])
def test_all_ranks_may_catch_a_failed_backward_pass_but_not_one_alone(ranks, width):
    assert ranks.run(lambda _: fail_in_backward(width, [0, 1])) == [2, 2]
    message = ranks.errors(devshim.MismatchError, lambda _: fail_in_backward(width, [1]))
    assert "caught an exception from backward()" in message


def test_an_exception_in_one_ranks_backward_pass_is_one_traceback(capfd):
    def work(rank):
        model = devshim.replicate(nn.Sequential(nn.Linear(768, 768), nn.Linear(768, 768)))
        hidden = model[0](torch.ones(768))
        hidden.register_hook(lambda grad: grad / (1 / (1 - rank)))
        devshim.backward(model[1](hidden).mean())

    with pytest.raises(ZeroDivisionError):
        World("cpu", 2).spawn(work)
    assert "Traceback" not in capfd.readouterr().err


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2, momentum=1)
        self.register_buffer("running_max", torch.zeros(()))
        self.register_buffer("codebook", torch.zeros(100_000))
        self.register_buffer("memory", torch.zeros(100_000))
        self.register_buffer("cache", torch.zeros(1))

    def forward(self, x):
        self.running_max = torch.maximum(self.running_max, x.max())
        self.codebook.add_(x[0, 0] + 1)
        self.memory.data.add_(x[0, 0] + 1)
        self.cache = x.new_full((devshim.rank() + 1,), 7)
        return self.norm(x)


@pairs
@pytest.mark.parametrize("call", ["backward", "reduce_gradients"])
def test_every_buffer_stays_equal(ranks, call):
    def work(_):
        model = devshim.replicate(Buffers(), sync_batchnorm=False)
        for _ in range(3):
            loss = model(own_data(2, 2)).mean()
            if call == "backward":
                devshim.backward(loss)
            else:
                loss.backward()
                devshim.reduce_gradients(model)
        return {name: buffer.cpu().unique().tolist() for name, buffer in model.named_buffers()}

    expected = {"running_max": [3], "codebook": [3], "memory": [3], "cache": [7]}
    expected |= {"norm.running_mean": [6, 7], "norm.running_var": [2], "norm.num_batches_tracked": [3]}
    assert ranks.run(work) == [expected] * 2


@pairs
@pytest.mark.parametrize("on_device", [False, True])
def test_nan_on_a_rank_with_weight_0_leaves_the_buffers_unharmed(ranks, on_device):
    def work(rank):
        model = devshim.replicate(Buffers(), sync_batchnorm=False)
        weight = devshim.to_device(torch.tensor(rank)) if on_device else rank
        devshim.backward(model(own_data(2, 2) * [math.nan, 1][rank]).mean(), weight=weight, sync=False)
        devshim.backward(model(own_data(2, 2)).mean())
        return model.norm.running_mean.tolist(), model.running_max.item()

    assert ranks.run(work) == [([6, 7], 13)] * 2


@on("cpu2")
@pytest.mark.parametrize("size", [4, 800_000])
def test_gradients_that_overlap_or_are_expanded_are_summed_once(ranks, size):
    def work(rank):
        parameters = [nn.Parameter(torch.zeros(size)) for _ in range(5)]
        shared, flat = torch.full((size + 1,), rank + 1.0), torch.full((2 * size,), rank + 1.0)
        grads = [shared[1:], shared[:-1], torch.tensor(rank + 1.0).expand(size), *flat.chunk(2)]
        for parameter, grad in zip(parameters, grads):
            parameter.grad = grad
        devshim.reduce_gradients(parameters, "sum")
        return torch.cat([flat, *(parameter.grad for parameter in parameters)]).unique().tolist()

    assert ranks.run(work) == [[3], [3]]


def test_a_pass_without_gradients_does_not_spoil_the_next_in_one_autocast_block():
    model = nn.Linear(2, 1)
    with devshim.autocast():
        with torch.no_grad():
            model(torch.ones(2))
        devshim.backward(model(torch.ones(2)).mean())
    assert model.weight.grad.tolist() == [[1, 1]]
